"""`checkpointed` and `keep` on JAX, which has `jax.checkpoint` and `checkpoint_name` for them.

`jax.checkpoint` runs a callback twice, and refuses most other effects. So a block's effects run
outside it, and what lies between them is checkpointed.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

from memsaver.jax import primitives, private
from memsaver.jax.program import KEEP, Op, Program, flatten
from memsaver.jax.races import race_of
from memsaver.jax.staging import CannotBeTraced, Notices, stage
from memsaver.jax.traced import warn_if_barriers_are_dropped
from memsaver.machine.races import must_be_kept

T = TypeVar("T")

# JAX declares no effect for the first two. The others can turn up in a rule for the gradient.
_RUN_ONCE = frozenset({"pure_callback", "rng_uniform", "debug_callback", "debug_print"})


def as_block(fn: Callable[..., T], recompute: Any = None) -> Callable[..., T]:
    """`fn`, recomputing its inside wherever it is traced. `recompute` stands for `recomputed`."""
    notices = Notices()

    def block(*args: Any, **kwargs: Any) -> T:
        call = functools.partial(fn, *args, **kwargs)
        if not private.is_tracing():
            return call()
        return (recompute or recomputed)(call, notices, roots=[call])

    return block


def recomputed(call: Callable[[], T], notices: Notices, roots: Iterable[Any] = ()) -> T:
    """What `call()` returns. Unlike for `jax.checkpoint`, that may be any Python value, and the
    call may store arrays in what can be reached from `roots`, or in a running Linen module."""
    try:
        staged = stage(call, [*roots, *private.linen_modules_in_use()])
    except CannotBeTraced as failure:
        because = str(failure)
    else:
        warn_if_barriers_are_dropped()
        program = flatten(staged.jaxpr, keeps_rules=True)
        return staged.finish(_run_in_segments(program, staged.inputs))
    returned = call()  # an error that is the block's own is raised again here
    notices.runs_plain(because)
    return returned


def keep(x: T) -> T:
    return jax.tree.map(lambda v: checkpoint_name(v, KEEP) if isinstance(v, jax.Array) else v, x)


def _is_saved(primitive: Any, *operands: Any, **params: Any) -> bool:
    """The policy for `jax.checkpoint`: whether a result is kept for the backward pass."""
    if primitive.name == "name":
        return params["name"] == KEEP
    if primitive.name in _RUN_ONCE or primitives.draws_unseen(primitive.name, params):
        return True
    race, on_cpu = race_of(primitive.name, params, operands), jax.default_backend() == "cpu"
    return must_be_kept(race, on_accelerator=not on_cpu, steers_choices=True)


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
    """Pure ops and effects in turn, in as few groups as their order allows.

    An effect whose results nothing reads, such as a print, so never divides a block. A pure op goes
    in the last group that it can, so that its result need not be kept.
    """
    earliest: dict[Op, int] = {}
    last_effect = 1
    for op in program.ops:
        made_in = (earliest[program.producer[v]] for v in op.inputs if v in program.producer)
        if private.has_side_effects(op.eqn):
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
