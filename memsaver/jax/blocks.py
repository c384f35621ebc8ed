"""`checkpointed` and `keep` on JAX, built on `jax.checkpoint` and `checkpoint_name`.

`jax.checkpoint` runs a callback twice, and refuses most other side effects. So a block's side
effects run outside it, and only the pure ops between them are checkpointed.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import jaxprs_in_params

from memsaver.jax import primitives, private
from memsaver.jax.derivatives import equations
from memsaver.jax.program import KEEP, Op, Program, flatten
from memsaver.jax.races import race_of
from memsaver.jax.staging import CannotBeTraced, Notices, stage
from memsaver.jax.traced import warn_if_barriers_are_dropped
from memsaver.machine.races import must_be_kept

T = TypeVar("T")

# Primitives whose results are kept, so that they never run twice. JAX declares no effect for the
# first two, so they end up among the pure ops. The others can appear in a custom gradient rule.
_RUN_ONCE = frozenset({"pure_callback", "rng_uniform", "debug_callback", "debug_print"})


def as_block(fn: Callable[..., T], recompute: Any = None) -> Callable[..., T]:
    """Wrap `fn` so that, whenever JAX traces it, its activations are recomputed instead of kept.

    `recompute` is called in place of `recomputed`, if it is given.
    """
    notices = Notices()

    def block(*args: Any, **kwargs: Any) -> T:
        call = functools.partial(fn, *args, **kwargs)
        if not private.is_tracing():
            return call()
        return (recompute or recomputed)(call, notices, roots=[call])

    return block


def recomputed(call: Callable[[], T], notices: Notices, roots: Iterable[Any] = ()) -> T:
    """Run `call()` under gradient checkpointing, and return its result.

    Unlike under `jax.checkpoint`, the result may be any Python value, and the call may store arrays
    in objects reachable from `roots`, or in a running Linen module. A call that cannot be traced
    runs without checkpointing, and a warning says why.
    """
    try:
        staged = stage(call, [*roots, *private.linen_modules_in_use()])
    except CannotBeTraced as failure:
        because = str(failure)
    else:
        warn_if_barriers_are_dropped()
        program = flatten(staged.jaxpr, keeps_rules=True)
        try:
            return staged.finish(_run_in_segments(program, staged.inputs))
        except NotImplementedError as error:
            # Plain JAX runs a custom rule inside the block's code, which may catch its refusal.
            # Keras does so to fall back from cuDNN's attention.
            if any(_runs_outside(op.eqn) for op in program.ops):
                raise
            staged.abandon()
            because = f"one of its ops refuses to be differentiated ({error})."
    returned = call()  # if the block itself is at fault, it raises its error again here
    notices.runs_plain(because)
    return returned


def keep(x: T) -> T:
    return jax.tree.map(lambda v: checkpoint_name(v, KEEP) if isinstance(v, jax.Array) else v, x)


def _is_saved(primitive: Any, *operands: Any, **params: Any) -> bool:
    """Return whether a result is kept for the backward pass. This is `jax.checkpoint`'s policy.

    A result is kept if `keep` marked it, if its op must run only once, or if a race between an
    accelerator's threads could change it.
    """
    if primitive.name == "name":
        return params["name"] == KEEP
    if _runs_once(primitive, params):
        return True
    race, on_cpu = race_of(primitive.name, params, operands), jax.default_backend() == "cpu"
    return must_be_kept(race, on_accelerator=not on_cpu, steers_choices=True)


def _runs_once(primitive: Any, params: dict[str, Any]) -> bool:
    """Return whether the primitive, or any inside its jaxprs, must never run a second time.

    Those are `pure_callback`, `debug_callback`, `debug_print`, `rng_uniform`, and cuDNN's kernels
    with dropout. A second run would call Python again, or draw other random numbers.
    """
    inside = ((eqn.primitive, eqn.params) for eqn in equations(*jaxprs_in_params(params)))
    return any(
        each.name in _RUN_ONCE or primitives.draws_unseen(each.name, own)
        for each, own in [(primitive, params), *inside]
    )


def _runs_outside(eqn: Any) -> bool:
    """Return whether the equation must run outside `jax.checkpoint`.

    It must if it has a side effect, or if it is or contains a `while` with an op that must run only
    once. JAX recomputes all of a `while`, whatever the policy says.
    """
    return private.has_side_effects(eqn) or any(
        each.primitive.name == "while" and _runs_once(each.primitive, each.params)
        for each in [eqn, *equations(*jaxprs_in_params(eqn.params))]
    )


def _run_in_segments(program: Program, inputs: Sequence[Any]) -> list[Any]:
    known = program.constants | dict(zip(program.inputs, inputs, strict=True))
    for index, ops in enumerate(_segments(program)):
        inside = set(ops)
        wanted = tuple(
            value
            for op in ops
            for value in op.outputs
            if value in program.results or not inside.issuperset(program.readers[value])
        )
        made = {value for op in ops for value in op.outputs}
        read = tuple({value: None for op in ops for value in op.inputs if value not in made})
        segment = Program(ops, program.types, read, wanted)

        def run(segment: Program = segment) -> list[Any]:
            return segment(*(known[value] for value in segment.inputs))

        has_effects = index % 2
        found = run() if has_effects or not ops else jax.checkpoint(run, policy=_is_saved)()
        known.update(zip(wanted, found, strict=True))
    return [known[value] for value in program.results]


def _segments(program: Program) -> list[list[Op]]:
    """Group the ops into as few segments as their order allows: pure ops and effects in turn.

    Segments at even indices are pure, and those at odd ones have side effects. An effect whose
    results nothing reads, such as a print, therefore never divides a block. A pure op goes in the
    latest segment possible, so that its result need not be kept.
    """
    earliest: dict[Op, int] = {}
    last_effect = 1
    for op in program.ops:
        made_in = (earliest[program.producer[v]] for v in op.inputs if v in program.producer)
        if _runs_outside(op.eqn):
            earliest[op] = last_effect = max([last_effect, *made_in]) | 1
        else:
            earliest[op] = (max(made_in, default=0) + 1) & ~1
    count = max(earliest.values(), default=0) + 1
    groups: list[list[Op]] = [[] for _ in range(count)]
    for op in reversed(program.ops):
        if not earliest[op] % 2:
            needed_in = (earliest[each] for v in op.outputs for each in program.readers[v])
            earliest[op] = min(needed_in, default=count - 1) & ~1
        groups[earliest[op]].append(op)
    return [group[::-1] for group in groups]
