"""Writes a chunk into a loop's result, in a way that TensorFlow Lite can convert too.

TensorFlow Lite lacks `TensorStridedSliceUpdate`, the only such op that TensorFlow runs in place. So
the loop also contains a fallback that concatenates, and `DeviceIndex` chooses between them. In
TensorFlow that op returns the index of its device in a list. TensorFlow Lite's converter replaces
it with the length of the list (device_index_selector.cc).
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from memsaver.tf.graph import edit
from memsaver.tf.graph.replace import Replacement, replace
from memsaver.tf.private import graph_edits, libraries
from memsaver.tf.private.op_facts import FuncGraph

AttrValue = tf.compat.v1.AttrValue

IN_PLACE = "TensorStridedSliceUpdate"


def stored_in_place(
    result: tf.Tensor, begin: tf.Tensor, end: tf.Tensor, strides: tf.Tensor, part: tf.Tensor
) -> tf.Tensor:
    """Write `part` into a slice of `result`, in place.

    `TensorScatterUpdate` is faster, but was measured to copy the whole result.
    """
    return tf.raw_ops.TensorStridedSliceUpdate(
        input=result, begin=begin, end=end, strides=strides, value=part
    )


def _concatenated(
    result: tf.Tensor, begin: tf.Tensor, end: tf.Tensor, strides: tf.Tensor, part: tf.Tensor
) -> tf.Tensor:
    """Do what `stored_in_place` does by concatenation, for a part that is whole on the last axis.

    Of three or more axes, it is whole on the first too.
    """
    rank = result.shape.rank
    for axis in range(rank > 2, rank - 1):
        # The part is whole on the axes before this one by now.
        along = tf.constant([int(each == axis) for each in range(rank)])
        later = tf.constant([int(each > axis) for each in range(rank)])
        corner, sizes = later * begin, later * (end - begin + 1) - 1
        before = tf.slice(result, corner, sizes + along * (begin + 1))
        part = tf.concat([before, part, tf.slice(result, corner + along * end, sizes)], axis)
    return tf.reshape(part, tf.shape(result))


def is_run_by_tensorflow(device: str) -> tf.Tensor:
    """Return a boolean scalar that is true when TensorFlow itself runs the graph.

    TensorFlow Lite's converter folds it to false, which selects the store that concatenates.
    """
    kinds = sorted({"CPU", "GPU", tf.DeviceSpec.from_string(device).device_type or "CPU"})
    index = tf.raw_ops.DeviceIndex(device_names=kinds)
    # Keep the op out of XLA, which would give the same index as TensorFlow Lite's converter.
    graph_edits.set_attr(index.op, "_XlaCompile", AttrValue(b=False))
    # The branches take an argument. With none, their ops would fall outside a loop around the step
    # once Grappler has inlined them.
    true = tf.constant(1)
    one, zero = (_registered(branch, [true]) for branch in (tf.identity, lambda n: n - n))
    attrs = {
        "branches": AttrValue(
            list={"func": [{"name": name} for name in [*[one] * len(kinds), zero]]}
        ),
        "Tin": edit.types_attr([true]),
        "Tout": edit.types_attr([index]),
        "output_shapes": AttrValue(list={"shape": [index.shape.as_proto()]}),
    }
    # The converter folds the index only where it feeds a `Case`.
    case = edit.make_op("Case", [index, true], attrs, origin=index.op, name="in_tensorflow")
    return tf.equal(case.outputs[0], true)


def make_convertible(stores: Sequence[tf.Operation], in_tensorflow: tf.Tensor) -> None:
    """Replace each in-place store by a conditional, so that TensorFlow Lite can convert the body.

    The conditional stores in place if `in_tensorflow` is true, and concatenates otherwise.
    """
    replacements = {}
    for store in stores:
        (result,) = store.outputs
        attrs = {
            "then_branch": AttrValue(func={"name": _registered(stored_in_place, store.inputs)}),
            "else_branch": AttrValue(func={"name": _registered(_concatenated, store.inputs)}),
            "Tcond": edit.type_attr(tf.bool),
            "Tin": edit.types_attr(store.inputs),
            "Tout": edit.types_attr([result]),
            "output_shapes": AttrValue(list={"shape": [result.shape.as_proto()]}),
            # Unless the conditional is lowered, its caller holds the result, which forces a copy.
            "_lower_using_switch_merge": AttrValue(b=True),
        }
        inputs = [in_tensorflow, *store.inputs]
        choice = edit.make_op("StatelessIf", inputs, attrs, origin=store, name="store")
        graph_edits.set_control_inputs(choice, store.control_inputs)
        replacements[store] = Replacement(choice.outputs, [choice])
    replace(in_tensorflow.graph, replacements)


def _registered(function: Callable[..., tf.Tensor], like: Sequence[tf.Tensor]) -> str:
    """Trace `function` on placeholders shaped like `like`, register it, and return its name."""
    branch = FuncGraph(libraries.unique_function_name("split_branch"))
    with branch.as_default():
        branch.inputs = [tf.compat.v1.placeholder(t.dtype, t.shape) for t in like]
        branch.outputs = [function(*branch.inputs)]
    return libraries.register(branch)
