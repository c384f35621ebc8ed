"""Finds the layer and the source line in the user's program that an op comes from."""

import functools
import os
import re
import sys
from collections.abc import Sequence

import tensorflow as tf

from memsaver.machine.roles import Frame, role_of, users_frame
from memsaver.machine.step import LOSS, OPTIMIZER, Place, source_line
from memsaver.tf.graph import edit
from memsaver.tf.graph.backward import GRADIENT_SCOPE

# Scopes that TensorFlow's own functions open inside a layer's.
_FUNCTION_SCOPES = re.compile(
    r"(/(moments|batchnorm|convolution|depthwise|MatMul|einsum|Tensordot|stateless_dropout|Gelu"
    r"|stateless_random_uniform)(_\d+)?)+$"
)
_CALL_SCOPES = re.compile(r"(^|/)(Stateful)?PartitionedCall(_\d+)?(?=/|$)")
_LOSS_SCOPE = re.compile(r"^compile_loss/([^/]+).*")
# The callers of this file only start the training, so their stack frames are ignored.
_FIT = os.path.join("memsaver", "keras", "tf_training.py")
_KERAS_3_LAYER = os.path.join(os.sep + "keras", "src", "layers", "layer.py")
_LAST_NUMBERS = re.compile(r"_\d+(?=/|$)")
_MOST_HOPS = 8  # how many ops `_layer_of` walks back in search of a name scope


class Places:
    def __init__(self, ops: Sequence[tf.Operation]) -> None:
        self.ops = ops

    def locate(self, node: int) -> Place:
        """Return the `Place` of a node: its layer, loss, metric or optimizer, and its line of code.

        The line is the innermost one in the user's own code, or "" if there is none.
        """
        op = self.ops[node]
        frames, path = _frames_of(op), self._path_of(op)
        starts = [index for index, frame in enumerate(frames) if frame.path.endswith(_FIT)]
        frames = frames[max(starts, default=0) :]
        role = "" if path.startswith(LOSS) else role_of(frames, path)
        if role.startswith(OPTIMIZER.strip()) and GRADIENT_SCOPE.search(op.name):
            role = ""  # `minimize` takes the model's gradients inside the optimizer
        if own := users_frame(frames):
            return Place(role or path, source_line(own.path, own.line), own.function)
        return Place(role or path)

    def _path_of(self, op: tf.Operation) -> str:
        path = _layer_of(op)
        return _LAST_NUMBERS.sub("", path) if self._has_renamed_layers else path

    @functools.cached_property
    def _has_renamed_layers(self) -> bool:
        """Return whether the layers' name scopes have a number appended, which must be removed.

        Keras 3.0 to 3.15 opens a layer's scope twice per call, so TensorFlow numbers it.
        """
        version = getattr(sys.modules.get("keras"), "__version__", "")
        if not re.match(r"3\.(\d|1[0-5])\.", version):
            return False
        ops = tf.Graph.get_operations(self.ops[0].graph)  # also those that a loop has replaced
        one_a_scope = {op.name.rpartition("/")[0]: op for op in ops}.values()
        return any(
            path.endswith(_KERAS_3_LAYER) for op in one_a_scope for path, *_ in _frames_of(op)
        )


def _frames_of(op: tf.Operation) -> list[Frame]:
    frames = op.traceback.get_user_frames() if op.traceback is not None else ()
    return [Frame(frame.filename, frame.lineno, frame.name) for frame in frames]


def _layer_of(op: tf.Operation) -> str:
    """Return the path of the op's layer, from the name scope that Keras opens for each layer.

    The gradient of a call and a sum of gradients have no such scope, so they take that of an input.
    """
    if not (_CALL_SCOPES.search(op.name) or op.type == "AddN"):
        return _scope_of(op)
    for _ in range(_MOST_HOPS):
        if _scope_of(op) or not op.inputs:
            break
        op = op.inputs[-1].op  # a gradient op's inputs from the forward pass come last
    return _scope_of(op)


def _scope_of(op: tf.Operation) -> str:
    name = _CALL_SCOPES.sub("/", GRADIENT_SCOPE.sub("", edit.origin_of(op)))
    scope = re.sub("/+", "/", name.rpartition("/")[0]).strip("/")
    return _LOSS_SCOPE.sub(rf"{LOSS}\1", _FUNCTION_SCOPES.sub("", scope))
