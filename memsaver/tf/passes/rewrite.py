"""Applies a schedule: copies the ops to recompute, and orders ops by control edges or barriers."""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import cast

import tensorflow as tf

from memsaver.core.coarsen import small_bytes
from memsaver.core.graph import Schedule
from memsaver.planning import DeviceSchedule
from memsaver.tf.analysis.extract import Extracted
from memsaver.tf.graph import edit, rules
from memsaver.tf.graph.state import state_of
from memsaver.tf.passes import barriers, lean
from memsaver.tf.passes.unfolding import Unfolding
from memsaver.tf.private import graph_edits, xla
from memsaver.tf.runtime.waits import find_waits
from memsaver.xla.stages import find_stages

_JOINED_AT_ONCE = 8  # how many awaited ops each `NoOp` of `_Joins` adds


def rewrite(extracted: Extracted, planned: DeviceSchedule) -> None:
    if planned.schedule is None:
        return
    enforce = _with_barriers if extracted.target.compiled else _with_control_edges
    unfolding = Unfolding(extracted, planned.timeline.peak_bytes)
    enforce(_Run(extracted, unfolding), planned.schedule, planned)


def _with_control_edges(run: "_Run", schedule: Schedule, planned: DeviceSchedule) -> None:
    graph, extracted = run.graph, run.extracted
    waits = find_waits(
        graph, schedule, planned.timeline, planned.limit_bytes, extracted.unorderable
    )
    awaited = {position for positions in waits.values() for position in positions}
    made: list[tf.Operation] = []
    signals: list[tf.Operation] = []  # for each position, the op that signals that it is done
    joins = _Joins(awaited, signals)
    for position, index in enumerate(schedule):
        made.append(run.add(index, joins.ops_to_await(waits.get(position, ()))))
        if extracted.chains.ends_at(extracted.ops[index]):
            signals.append(run.end_chain(index, position >= graph.fixed_count))
        else:
            signals.append(_finished(made[-1]) if position in awaited else made[-1])
        for slot in extracted.copies.to_share.get(extracted.ops[index], ()):
            lean.share_variable(made[-1], slot)
        if index in extracted.lean:
            lean.use_lean_kernels(
                made[-1], extracted.ops[index], extracted.shapes, extracted.pricing
            )
    if extracted.target.clustered:  # XLA ignores control edges inside a cluster
        starts = find_stages(graph, schedule, planned.timeline, planned.limit_bytes)
        for position in range(graph.fixed_count, len(schedule)):
            if made[position].inputs:
                xla.set_cluster_scope(
                    made[position], f"memsaver_{bisect.bisect_right(starts, position)}"
                )


class _Joins:
    """Lets ops that wait for many of the same ops share a chain of `NoOp`s, to save control edges.

    Each `NoOp` waits for the one before it and for a few more of the awaited positions. Without the
    chain, ops with no order among them, such as weight updates, would each wait for hundreds of
    ops.
    """

    def __init__(self, awaited: Iterable[int], signals: list[tf.Operation]) -> None:
        self.awaited, self.signals = sorted(awaited), signals
        self.chain: list[tf.Operation] = []

    def ops_to_await(self, positions: Sequence[int]) -> list[tf.Operation]:
        # The last position keeps a direct edge, which may be all that stops Grappler from merging a
        # copy with its original.
        links = bisect.bisect_left(self.awaited, max(positions, default=0)) // _JOINED_AT_ONCE
        joined_below = self.awaited[links * _JOINED_AT_ONCE] if positions else 0
        rest = [self.signals[position] for position in positions if position >= joined_below]
        if len(positions) - len(rest) <= _JOINED_AT_ONCE:
            return [self.signals[position] for position in positions]
        for link in range(len(self.chain), links):
            own = self.awaited[link * _JOINED_AT_ONCE : (link + 1) * _JOINED_AT_ONCE]
            join = edit.make_op("NoOp", [], {}, origin=self.signals[own[-1]], name="join")
            graph_edits.set_control_inputs(
                join, [*self.chain[-1:], *(self.signals[p] for p in own)]
            )
            self.chain.append(join)
        return [self.chain[links - 1], *rest]


def _finished(op: tf.Operation) -> tf.Operation:
    """Return an op that finishes only when the outputs of `op` are ready.

    That is `op` itself, except for a conditional. Once that is lowered, a control edge from it
    waits only for its side effects (lower_if_op.cc).
    """
    if op.type not in rules.CONDITIONALS or not op.outputs:
        return op
    types = edit.types_attr(op.outputs)
    return edit.make_op("IdentityN", op.outputs, {"T": types}, origin=op, name="finished")


def _with_barriers(run: "_Run", schedule: Schedule, planned: DeviceSchedule) -> None:
    """Enforce a schedule under XLA, which ignores control edges.

    The live tensors pass through one optimization barrier before each stage, so that no stage can
    start early.
    """
    graph, extracted = run.graph, run.extracted
    barriers.warn_if_ignored(extracted.target)
    starts = find_stages(graph, schedule, planned.timeline, planned.limit_bytes)
    small = small_bytes(graph, planned.timeline.peak_bytes)
    allowed = barriers.passable(extracted.ops, extracted.shapes)
    alive: list[list[int]] = [[] for _ in starts]
    for life in planned.timeline.lifetimes:
        for cut in range(
            bisect.bisect_right(starts, life.first), bisect.bisect_right(starts, life.last)
        ):
            alive[cut].append(life.value)

    for cut, (start, end) in enumerate(itertools.pairwise([0, *starts, len(schedule)]), start=-1):
        stage = list(schedule[start:end])
        if cut >= 0:
            stage = _run_small_roots(run, stage, small)
            passing = {value for value in alive[cut] if id(extracted.tensors[value]) in allowed}
            passing |= _inputs_of_roots(run, stage, passing, allowed, small)
            run.add_barrier(sorted(passing), schedule[start])
        for index in stage:
            run.add(index, [])


