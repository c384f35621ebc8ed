"""`Program`: a jaxpr with its calls inlined, as a runnable list of ops over numbered values."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params
from jax.interpreters import ad, partial_eval

from memsaver.core.graph import Reason, check_size
from memsaver.jax import primitives, private
from memsaver.jax.derivatives import equations
from memsaver.machine.costs import Cost

KEEP = "memsaver.keep"  # the `checkpoint_name` that `keep` gives
BARRIER = "optimization_barrier"
PAUSE = "pause"  # see `maps.py`

if not private.IS_SUPPORTED:
    raise ImportError(f"memsaver needs JAX 0.10.2 or later, and this is {jax.__version__}")


@dataclass(frozen=True, eq=False)
class Op:
    """One equation of a jaxpr. If `run` is set, the op calls that in place of the primitive."""

    kind: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    eqn: JaxprEqn
    scope: Any  # JAX's name stack, including those of the enclosing calls
    backward: bool = False
    kept_because: Reason | None = None
    run: Callable[..., Sequence[Any]] | None = None
    cost: Cost | None = None  # the cost of `run`; if `None`, it is estimated from `kind`
    blocks_a_thread: bool = False  # see `blocking.py`; also true if such an op is inside it
    callers: tuple[JaxprEqn, ...] = ()  # the inlined calls around `eqn`, outermost first

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def has_effects(self) -> bool:
        return self.kind != BARRIER and private.has_side_effects(self.eqn)

    @property
    def is_ordered(self) -> bool:
        """Whether this is an effect, a reference op or a collective, which all stay in order."""
        return self.has_effects or self.kept_because in (Reason.RESOURCE, Reason.COLLECTIVE)

    def __call__(self, *args: Any) -> Sequence[Any]:
        scope = source_info_util.current_name_stack() + self.scope
        with source_info_util.user_context(self.eqn.source_info.traceback, name_stack=scope):
            if self.run:
                return self.run(*args)
            primitive = self.eqn.primitive
            with self.eqn.ctx.manager:
                params = primitive.get_bind_params(self.params)
                found = primitive.bind(*args, **params)
        return found if primitive.multiple_results else [found]


@dataclass(frozen=True, eq=False)
class Program:
    """Ops in running order. Each value is an input, a constant or the output of one op."""

    ops: Sequence[Op]
    types: Sequence[Any]  # JAX's abstract value, for each value
    inputs: tuple[int, ...]
    results: tuple[int, ...]
    constants: dict[int, Any] = field(default_factory=dict)

    @functools.cached_property
    def producer(self) -> dict[int, Op]:
        return {value: op for op in self.ops for value in op.outputs}

    @functools.cached_property
    def readers(self) -> dict[int, list[Op]]:
        found = defaultdict(list)
        for op in self.ops:
            for value in dict.fromkeys(op.inputs):
                found[value].append(op)
        return found

    @property
    def has_symbolic_sizes(self) -> bool:
        """Whether a size is a variable, as `jax.export` allows."""
        sizes = (size for value in range(len(self.types)) for size in self.shape(value))
        return any(map(jax.export.is_symbolic_dim, sizes))

    def is_array(self, value: int) -> bool:
        """Return whether the value holds data, unlike a reference, a token or a `float0` array."""
        kind = self.types[value]
        return isinstance(kind, jax.core.ShapedArray) and kind.dtype != jax.dtypes.float0

    def shape(self, value: int) -> tuple[int, ...]:
        return getattr(self.types[value], "shape", ())

    def elements(self, value: int) -> int:
        return math.prod(self.shape(value))

    def bytes(self, value: int) -> int:
        if not self.is_array(value):
            return 0
        return self.elements(value) * self.types[value].dtype.itemsize

    def pruned(self) -> "Program":
        """Return the program without the ops that neither a result nor an effect depends on."""
        needed, ops = set(self.results), []
        for op in reversed(self.ops):
            if op.has_effects or op.kind == PAUSE or not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
                ops.append(op)
        return replace(self, ops=ops[::-1])

    def __call__(self, *args: Any) -> list[Any]:
        known = self.constants | dict(zip(self.inputs, args, strict=True))
        results = set(self.results)
        for op in self.ops:
            known.update(zip(op.outputs, op(*(known[v] for v in op.inputs)), strict=True))
            # Outside `jit`, this frees each array after its last use.
            for value in {*op.inputs} - results:
                if self.readers[value][-1] is op:
                    del known[value]
        return [known[value] for value in self.results]


def joined(first: Program, second: Program, links: dict[int, int]) -> Program:
    """Join a forward program and a backward one into one, which returns the second's results.

    `links` maps an input of `second` to the index of the result of `first` that feeds it. The
    joined program takes the inputs of `first`, and then the remaining inputs of `second`.
    """

    def renumbered(values: Iterable[int]) -> tuple[int, ...]:
        offset = len(first.types)
        return tuple(first.results[links[v]] if v in links else v + offset for v in values)

    later = [
        replace(op, inputs=renumbered(op.inputs), outputs=renumbered(op.outputs), backward=True)
        for op in second.ops
    ]
    constants = zip(renumbered(second.constants), second.constants.values(), strict=True)
    return Program(
        ops=[*first.ops, *later],
        types=[*first.types, *second.types],
        inputs=(*first.inputs, *renumbered(v for v in second.inputs if v not in links)),
        results=renumbered(second.results),
        constants=first.constants | dict(constants),
    ).pruned()


def as_barrier(op: Op, inputs: Iterable[int], outputs: Iterable[int]) -> Op:
    """Return an optimization barrier, which passes its inputs on only once all are computed.

    It takes its name scope and source line from `op`.
    """
    return replace(
        op,
        kind=BARRIER,
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        kept_because=Reason.REQUESTED,
        run=barrier,
        blocks_a_thread=False,
        cost=Cost(0.0),
    )


def zeros_after(kinds: Sequence[Any], values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Make zeros of these types that XLA cannot compute before `values` are ready.

    Returns the zeros, and the values as they leave the barrier, which the caller must use instead.
    """
    zero, *values = barrier(False, *values)
    return [_filled(kind, zero) for kind in kinds], values


