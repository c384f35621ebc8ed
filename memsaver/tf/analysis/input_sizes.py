"""Chooses and checks the sizes to plan for when a graph was traced with `None` in a shape."""

import numbers
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from memsaver.tf.analysis.shapes import Shape, Shapes
from memsaver.tf.graph import edit
from memsaver.tf.graph.joint import Joint
from memsaver.tf.private import graph_edits, op_facts, tracing

_PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
_BATCH_SOURCES = ("IteratorGetNext", "OptionalGetValue")


def input_shapes(graph: tf.Graph, max_shapes: Any) -> dict[tf.Operation, Shape]:
    """Return the shape to plan for at each placeholder that `max_shapes=` covers.

    `max_shapes` is a dict keyed by tensor or name, or lists shapes in the order of the inputs. The
    list may skip all inputs whose shapes are fully known. Raises `ValueError` if it does not match
    the inputs.
    """
    if max_shapes is None:
        return {}
    inputs = placeholders(graph)
    if isinstance(max_shapes, Mapping):
        by_name = {op.name: op for op in inputs}
        names = [
            key.removesuffix(":0") if isinstance(key, str) else _name(key) for key in max_shapes
        ]
        if unknown := [name for name in names if name not in by_name]:
            raise ValueError(
                f"max_shapes names {unknown[0]!r}, but the step's inputs are {list(by_name)}"
            )
        pairs = [(by_name[n], shape) for n, shape in zip(names, max_shapes.values(), strict=True)]
    else:
        shapes = _leaves(max_shapes)
        unsized = [op for op in inputs if not op.outputs[0].shape.is_fully_defined()]
        if len(shapes) != len(unsized) and not len(unsized) <= len(shapes) <= len(inputs):
            raise ValueError(
                f"max_shapes has {len(shapes)} shapes, but the step's inputs are "
                + ", ".join(f"{op.name} {op.outputs[0].shape}" for op in inputs)
            )
        pairs = list(zip(unsized if len(shapes) == len(unsized) else inputs, shapes, strict=False))
    given = {}
    for op, shape in pairs:
        largest, traced = tf.TensorShape(getattr(shape, "shape", shape)), op.outputs[0].shape
        if not largest.is_fully_defined() or traced.rank not in (None, largest.rank):
            raise ValueError(
                f"max_shapes gives {largest} for {op.name}, whose shape is {traced}: "
                "give a size for each of its axes"
            )
        given[op] = filled(traced, tuple(largest.as_list()))
    return given


def filled(traced: tf.TensorShape, largest: Shape) -> Shape:
    """Return the traced shape, with each unknown size taken from `largest`."""
    if traced.rank is None:
        return largest
    return tuple(big if size is None else size for size, big in zip(traced, largest, strict=True))


def placeholders(graph: tf.Graph) -> list[tf.Operation]:
    """Return the placeholders of the graph's dense inputs, in the order of its arguments."""
    # A function lists a dict's tensors sorted by key, as `tf.nest` does, but creates their
    # placeholders in insertion order. So the listed order takes priority.
    listed = [tensor.op for tensor in op_facts.listed_inputs(graph)]
    ops = [
        op for op in dict.fromkeys([*listed, *graph.get_operations()]) if op.type in _PLACEHOLDERS
    ]
    return [op for op in ops if op.outputs[0].dtype not in (tf.resource, tf.variant)]


def is_data(tensor: tf.Tensor) -> bool:
    """Return whether a tensor is an argument of the step, or a batch from an iterator."""
    is_dense = tensor.dtype not in (tf.resource, tf.variant)
    return is_dense and tensor.op.type.startswith(_PLACEHOLDERS + _BATCH_SOURCES)


def check_known(shapes: Shapes, will_be_observed: bool) -> None:
    """Raise `ValueError` if an input's size is unknown, since a budget in bytes then means nothing.

    A batch from an iterator is exempt if `will_be_observed` says that runs will report its size.
    """
    if shapes.assumed:
        tensor = shapes.assumed[0].outputs[0]
        raise ValueError(
            f"a budget in bytes needs real sizes, but {tensor.op.name} has the shape "
            f"{tensor.shape}. Pass max_shapes=[...] with the largest shape of each input, or a "
            "share such as budget=0.25."
        )
    for op in () if will_be_observed else shapes.estimated:
        if op.type.startswith(_BATCH_SOURCES):
            raise ValueError(
                f"a budget in bytes needs real sizes, but the batch from {op.name} has none. "
                "Pass the batch to the step as an argument, or batch with drop_remainder=True."
            )


def guard(given: Mapping[tf.Operation, Shape], joint: Joint, compiled: bool) -> None:
    """Add asserts that fail the step with a clear error if an input is larger than planned for."""
    running = set(joint.ops)
    for op, largest in given.items():
        graph, tensor = op.graph, op.outputs[0]
        if op not in running or tensor.shape.is_fully_defined():
            continue
        first = op_facts.op_count(graph)
        with graph.as_default(), tf.control_dependencies(None), tf.name_scope("memsaver"):
            room = tf.reduce_min(tf.constant(largest, tf.int32) - tf.shape(tensor))
            message = [
                f"memsaver planned its budget for {op.name} up to the shape {list(largest)}. "
                "Pass larger max_shapes, or use smaller inputs. It has the shape",
                tf.shape(tensor),
            ]
            if compiled:  # XLA drops asserts, but a negative size makes the compilation fail
                message.append(tf.fill([tf.minimum(room, 0)], 0, "input_larger_than_max_shapes"))
            check = tf.raw_ops.Assert(condition=room >= 0, data=message, summarize=8)
        edit.tag(op_facts.ops_since(graph, first), op)
        # The assert needs only the input, so it runs at once, and its failure cancels the step.
        if not graph.building_function:
            for result in joint.results:
                graph_edits.add_control_input(result.op, check)
        elif not tracing.is_being_traced(graph):  # otherwise it is listed when the trace ends
            graph.control_outputs.append(check)


def _name(key: Any) -> str:
    return edit.as_op(key.deref() if hasattr(key, "deref") else key).name


def _leaves(nest: Any) -> list[Any]:
    """Flatten a nested structure of shapes. A sequence of sizes counts as one shape."""
    if isinstance(nest, Mapping):
        nest = [nest[key] for key in sorted(nest)]
    elif not isinstance(nest, list | tuple) or all(
        size is None or isinstance(size, numbers.Integral) for size in nest
    ):
        return [nest]
    return [leaf for part in nest if part is not None for leaf in _leaves(part)]
