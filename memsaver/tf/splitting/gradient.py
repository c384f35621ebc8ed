"""Differentiates a loop over chunks, for a step that is itself differentiated from outside."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from memsaver.search.chunk_loop import Loop, Lowering, Run, Slice
from memsaver.tf.analysis.extract import Extracted
from memsaver.tf.graph import splice
from memsaver.tf.private import op_facts, op_gradients
from memsaver.tf.splitting.analysis import SplitAnalysis
from memsaver.tf.splitting.size_tensors import SizeTensors
from memsaver.tf.splitting.spans import Spans
from memsaver.tf.splitting.tiles import emitter_of

_Lookup = Callable[[tf.Tensor], tf.Tensor | None]


@dataclass(frozen=True)
class WholeGradient:
    """The gradient function of a loop over chunks.

    It runs the loop's ops again as a single chunk, so it is exact, but saves no memory.
    """

    loop: Loop
    analysis: SplitAnalysis
    extracted: Extracted
    spans: Spans
    values: Sequence[int]  # the call's first inputs
    unknowns: Sequence[int]  # the unknown sizes, which are the call's remaining inputs

    def __call__(self, call: tf.Operation, *gradients: Any) -> Any:
        """Return the gradients of the call's inputs, given those of its outputs.

        Unlike in `for_saved_models`, a custom gradient in the loop may read any tensor of the step.
        """

        def stand_in(tensor: tf.Tensor, in_loop: _Lookup) -> tf.Tensor:
            return tensor if (found := in_loop(tensor)) is None else found

        return self._gradients(call.inputs, gradients, stand_in)

    def for_saved_models(
        self, arguments: Sequence[tf.Tensor], results: Sequence[tf.Tensor]
    ) -> list[tf.Tensor]:
        """Return the results of the call's function, with this gradient attached as a custom one.

        A SavedModel loses the gradient of a call, but keeps a custom gradient inside its function.
        """

        def gradient(*gradients: Any) -> Sequence[Any]:
            try:
                return self._gradients(arguments, gradients, _computed_from_the_loop)
            except (LookupError, NotImplementedError) as error:  # the step can still be saved
                return [_failing(argument, str(error)) for argument in arguments]

        return _with_gradient(arguments, results, gradient)

    def _gradients(
        self,
        arguments: Sequence[tf.Tensor],
        gradients: Sequence[Any],
        stand_in: Callable[[tf.Tensor, _Lookup], tf.Tensor],
    ) -> list[Any]:
        loop, tensors = self.loop, self.extracted.tensors
        inputs = [tf.identity(tensor) for tensor in arguments]
        values = dict(zip(self.values, inputs, strict=False))
        unknowns = dict(zip(self.unknowns, inputs[len(values) :], strict=True))
        sizes = SizeTensors(self.analysis.sizes, unknowns.__getitem__)
        spans = self.spans.as_one()
        first, *_, end = spans.edges(sizes)
        start, size = tf.convert_to_tensor(first, tf.int32), end - first
        shared = loop, self.analysis, self.extracted, spans, sizes
        chunk = emitter_of(loop)(*shared, lambda value, _: values[value], start, size, 1, first)
        whole = {id(tensors[value]): tensor for value, tensor in values.items()}

        def counterpart(tensor: tf.Tensor) -> tf.Tensor:
            return stand_in(tensor, lambda each: whole.get(id(each)))

        lowering = Lowering(chunk, {})
        for instruction in loop.instructions:  # one chunk is the whole, so nothing is stored
            if isinstance(instruction, Slice | Run):
                lowering.emit(instruction)
            if not isinstance(instruction, Run):
                continue
            op, keys, parts = (
                self.extracted.ops[instruction.node],
                instruction.makes,
                lowering.parts,
            )
            made = [tf.cast(parts[key], tensors[key[0]].dtype) for key in keys]
            if op_facts.has_attribute(op, op_gradients.OVERRIDE):
                read = [
                    (parts[value, cut] if cut else chunk.whole(value))
                    if _has_gradient(tensors[value])
                    else None
                    for value, cut in instruction.reads
                ]
                custom = splice.rebound_gradient(op, counterpart)
                made = _with_gradient(
                    read, made, lambda *given, custom=custom: custom(None, *given)
                )
            parts.update(zip(keys, made, strict=True))
            whole.update(zip(map(id, op.outputs), made, strict=True))
        outputs = [whole[id(tensors[value])] for value in loop.outputs]
        pairs = [
            (output, _fitted(gradient, output))
            for output, gradient in zip(outputs, gradients, strict=True)
            if gradient is not None and _has_gradient(output)
        ]
        return tf.gradients([y for y, _ in pairs], inputs, [gradient for _, gradient in pairs])


def _has_gradient(tensor: tf.Tensor | None) -> bool:
    return tensor is not None and (tensor.dtype.is_floating or tensor.dtype.is_complex)


def _fitted(gradient: Any, output: tf.Tensor) -> Any:
    """Broadcast a gradient to its output's shape, unless it is sparse or its shape is static.

    For an unused output, a loaded model passes zeros that have size 1 on each unknown axis.
    """
    if isinstance(gradient, tf.IndexedSlices) or gradient.shape.is_fully_defined():
        return gradient
    return tf.broadcast_to(gradient, tf.shape(output))


def _with_gradient(
    inputs: Sequence[tf.Tensor | None], outputs: Sequence[tf.Tensor], gradient: Callable[..., Any]
) -> list[tf.Tensor]:
    """Return the outputs with a custom gradient attached.

    `gradient` maps the outputs' gradients to the inputs'. Unlike `tf.custom_gradient`, this does
    not keep the graph alive forever.
    """
    ends = [slot for slot, tensor in enumerate(outputs) if _has_gradient(tensor)]
    starts = [slot for slot, tensor in enumerate(inputs) if _has_gradient(tensor)]
    if not ends:
        return list(outputs)

    def of_the_identity(_: tf.Operation | None, *gradients: Any) -> list[Any]:
        given = dict(zip(ends, gradients, strict=False))
        found = gradient(*map(given.get, range(len(outputs))))
        found = found if isinstance(found, list | tuple) else [found]
        return [*[None] * len(ends), *(found[slot] for slot in starts)]

    passed = tf.identity_n([*(outputs[s] for s in ends), *(inputs[s] for s in starts)])
    op_gradients.set_custom_gradient(passed[0].op, of_the_identity)
    new = dict(zip(ends, passed, strict=False))
    return [new.get(slot, tensor) for slot, tensor in enumerate(outputs)]


def _computed_from_the_loop(tensor: tf.Tensor, in_loop: _Lookup) -> tf.Tensor:
    """Return a stand-in for a tensor of the step, computed from the loop's own tensors.

    A gradient in a SavedModel can read only the tensors of its own function. Raises
    `NotImplementedError` if the tensor cannot be computed from those.
    """
    captured = {id(inner): outer for outer, inner in tensor.graph.captures}

    def existing(each: tf.Tensor) -> tf.Tensor | None:
        found, outer = in_loop(each), captured.get(id(each))
        return outer if found is None and not tf.is_symbolic_tensor(outer) else found

    if (found := splice.computed_again(tensor, existing)) is None:
        raise NotImplementedError(
            f"a custom gradient reads {tensor.name}, which memsaver's loop over chunks does not. "
            "Pass it to the tf.custom_gradient function as an argument, or save with split=False."
        )
    return found


def _failing(like: tf.Tensor, reason: str) -> tf.Tensor | None:
    """Return a gradient that fails when it runs. XLA drops the assert, and gives NaN instead."""
    if not _has_gradient(like):
        return None
    message = [f"This saved step cannot be differentiated: {reason}"]
    with tf.control_dependencies([tf.raw_ops.Assert(condition=False, data=message)]):
        return like * math.nan