def zeros_of(kinds: Sequence[Any], *ignored: Any) -> list[Any]:
    """Return zeros of these types. It can be the `run` of an op with any operands."""
    return [_filled(kind, False) for kind in kinds]


def _filled(kind: Any, scalar: Any) -> Any:
    if not jax.dtypes.issubdtype(kind.dtype, jax.dtypes.prng_key):
        return jax.lax.full_like(ad.zeros_like_aval(kind), scalar)
    seeds = _filled(kind.update(dtype=np.dtype("int32")), scalar)
    return jax.numpy.vectorize(functools.partial(jax.random.key, dtype=kind.dtype))(seeds)


def barrier(*values: Any) -> list[Any]:
    # Inside `shard_map`, one barrier would make all its values vary over the same mesh axes.
    groups = defaultdict(list)
    for index, value in enumerate(values):
        groups[jax.typeof(value).manual_axis_type].append(index)
    found: dict[int, Any] = {}
    for group in groups.values():
        passed = jax.lax.optimization_barrier([values[index] for index in group])
        found.update(zip(group, passed, strict=True))
    return [found[index] for index in range(len(values))]


def flatten(traced: Any, *, takes_constants: bool = False, keeps_rules: bool = False) -> Program:
    """Convert an open or closed jaxpr into a `Program`, inlining its calls.

    Inlining loses custom derivative rules. With `keeps_rules` the program has the same derivatives
    as the jaxpr, because only `jit` calls with a side effect are inlined. With `takes_constants`,
    the jaxpr's constants become the program's first inputs.
    """
    jaxpr, constants = _parts(traced)
    jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    flat = _Flattener(keeps_rules)
    variables = [*jaxpr.constvars, *jaxpr.invars] if takes_constants else jaxpr.invars
    inputs = tuple(flat.new(variable.aval) for variable in variables)
    results = flat.add(
        jaxpr, () if takes_constants else constants, inputs, source_info_util.new_name_stack()
    )
    ops = [
        op
        if op.kept_because or flat.marked.isdisjoint(op.outputs)
        else replace(op, kept_because=Reason.REQUESTED)
        for op in flat.ops
    ]
    return Program(ops, flat.types, inputs, tuple(results), flat.constants).pruned()


