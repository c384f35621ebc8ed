"""Reading and replacing the bodies of loops, conditionals and `shard_map`s."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from memsaver.core.graph import Reason
from memsaver.jax import primitives, private
from memsaver.jax.derivatives import equations
from memsaver.jax.program import BARRIER, Op, Program, flatten, joined
from memsaver.jax.races import with_races_kept

_WITH_BODIES = (Reason.LOOP, Reason.CONDITIONAL, Reason.CALL)
_WORTH_COPYING = 4  # times fewer bytes of operands, for which a forward pass runs once more


def bodies_of(op: Op) -> list[Program]:
    """Return the programs nested in an op that `flatten` did not inline, or `[]` if it has none.

    For a `while`, the condition comes first. An op that memsaver has rewritten has none.
    """
    if op.run or not _has_bodies(op):
        return []
    if op.kind == "while":
        return [flatten(op.params["cond_jaxpr"]), flatten(op.params["body_jaxpr"])]
    jaxprs = op.params["branches"] if op.kind == "cond" else jaxprs_in_params(op.params)
    if op.kind in ("scan", "jit"):  # with the constants, which `jaxprs_in_params` drops
        jaxprs = [op.params["jaxpr"]]
    return [flatten(jaxpr, takes_constants=op.kind not in _REPLACEABLE) for jaxpr in jaxprs]


def _has_bodies(op: Op) -> bool:
    return primitives.reason_to_keep(op.kind) in _WITH_BODIES


def operands_of(op: Op) -> tuple[int, ...]:
    """Return the operands that a loop or a conditional passes to the last inputs of its bodies.

    A scan passes some of them one row at a time. For any other op, the result is empty.
    """
    if op.kind == "while":
        return op.inputs[op.params["cond_nconsts"] + op.params["body_nconsts"] :]
    return op.inputs if op.kind in ("scan", "cond") else ()


def is_repeatable(op: Op, on_accelerator: bool) -> bool:
    """Return whether the op is safe to recompute. One that has bodies is if all their ops are."""
    if op.has_effects or op.kept_because not in _WITH_BODIES:
        return op.kept_because is None or op.kind == BARRIER
    bodies = (with_races_kept(body, on_accelerator) for body in bodies_of(op))
    return all(is_repeatable(inner, on_accelerator) for body in bodies for inner in body.ops)


def with_pure_bodies_free(program: Program, on_accelerator: bool) -> Program:
    """Return the program with each loop, conditional and call free to be recomputed, if it is pure.

    One that holds a `while` stays kept, since its time is unknown.
    """

    def is_free(op: Op) -> bool:
        has_bodies = not op.run and _has_bodies(op)
        return has_bodies and not _holds_a_while(op) and is_repeatable(op, on_accelerator)

    ops = [replace(op, kept_because=None) if is_free(op) else op for op in program.ops]
    return replace(program, ops=ops)


def _holds_a_while(op: Op) -> bool:
    inside = equations(*jaxprs_in_params(op.params))
    return any(eqn.primitive.name == "while" for eqn in (op.eqn, *inside))


def holds_a_step(op: Op) -> bool:
    """Return whether the op has a training step inside, which can get a plan of its own.

    That is a body with both a forward and a backward pass, as in gradient accumulation. Only the
    ops that `with_bodies` can rebuild count.
    """
    if op.kind not in _REPLACEABLE or op.params.get("branches_platforms"):
        return False
    is_transposed = "transpose(" in str(op.scope)
    return any(
        (_runs_forward_again(body) if is_transposed else any(inner.backward for inner in body.ops))
        or any(map(holds_a_step, body.ops))
        for body in bodies_of(op)
    )


def _runs_forward_again(body: Program) -> bool:
    """Return whether a body in the backward pass has a forward pass too.

    A `jax.checkpoint` has one, and is recognized by its barrier. So has a custom rule that takes a
    gradient itself, as Equinox's loops do.
    """
    is_forward = ("jvp(" in str(op.scope) and not op.backward for op in body.ops)
    takes_a_gradient = any(op.backward for op in body.ops) and any(is_forward)
    return takes_a_gradient or any(op.kind == BARRIER for op in body.ops)


def with_its_forward_pass(op: Op, program: Program) -> tuple[Op, list[Program]]:
    """Return the op and its bodies. A conditional gets a copy of the ops that make its activations.

    Equinox's loops run a forward pass, and only its backward pass under a condition. A plan can
    recompute and split the two only if one body has both.
    """
    bodies, operands = bodies_of(op), op.inputs[1:]
    if op.kind != "cond":
        return op, bodies
    pending, copied, given = list(operands), set[Op](), dict[int, None]()
    for value in pending:
        maker = program.producer.get(value)
        if maker is None or maker.backward or maker.kept_because or maker.has_effects:
            given[value] = None
        elif maker not in copied:
            copied.add(maker)
            pending += maker.inputs
    inputs = tuple(value for value in given if value not in program.constants)
    if sum(map(program.bytes, operands)) <= _WORTH_COPYING * sum(map(program.bytes, inputs)):
        return op, bodies
    ops = [each for each in program.ops if each in copied]
    forward = replace(program, ops=ops, inputs=inputs, results=operands)
    bodies = [joined(forward, body, {v: at for at, v in enumerate(body.inputs)}) for body in bodies]
    return replace(op, inputs=(op.inputs[0], *inputs)), bodies


def with_bodies(op: Op, bodies: Sequence[Program]) -> Op:
    """Return a copy of the op that runs these bodies in place of its own."""
    return replace(op, run=functools.partial(_REPLACEABLE[op.kind], op, bodies))


@dataclass(frozen=True)
class Arity:
    """How many of a scan's operands are constants, and how many are its carry."""

    constants: int
    carries: int

    @classmethod
    def of(cls, op: Op) -> "Arity":
        return cls(*private.scan_arity(op.eqn))

    def operands(self, given: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Split a scan's operands into the constants, the carry and the arrays scanned over."""
        return list(given[: self.constants]), *self.results(given[self.constants :])

    def results(self, given: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Split a scan's results into the carry and the stacked outputs."""
        return list(given[: self.carries]), list(given[self.carries :])


def scan_like(op: Op, step: Any, carry: Any, xs: Any) -> tuple[Any, Any]:
    options = {name: op.params[name] for name in ("length", "reverse", "unroll")}
    return jax.lax.scan(step, carry, xs, **options)


def _scan(op: Op, bodies: Sequence[Program], *operands: Any) -> list[Any]:
    arity = Arity.of(op)
    constants, carry, xs = arity.operands(operands)
    carry, ys = scan_like(op, lambda c, x: arity.results(bodies[0](*constants, *c, *x)), carry, xs)
    return [*carry, *ys]


def _while(op: Op, bodies: Sequence[Program], *operands: Any) -> list[Any]:
    arity = Arity(op.params["cond_nconsts"], op.params["body_nconsts"])
    for_condition, for_body, carry = arity.operands(operands)
    return jax.lax.while_loop(
        lambda c: bodies[0](*for_condition, *c)[0], lambda c: bodies[1](*for_body, *c), carry
    )


def _cond(op: Op, bodies: Sequence[Program], index: Any, *operands: Any) -> list[Any]:
    return jax.lax.switch(index, [functools.partial(body, *operands) for body in bodies])


def mapped_like(op: Op, body: Callable[..., list[Any]], **specs: Any) -> Any:
    """Return `body` under a `shard_map` like `op`, but for any `in_specs` or `out_specs` given."""
    own = {"in_specs": tuple(op.params["in_specs"]), "out_specs": list(op.params["out_specs"])}
    return jax.shard_map(
        body,
        mesh=op.params["mesh"],
        axis_names=op.params["newly_manual_axes"],
        check_vma=op.params["check_vma"],
        **own | specs,
    )


def _shard_map(op: Op, bodies: Sequence[Program], *operands: Any) -> list[Any]:
    return mapped_like(op, bodies[0].__call__)(*operands)


_REPLACEABLE: dict[str, Any] = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
}
