"""Copies the ops of a function into another graph."""

import posixpath
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from memsaver.tf.graph import edit, functions, rules
from memsaver.tf.graph.backward import makes_gradient
from memsaver.tf.graph.functions import Function
from memsaver.tf.graph.state import state_of
from memsaver.tf.private import graph_edits, libraries, op_facts, op_gradients, tracing
from memsaver.tf.private.op_facts import FuncGraph

COPY_SCOPE = "copy"
COLOCATION = "_class"
_LOCATION = b"loc:@"
_CONTROL_FLOW = rules.LOOPS | rules.CONDITIONALS
_GRADIENT_SCOPE = "gradients/custom"

_StandIn = Callable[[tf.Tensor], tf.Tensor]
_Lookup = Callable[[tf.Tensor], tf.Tensor | None]


class Splice:
    """Copies ops from a source graph into `graph`, and names the copies `scope/name`.

    `splice[tensor]` is the counterpart in `graph` of a source tensor. Set the counterparts of the
    inputs first, then copy. `is_partial` means that only part of the source is copied here, and
    other graphs run the rest.
    """

    def __init__(
        self, graph: tf.Graph, scope: str, device: str = "", *, is_partial: bool = False
    ) -> None:
        self.graph, self.scope, self.device, self.is_partial = graph, scope, device, is_partial
        self.copies: dict[tf.Operation, tf.Operation] = {}
        self._tensors: dict[int, tf.Tensor] = {}
        self._names: dict[bytes, bytes] = {}

    def __contains__(self, tensor: tf.Tensor) -> bool:
        return id(tensor) in self._tensors

    def __getitem__(self, tensor: tf.Tensor) -> tf.Tensor:
        return self._tensors[id(tensor)]

    def __setitem__(self, tensor: tf.Tensor, stand_in: tf.Tensor) -> None:
        if getattr(stand_in, "graph", None) is not self.graph:
            stand_in = self.graph.capture(stand_in)
        self._tensors[id(tensor)] = stand_in
        self._names[_LOCATION + tensor.op.name.encode()] = _LOCATION + stand_in.op.name.encode()

    def bind(self, tensors: Iterable[tf.Tensor], stand_ins: Iterable[tf.Tensor]) -> None:
        for tensor, stand_in in zip(tensors, stand_ins, strict=True):
            self[tensor] = stand_in

    def call(self, function: Function, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Copy a whole function into the graph being built, and return the copied outputs."""
        self.bind(function.inputs, inputs)
        self.run(function.ops, function.must_run)
        return [self[tensor] for tensor in function.outputs]

    def run(self, ops: Iterable[tf.Operation], must_run: Iterable[tf.Operation]) -> None:
        """Copy `ops`, and make those in `must_run` run even if no output needs them."""
        self.copy_all(ops)
        if not tracing.is_being_traced(self.graph):  # a trace adds them itself when it ends
            self.graph.control_outputs += [self.copies[op] for op in must_run]

    def copy_all(self, ops: Iterable[tf.Operation]) -> None:
        for op in ops:
            self.copy(op)

    def copy(self, op: tf.Operation, after: Sequence[tf.Operation] = ()) -> tf.Operation:
        """Copy one op into `graph`, and return the copy. Its inputs must already have counterparts.

        The copy waits for the `after` ops, and for the copies of the op's control inputs. Control
        inputs that have not been copied are dropped.
        """
        for name in functions.function_names(op):
            entry = libraries.library_function(op.graph, name)
            libraries.add_to_library(self.graph, entry)
        node_def = self._node_def(op)
        inherited = [self.copies[before] for before in op.control_inputs if before in self.copies]
        inputs = [self[tensor] for tensor in op.inputs]
        copy = edit.copy_as(node_def, op, self.graph, inputs, [*inherited, *after])
        if gradient_has_a_closure(op):
            rebind_gradient(copy, op, lambda tensor: self._counterpart(tensor, op.graph))
        elif op.type in _CONTROL_FLOW and not op_gradients.overrides_gradient(op):
            op_gradients.set_gradient(copy, control_flow_gradient)
        for old, new in zip(op.outputs, copy.outputs, strict=True):
            self._tensors.setdefault(id(old), new)
        if op.name in state_of(op.graph).kept:
            state_of(self.graph).kept.add(copy.name)
        if makes_gradient(op):  # the copy's name may no longer show that
            state_of(self.graph).backward.add(copy.name)
        self.copies[op] = copy
        self._names[_LOCATION + op.name.encode()] = _LOCATION + copy.name.encode()
        return copy

    def _node_def(self, op: tf.Operation) -> tf.compat.v1.NodeDef:
        node_def = op.node_def
        attrs = node_def.attr
        origin = attrs[edit.ORIGIN].s.decode() or op.name
        attrs[edit.ORIGIN].s = posixpath.join(self.scope, origin).encode()
        with self.graph.name_scope(None):
            node_def.name = self.graph.unique_name(posixpath.join(self.scope, op.name))
        if self.device:
            spec = tf.DeviceSpec.from_string
            node_def.device = spec(self.device).make_merged_spec(spec(op.device)).to_string()
        if COLOCATION in attrs:
            groups = attrs[COLOCATION].list.s
            groups[:] = [self._names[group] for group in groups if group in self._names]
        return node_def

    def _counterpart(self, tensor: tf.Tensor, source: FuncGraph) -> tf.Tensor:
        """Return the tensor that a copied custom gradient reads in place of a source tensor.

        The tensor is recomputed if it was not copied. Raises `NotImplementedError` if that needs an
        op that is unsafe to run twice and the splice is partial.
        """

        def existing(each: tf.Tensor) -> tf.Tensor | None:
            return self._tensors.get(id(each))

        # A tensor that only the gradient reads has not been copied, so it may have to be computed.
        if (found := computed_again(tensor, existing)) is not None:
            return found
        if self.is_partial:
            raise NotImplementedError(
                f"a custom gradient in a planned conditional reads {tensor.name}, so the step "
                "cannot be differentiated from outside. Put the outer tape inside the step."
            )
        self.copy_all(_ops_behind(tensor, existing)[0])
        return self[tensor]


def gradient_has_a_closure(op: tf.Operation) -> bool:
    """Whether the op's gradient may read tensors of its graph other than the op's own."""
    if rules.is_chunked(op):
        return not op_gradients.has_gradient_of_its_function(op)
    return op.type == "IdentityN" and has_custom_gradient(op)


def rebind_gradient(op: tf.Operation, original: tf.Operation, stand_in: _StandIn) -> None:
    """Give `op` the gradient of `original`, reading `stand_in(t)` for each closed-over tensor."""
    gradient = rebound_gradient(original, stand_in, maps_captures=op.graph is not original.graph)
    if op.type in rules.CALLS:
        op_gradients.set_gradient(op, gradient)
    else:
        op_gradients.set_custom_gradient(op, gradient)


def rebound_gradient(
    original: tf.Operation, stand_in: _StandIn, *, maps_captures: bool = False
) -> op_gradients.GradientFunction:
    """Return the op's current custom gradient function, redirected to other tensors.

    The result reads `stand_in(tensor)` for each tensor of the op's graph that the gradient closes
    over. With `maps_captures`, it also does so for the outer tensors that this graph captures.
    """
    source, own = original.graph, op_gradients.own_gradient(original)

    def read(tensor: tf.Tensor) -> tf.Tensor:
        captures = source.captures if maps_captures else ()
        tensor = next((inside for outside, inside in captures if outside is tensor), tensor)
        return stand_in(tensor) if getattr(tensor, "graph", None) is source else tensor

    def gradient(_: tf.Operation | None, *grads: Any) -> Any:
        custom = op_gradients.registered_gradient(own) if isinstance(own, str) else own
        if custom is None:
            return [None] * len(original.inputs)
        with source.as_default():
            traced = tracing.trace(
                "custom_gradient", lambda *given: custom(original, *given), grads
            )
        given = [t for t in tf.nest.flatten(grads, expand_composites=True) if t is not None]
        inner = Splice(tf.compat.v1.get_default_graph(), _GRADIENT_SCOPE)
        inner.call(functions.whole(traced), [*given, *map(read, traced.external_captures)])
        state_of(inner.graph).backward.update(op.name for op in inner.copies.values())
        return tf.nest.map_structure(
            lambda t: t if t is None else inner[t],
            traced.structured_outputs,
            expand_composites=True,
        )

    return gradient


def computed_again(tensor: tf.Tensor, existing: _Lookup) -> tf.Tensor | None:
    """Return a version of `tensor` that a gradient can read in the current graph.

    `existing` gives the counterpart of each tensor that is still available, and `None` for others,
    which are recomputed. Returns `None` if that needs an op that is unsafe to run twice.
    """
    missing, found = _ops_behind(tensor, existing)
    if any(op.type != "Const" and rules.reason_to_keep(op) for op in missing):
        return None
    copies = Splice(tf.compat.v1.get_default_graph(), _GRADIENT_SCOPE)
    for old, new in found:
        copies[old] = new
    copies.copy_all(missing)
    return copies[tensor]


def _ops_behind(
    tensor: tf.Tensor, existing: _Lookup
) -> tuple[list[tf.Operation], list[tuple[tf.Tensor, tf.Tensor]]]:
    """Return the ops needed to compute `tensor`, and the available tensors that they start from.

    Each of those tensors is paired with its counterpart from `existing`.
    """
    missing, found, pending = set(), [], [tensor]
    while pending:
        top = pending.pop()
        if (stand_in := existing(top)) is not None:
            found.append((top, stand_in))
        elif top.op not in missing:
            missing.add(top.op)
            pending += top.op.inputs
    return functions.in_order(missing), found


def has_custom_gradient(op: tf.Operation) -> bool:
    name = op_facts.attribute(op, op_gradients.OVERRIDE, b"")
    return name.startswith(b"CustomGradient")


def control_flow_gradient(op: tf.Operation, *grads: Any) -> Any:
    """Call TensorFlow's gradient for a loop or a conditional that may be a copy.

    That gradient edits the op's functions, so a copy first gets its own, under new names.
    """
    if not op_gradients.has_own_functions(op):
        bodies = [copy_of(function, op.graph) for function in functions.functions_of(op)]
        op_gradients.give_own_functions(op, bodies)
    gradient = op_gradients.registered_gradient(op.type)
    assert gradient
    return gradient(op, *grads)


def copy_of(function: Function, outer: tf.Graph) -> FuncGraph:
    """Return a copy of the function's graph, which can be edited without affecting the original."""
    with outer.as_default():
        graph = FuncGraph(libraries.unique_function_name(function.graph.name))
    with graph.as_default():
        graph.inputs = [tf.compat.v1.placeholder(t.dtype, t.shape) for t in function.inputs]
    for old, new in zip(function.inputs, graph.inputs, strict=True):
        graph_edits.copy_handle_data(old, new)
        edit.tag([new.op], old.op)
    graph.outputs = Splice(graph, COPY_SCOPE).call(function, graph.inputs)
    return graph