def _parts(traced: Any) -> tuple[Any, Sequence[Any]]:
    return getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())


class _Flattener:
    def __init__(self, keeps_rules: bool) -> None:
        self._keeps_rules = keeps_rules
        self.ops: list[Op] = []
        self.types: list[Any] = []
        self.constants: dict[int, Any] = {}
        self.marked: set[int] = set()
        self._backward: set[int] = set()
        self._spread_from: dict[int, int] = {}
        self._callers: list[JaxprEqn] = []

    def new(self, kind: Any) -> int:
        self.types.append(kind)
        return len(self.types) - 1

    def add(
        self, jaxpr: Any, constants: Sequence[Any], inputs: Sequence[int], scope: Any
    ) -> list[int]:
        variables = [*jaxpr.constvars, *jaxpr.invars]
        given = [self._constant(v.aval, c) for v, c in zip(variables, constants, strict=False)]
        known = dict(zip(variables, [*given, *inputs], strict=True))

        def read(atom: Any) -> int:
            return self._constant(atom.aval, atom.val) if isinstance(atom, Literal) else known[atom]

        for eqn in jaxpr.eqns:
            operands = [read(atom) for atom in eqn.invars]
            self._callers.append(eqn)
            found = self._add_equation(eqn, operands, scope + eqn.source_info.name_stack)
            self._callers.pop()
            known.update(zip(eqn.outvars, found, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, kind: Any, constant: Any) -> int:
        self.constants[value := self.new(kind)] = constant
        return value

    def _add_equation(self, eqn: JaxprEqn, inputs: list[int], scope: Any) -> Sequence[int]:
        kind = eqn.primitive.name
        if self._keeps_rules and not (kind == "jit" and private.has_side_effects(eqn)):
            outputs = tuple(self.new(variable.aval) for variable in eqn.outvars)
            return self._append(Op(kind, tuple(inputs), outputs, eqn, scope))
        if kind in primitives.IDENTITIES:
            if eqn.params.get("name") == KEEP:
                self.marked.update(inputs)
            return inputs
        # JAX leaves "transpose(" out of the scope of some backward ops, so an op also counts as
        # backward if it reads the output of one.
        backward = "transpose(" in str(scope) or not self._backward.isdisjoint(inputs)
        reason = primitives.reason_to_keep(kind, eqn.params)
        callers = tuple(self._callers[:-1])
        op = Op(kind, tuple(inputs), (), eqn, scope, backward, reason, callers=callers)
        if kind in primitives.CALLS and not _places_values(eqn):
            if eqn.params.get("differentiated"):
                inputs = self._guard_recomputation(op)
            body = eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]
            return self.add(*_parts(body), inputs, scope)
        if kind == "cumsum" and (count := self._as_count(op)):
            return self.add(*_parts(count), (), scope)
        if kind == "reshape" and eqn.params["dimensions"] is not None:
            return self.add(*_parts(_transposed_and_reshaped(eqn)), inputs, scope)
        if not (op.kept_because or op.has_effects) and _makes_nothing(eqn):
            # An empty array depends on nothing. `associative_scan` makes many, and they would keep
            # its other ops from sharing a loop over chunks.
            zeros = functools.partial(zeros_of, [variable.aval for variable in eqn.outvars])
            op = replace(op, kind="zeros", inputs=(), run=zeros)
        if op.has_effects and not op.kept_because:
            op = replace(op, kept_because=Reason.STATEFUL)
        elif kind == "pallas_call" and _has_atomic_writes(eqn.params["jaxpr"]):
            op = replace(op, kept_because=op.kept_because or Reason.UNREPEATABLE)
        inside = (eqn, *equations(*jaxprs_in_params(eqn.params)))
        blocks_a_thread = any(each.primitive.name in primitives.BLOCKING for each in inside)
        outputs = tuple(self.new(variable.aval) for variable in eqn.outvars)
        return self._append(replace(op, outputs=outputs, blocks_a_thread=blocks_a_thread))

    def _as_count(self, op: Op) -> Any:
        """Return a jaxpr that computes a `cumsum` of ones as an iota, or `None` for other sums.

        Keras builds its causal mask from two such sums. XLA would store them whole, and they cannot
        be split along the summed axis.
        """
        source, kind = self._spread_from.get(op.inputs[0], -1), self.types[op.inputs[0]]
        one: Any = self.constants.get(source)
        is_plain = kind.sharding.mesh.empty or kind.sharding.mesh.are_all_axes_auto
        if isinstance(one, jax.Array) or np.ndim(one) or one != 1 or op.params["reverse"]:
            return None
        if not (is_plain and jax.dtypes.issubdtype(kind.dtype, np.integer)):
            return None
        axis = op.params["axis"]
        return jax.make_jaxpr(lambda: jax.lax.broadcasted_iota(kind.dtype, kind.shape, axis) + 1)()

    def _guard_recomputation(self, op: Op) -> list[int]:
        """Add the barrier that JAX puts before the backward half of a `jax.checkpoint`.

        Returns the op's inputs as they are after the barrier.
        """
        flags = op.params["prevent_cse"]
        flags = flags if isinstance(flags, tuple) else itertools.repeat(flags)
        passed = {
            value: self.new(self.types[value])
            for value, is_guarded in zip(op.inputs, flags, strict=False)
            if is_guarded and isinstance(self.types[value], jax.core.ShapedArray)
        }
        if passed:
            self._append(as_barrier(op, passed, passed.values()))
        return [passed.get(value, value) for value in op.inputs]

    def _append(self, op: Op) -> Sequence[int]:
        check_size(len(self.ops) + 1)
        self.ops.append(op)
        if op.kind == "broadcast_in_dim":
            self._spread_from[op.outputs[0]] = self._spread_from.get(op.inputs[0], op.inputs[0])
        if op.backward:
            self._backward.update(op.outputs)
        return op.outputs


