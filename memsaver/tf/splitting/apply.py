"""Replaces the ops of a split with loops over chunks, in a function whose trace has ended."""

from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

from memsaver.search.chunk_loop import Loop
from memsaver.search.split import Split, loops_of
from memsaver.tf.analysis.extract import Extracted
from memsaver.tf.graph import edit, functions
from memsaver.tf.graph.replace import Replacement, replace
from memsaver.tf.graph.state import state_of
from memsaver.tf.private import eager, graph_edits
from memsaver.tf.splitting.analysis import SplitAnalysis
from memsaver.tf.splitting.loops import LoopBuilder
from memsaver.tf.splitting.placing import beside
from memsaver.tf.splitting.size_tensors import SizeTensors
from memsaver.tf.splitting.sizes import Measured, all_known


def apply_split(extracted: Extracted, analysis: SplitAnalysis, split: Split) -> None:
    """Build the split's loops, and put them in place of the ops that they compute.

    `extracted` holds the ops to edit: those that `analysis` was read from, or copies of them.
    """
    graph = extracted.ops[0].graph
    with graph.as_default(), tf.control_dependencies(None), eager.unrecorded():
        _Splitter(graph, extracted, analysis).run(split)


class _Splitter:
    def __init__(self, graph: tf.Graph, extracted: Extracted, analysis: SplitAnalysis) -> None:
        self.graph, self.extracted, self.analysis = graph, extracted, analysis
        self.ops, self.tensors = extracted.ops, extracted.tensors
        self.core = analysis.splittable.graph
        self.sizes = SizeTensors(analysis.sizes, self._read_unknown)

    def run(self, split: Split) -> None:
        layout = loops_of(self.analysis.splittable, split)
        dead = set(self.graph.get_operations()) - functions.live_ops(self.graph, self.graph.outputs)
        checks = [
            (at, self._check(self.ops[at], *pair))
            for at, pair in zip(self.analysis.checked_at, self.analysis.sizes.checks, strict=True)
        ]
        made: dict[int, tf.Tensor] = {}
        stands_for: dict[int, tf.Operation] = {}
        for loop, chunking in zip(layout.loops, split.chunkings, strict=True):
            largest = max(loop.axis_splits, key=self.core.output_bytes.__getitem__)
            with beside(self.ops[max(loop.axis_splits)]):
                builder = LoopBuilder(
                    loop, chunking, self.analysis, self.extracted, self.ops[largest]
                )
                call = builder.build(self.sizes)
            awaited = [
                *self._awaited(loop, call),
                *(c for at, c in checks if at in loop.axis_splits),
            ]
            graph_edits.set_control_inputs(call, dict.fromkeys(awaited))
            if any(self.core.nodes[index].backward for index in loop.axis_splits):
                state_of(self.graph).backward.add(call.name)
            made.update(zip(loop.outputs, call.outputs, strict=True))
            stands_for.update(dict.fromkeys(loop.stands_for, call))

        replacements = {
            self.ops[index]: Replacement(
                [made.get(value) for value in self.core.nodes[index].outputs],
                [stands_for[index]] if index in stands_for else [],
            )
            for index in layout.replaced
        }
        replacements.update(
            (self.ops[i], self._shapes_from_sizes(i)) for i in self.analysis.shape_readers
        )
        for index, awaited_nodes in self.analysis.hints.items():
            if (op := self.ops[index]) not in replacements:
                hints = {self.ops[before] for before in awaited_nodes}
                graph_edits.set_control_inputs(op, [c for c in op.control_inputs if c not in hints])
        self.graph.control_outputs.extend(check for _, check in checks)
        replace(self.graph, replacements | _dead_readers(replacements, dead))

    def _read_unknown(self, prime: int) -> tf.Tensor:
        unknown = self.analysis.sizes.unknown[prime]
        assert isinstance(unknown, Measured)
        with beside(self.tensors[unknown.value].op):
            return tf.shape(self.tensors[unknown.value])[unknown.axis]

    def _awaited(self, loop: Loop, call: tf.Operation) -> Iterator[tf.Operation]:
        """Yield the ops that the loop's call needs control edges from.

        These are the ops that the replaced ops waited for, and the producers of inputs that the
        call does not read, such as sizes. Such a producer may wait for an assert, which must still
        come first.
        """
        yield from (self.ops[index] for index in loop.after)
        read = {id(tensor) for tensor in call.inputs}
        for value in loop.inputs:
            producer = self.core.producer[value]
            if id(self.tensors[value]) not in read and self.core.predecessors[producer]:
                yield self.tensors[value].op

    def _shapes_from_sizes(self, index: int) -> Replacement:
        """Return a replacement for an op such as `Shape` that does not read the op's input.

        After the split that input might never exist whole, so the result is built from its sizes.
        """
        node, op = self.core.nodes[index], self.ops[index]
        awaited = [
            self.ops[before] for before in node.after if self.ops[before] in op.control_inputs
        ]
        outputs = []
        with beside(op):
            for value, old in zip(node.outputs, op.outputs, strict=True):
                sizes = self.analysis.values[value]
                if all_known(sizes):
                    new = tf.constant(sizes.astype(np.int64), old.dtype)
                elif sizes.ndim:
                    new = tf.cast(self.sizes.vector(list(sizes)), old.dtype)
                else:  # a number of elements may be too large for an int32
                    known, primes = self.analysis.sizes.factors(sizes.item())
                    factors = [tf.cast(self.sizes[prime], old.dtype) for prime in primes]
                    new = known * tf.reduce_prod(factors)
                outputs.append(edit.gated_identity(new, awaited, origin=op, name="shape"))
        return Replacement(outputs, [tensor.op for tensor in outputs])

    def _check(self, op: tf.Operation, *pair: int) -> tf.Operation:
        """Add an assert that two sizes are equal, as the op would check on whole tensors."""
        with beside(op):
            one, other = (self.sizes[size] for size in pair)
            message = [f"Incompatible shapes: the sizes that meet in {op.name} are", one, other]
            # XLA drops asserts, but a negative size makes the compilation fail.
            if self.extracted.target.compiled:
                message.append(tf.fill([-tf.abs(one - other)], 0, "incompatible_shapes"))
            return tf.raw_ops.Assert(condition=tf.equal(one, other), data=message)


def _dead_readers(
    replaced: Iterable[tf.Operation], dead: set[tf.Operation]
) -> dict[tf.Operation, Replacement]:
    """Return empty replacements for unused ops that would be left reading a replaced op."""
    found: dict[tf.Operation, Replacement] = {}
    pending = list(replaced)
    while pending:
        for reader in edit.consumers(pending.pop()):
            if reader in dead and reader not in found:
                found[reader] = Replacement([None] * len(reader.outputs), [])
                pending.append(reader)
    return found
