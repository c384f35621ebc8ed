"""Writing a chunk into a loop's result, in a way that TensorFlow Lite can convert too.

TensorFlow Lite lacks `TensorStridedSliceUpdate`, the one such op that TensorFlow runs in place.
So a loop holds a concatenation as well, and `DeviceIndex` chooses: TensorFlow gives the place of
its device in a list, and a converter the place after the last (device_index_selector.cc).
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
    """`TensorScatterUpdate` is faster, but was measured to copy the whole result."""
    return tf.raw_ops.TensorStridedSliceUpdate(
        input=result, begin=begin, end=end, strides=strides, value=part
    )


def _concatenated(
    result: tf.Tensor, begin: tf.Tensor, end: tf.Tensor, strides: tf.Tensor, part: tf.Tensor
) -> tf.Tensor:
    """The same for a part that is a range of the last axis but one."""
    along = tf.constant([0, 1, 0][-result.shape.rank :])
    before = tf.slice(result, 0 * along, along * (begin + 1) - 1)
    after = tf.slice(result, along * end, 0 * along - 1)
    return tf.reshape(tf.concat([before, part, after], -2), tf.shape(result))


def is_run_by_tensorflow(device: str) -> tf.Tensor:
    """A scalar that a converter takes to be false."""
    kinds = sorted({"CPU", "GPU", tf.DeviceSpec.from_string(device).device_type or "CPU"})
    index = tf.raw_ops.DeviceIndex(device_names=kinds)
    graph_edits.set_attr(index.op, "_XlaCompile", AttrValue(b=False))  # XLA too gives the last
    one, zero = (_registered(lambda n=n: tf.constant(n), []) for n in (1, 0))
    attrs = {
        "branches": AttrValue(
            list={"func": [{"name": name} for name in [*[one] * len(kinds), zero]]}
        ),
        "Tin": edit.types_attr([]),
        "Tout": edit.types_attr([index]),
        "output_shapes": AttrValue(list={"shape": [index.shape.as_proto()]}),
    }
    # A converter folds the index only where it feeds a `Case`.
    case = edit.make_op("Case", [index], attrs, origin=index.op, name="is_run_by_tensorflow")
    return tf.equal(case.outputs[0], 1)


def make_convertible(stores: Sequence[tf.Operation], in_tensorflow: tf.Tensor) -> None:
    """Put each of a finished body's `IN_PLACE` ops in a conditional, beside its concatenation."""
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
            "_lower_using_switch_merge": AttrValue(b=True),  # or the caller would hold the result
        }
        inputs = [in_tensorflow, *store.inputs]
        choice = edit.make_op("StatelessIf", inputs, attrs, origin=store, name="store")
        graph_edits.set_control_inputs(choice, store.control_inputs)
        replacements[store] = Replacement(choice.outputs, [choice])
    replace(in_tensorflow.graph, replacements)


def _registered(function: Callable[..., tf.Tensor], like: Sequence[tf.Tensor]) -> str:
    """The name of a new function of the current graph, whose arguments are like these."""
    branch = FuncGraph(libraries.unique_function_name("split_branch"))
    with branch.as_default():
        branch.inputs = [tf.compat.v1.placeholder(t.dtype, t.shape) for t in like]
        branch.outputs = [function(*branch.inputs)]
    return libraries.register(branch)