def _run_small_roots(run: "_Run", stage: list[int], small: int) -> list[int]:
    """Add the stage's small ops that are ready to run ahead of its barrier, and return the others.

    Those are ops such as weight reads and seeds, which touch at most `small` bytes and have not run
    before.
    """
    graph, rest = run.graph, []
    for index in stage:
        is_small = all(
            graph.values[graph.buffer[v]].bytes <= small for v in graph.nodes[index].inputs
        )
        is_ready = all(run.has_run[before] for before in graph.predecessors[index])
        if is_small and is_ready and graph.touched_bytes[index] <= small and not run.has_run[index]:
            run.add(index, [])
        else:
            rest.append(index)
    return rest


def _inputs_of_roots(
    run: "_Run", stage: list[int], passing: set[int], allowed: set[int], small: int
) -> set[int]:
    """Return more values to pass through the barrier, so that it delays the stage's large ops.

    A large op that depends on nothing from the barrier, such as a random draw, gets one of its
    inputs added. Otherwise it could run at the very start, and XLA would merge a copy with its
    original.
    """
    graph, tensors = run.graph, run.extracted.tensors
    held_back, found = set(passing), set()
    for index in stage:
        buffers = [graph.buffer[value] for value in graph.nodes[index].inputs]
        if graph.output_bytes[index] > small and held_back.isdisjoint(buffers):
            ready = [
                b for b in buffers if id(tensors[b]) in allowed and run.has_run[graph.producer[b]]
            ]
            found.update(ready[:1])
            held_back.update(ready[:1])
        if not held_back.isdisjoint(buffers):
            held_back.update(graph.nodes[index].outputs)
    return found


class _Run:
    """Edits the graph in schedule order, so that each op reads the latest copy of its inputs."""

    def __init__(self, extracted: Extracted, unfolding: Unfolding) -> None:
        self.extracted, self.graph, self._unfolding = extracted, extracted.step.graph, unfolding
        self.latest = list(extracted.tensors)
        self._value_of = {id(tensor): value for value, tensor in enumerate(extracted.tensors)}
        self._inputs = [tuple(op.inputs) for op in extracted.ops]
        self._control_inputs = [list(op.control_inputs) for op in extracted.ops]
        self.has_run = [False] * len(extracted.ops)
        self._clock = itertools.count(1)
        self._written = [0] * len(extracted.tensors)

    def add(self, index: int, awaited: list[tf.Operation]) -> tf.Operation:
        """Schedule a node once more, to start after the `awaited` ops, and return its op.

        That is the user's own op the first time, and a copy for each recomputation.
        """
        op, node = self.extracted.ops[index], self.graph.nodes[index]
        inputs = [
            self._read(value)
            if (value := self._value_of.get(id(tensor), -1)) in node.inputs
            else tensor
            for tensor in self._inputs[index]
        ]
        may_change = self.has_run[index] or index >= self.graph.fixed_count
        if may_change:
            self._unfolding.hide_input(index, inputs)
        if awaited and self.extracted.chains.starts_at(op):
            # Control edges on the op would prevent the fusion, so they go on an `Identity` before
            # it. Grappler prunes that after fusing the chain.
            inputs[1] = edit.gated_identity(inputs[1], awaited, origin=op, name="relay")
            awaited = []
        if self.has_run[index]:
            edit.refuse_feeds(op)
            op = edit.copy_op(
                op, inputs, list(dict.fromkeys([*self._control_inputs[index], *awaited]))
            )
            state_of(op.graph).backward.add(op.name)
        else:
            for position, (old, new) in enumerate(zip(self._inputs[index], inputs, strict=True)):
                if new is not old:
                    graph_edits.replace_input(op, position, new)
            for before in awaited:
                graph_edits.add_control_input(op, before)
        if may_change:
            op = self._unfolding.stand_in(index, op)
        self.has_run[index] = True
        self._write(node.outputs, op.outputs)
        return op

    def end_chain(self, index: int, may_reroute: bool) -> tf.Operation:
        """Add an `Identity` after a fused chain's last op, and return it for other ops to wait for.

        A control edge from the chain itself would prevent the fusion. With `may_reroute`, the
        chain's readers also read the `Identity`. That keeps a reader that is left as the chain's
        only one from being fused into the chain.
        """
        (value,) = self.graph.nodes[index].outputs
        origin = self.extracted.ops[index]
        # An `Identity` with no control edge is pruned before fusing.
        anchor = edit.make_op("NoOp", [], {}, origin=origin, name="anchor")
        relay = edit.gated_identity(self.latest[value], [anchor], origin=origin, name="relay")
        if may_reroute:
            self._write([value], [relay])
        return relay.op

    def add_barrier(self, values: list[int], before: int) -> None:
        if values:
            tensors = [self.latest[value] for value in values]
            self._write(values, barriers.barrier(tensors, self.extracted.ops[before]))

    def _write(self, values: Sequence[int], tensors: Sequence[tf.Tensor]) -> None:
        for value, tensor in zip(values, tensors, strict=True):
            self.latest[value], self._written[value] = tensor, next(self._clock)

    def _read(self, value: int) -> tf.Tensor:
        """Return a value's latest tensor. A view of a buffer that was since replaced is rebuilt.

        A buffer is replaced when it passes a barrier or is recomputed.
        """
        stale, view = [], value
        while self._written[view] < self._written[self.graph.buffer[value]]:
            stale.append(self.graph.producer[view])
            view = cast(int, self.graph.values[view].view_of)
        for index in reversed(stale):
            self.add(index, [])
        return self.latest[value]