def _transposed_and_reshaped(eqn: JaxprEqn) -> Any:
    """Return a reshape that also transposes as a jaxpr of two ops, each of which has a rule."""

    def in_two_steps(x: Any) -> Any:
        turned = jax.lax.transpose(x, eqn.params["dimensions"])
        return eqn.primitive.bind(turned, **eqn.params | {"dimensions": None})

    with eqn.ctx.manager:
        return jax.make_jaxpr(in_two_steps)(eqn.invars[0].aval)


def _makes_nothing(eqn: JaxprEqn) -> bool:
    shapes = [getattr(variable.aval, "shape", ()) for variable in eqn.outvars]
    return bool(shapes) and all(
        any(isinstance(n, int) and not n for n in shape) for shape in shapes
    )


def _has_atomic_writes(kernel: Any) -> bool:
    """Return whether a Pallas kernel's threads write to shared elements, in any order."""
    return any(eqn.primitive.name.startswith("atomic") for eqn in equations(kernel))


def _places_values(eqn: JaxprEqn) -> bool:
    """Return whether an inner `jit` has its own shardings or layouts, which inlining would lose."""
    params = eqn.params
    shardings = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    layouts = (*params.get("in_layouts", ()), *params.get("out_layouts", ()))
    return not all(map(private.is_unspecified, shardings)) or any(layouts)
