"""`checkpointed` on JAX, for a block that calls Keras layers.

Besides its outputs, a layer produces state updates, losses and masks as side effects. Arrays cannot
leave a `jax.checkpoint` that way, so the block returns them too, and they are put back outside it.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax

from memsaver.core.wrapping import named_like
from memsaver.jax import blocks
from memsaver.jax.private import is_tracing
from memsaver.jax.staging import Notices
from memsaver.keras import private


def as_block(fn: Callable[..., Any], *, like: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a layer's method so that its activations are recomputed.

    It recomputes only in a `StatelessScope`, since the layer's weights have gradients only there.
    """
    notices = Notices()

    def block(*args: Any, **kwargs: Any) -> Any:
        call = functools.partial(fn, *args, **kwargs)
        is_wanted = is_tracing() and private.stateless_scope() and not private.is_finding_shapes()
        return recomputed(call, notices) if is_wanted else call()

    return named_like(like, block)


def recomputed(call: Callable[[], Any], notices: Notices, roots: Iterable[Any] = ()) -> Any:
    """Run `blocks.recomputed`, and carry Keras' state updates, losses and masks out of it."""
    if not (scope := private.stateless_scope()):
        return blocks.recomputed(call, notices, roots)
    old_state, old_losses = dict(scope.state_mapping), {id(loss): loss for loss in scope.losses}

    def new_losses() -> dict[int, Any]:
        return {at: loss for at, loss in enumerate(scope.losses) if id(loss) not in old_losses}

    def with_side_results() -> tuple[Any, ...]:
        # A call that cannot be traced is run again, and must not see what the first try wrote.
        scope.state_mapping.clear()
        scope.state_mapping.update(old_state)
        scope.losses[:] = [loss for loss in scope.losses if id(loss) in old_losses]
        outputs = call()
        state = {k: v for k, v in scope.state_mapping.items() if v is not old_state.get(k)}
        return outputs, [*map(private.mask_of, jax.tree.leaves(outputs))], state, new_losses()

    outputs, masks, state, losses = blocks.recomputed(with_side_results, notices, roots)
    for output, mask in zip(jax.tree.leaves(outputs), masks, strict=True):
        if mask is not None:
            private.set_mask(output, mask)
    scope.state_mapping.update(state)
    for at, loss in losses.items():
        private.replace_loss(scope, at, loss)
    return outputs
