"""Estimates how changes that the user could make would lower the peak, using the core graph.

A `WhatIf` holds no framework objects, so a `Plan` can keep it and search only when it is asked.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from memsaver.core.graph import Graph, Reason, Schedule, Value
from memsaver.core.simulator import simulate
from memsaver.machine.runtime import Runtime
from memsaver.machine.splittable import Splittable
from memsaver.machine.step import METRIC, Step
from memsaver.planning.device_schedule import DeviceSchedule
from memsaver.planning.request import Request
from memsaver.records.summary import Remedy
from memsaver.search.choose import Mode, choose_schedule
from memsaver.search.splitting import estimate

_WORTH_SAYING = 0.9  # a remedy is listed only if it lowers the peak to this share or less
_LARGE_SHARE = 0.02  # a metric's ops count only if they touch a tensor above this share of the peak
_IN_PLACE_OF = {  # the remedy to suggest, by the reason that an op cannot be recomputed
    Reason.STATEFUL: "Draw random numbers with stateless ops",
    Reason.PYTHON: "Use the framework's ops in place of the calls of Python",
}


@dataclass(frozen=True)
class WhatIf:
    graph: Graph
    schedule: Schedule
    runtime: Runtime
    substitutes: dict[Reason, str]
    peak_bytes: int  # the plan's peak, as that runtime predicts it
    spent_overhead: float
    mode: Mode
    max_overhead: float | None
    metrics: dict[str, list[int]]  # the large nodes of each metric, by its name
    per_example: Collection[int]  # the values that grow with the batch
    takes_weights: bool  # false for a bare graph, which has nothing resident
    unsplit: tuple[Graph, Splittable] | None  # the step as written, if it may be split

    @classmethod
    def of(cls, planned: DeviceSchedule, graph: Graph, request: Request) -> "WhatIf | None":
        """Collect what is needed to find remedies for a plan, or return `None` if it needs none.

        It needs none if the user got what they asked for: a budget, a saved plan, or any mode other
        than "auto" and "memory".
        """
        step = planned.step
        if planned.budget_bytes or request.saved or request.mode not in (Mode.AUTO, Mode.MEMORY):
            return None
        original, unsplit = planned.original, None
        if planned.schedule and original.splittable and not original.loops:
            splittable = original.splittable()  # copied without what the search has cached
            unsplit = replace(original.graph), replace(splittable, graph=replace(splittable.graph))
        return cls(
            graph,
            planned.schedule or step.graph.plain,
            step.runtime,
            {**_IN_PLACE_OF, **step.substitutes},
            planned.peak_bytes,
            planned.transformed_overhead,
            request.mode,
            request.max_overhead,
            _metrics(step, int(_LARGE_SHARE * planned.timeline.peak_bytes)),
            step.per_example(),
            bool(step.resident_bytes),
            unsplit,
        )

    def remedies(self, kept_because: Collection[Reason]) -> tuple[Remedy, ...]:
        """Return the changes that lower the peak, the best first.

        `kept_because` holds the reasons why tensors at the peak could not be recomputed.
        """
        if not self._simulated_bytes:
            return ()
        found = [self._with_more_time()]
        # Rough searches are enough, since only a large saving is worth reporting.
        found += (
            self._searched(change, graph, self.mode, self.max_overhead, rough=True)
            for change, graph in self._changes(kept_because)
        )
        return tuple(sorted(filter(None, found), key=lambda remedy: remedy.peak_bytes))

    @functools.cached_property
    def _simulated_bytes(self) -> int:
        return simulate(self.graph, self.schedule).peak_bytes

    def _with_more_time(self) -> Remedy | None:
        change = 'Pass checkpoints="memory"'
        if self.max_overhead is not None:
            change += ", without max_overhead"
        elif self.mode is not Mode.AUTO:
            return None
        if not (self.unsplit and (lowest := estimate(*self.unsplit, Mode.MEMORY))):
            # A rough search with more time seldom beats the full one that made this plan.
            return self._searched(change, self.graph, Mode.MEMORY, None, rough=False)
        # The chunks of "memory" are smaller than this plan's, so `self.graph` does not show them.
        # Scale this plan's peak by the estimate instead.
        share = lowest[0] / self._simulated_bytes
        remedy = Remedy(change, int(share * self.peak_bytes), lowest[1])
        return remedy if share <= _WORTH_SAYING else None

    def _searched(
        self, change: str, graph: Graph, mode: Mode, max_overhead: float | None, *, rough: bool
    ) -> Remedy | None:
        anew = choose_schedule(graph, mode, None, max_overhead, self.spent_overhead, rough=rough)
        step = Step(graph, names=(), landmarks={}, runtime=self.runtime)
        # Use the new schedule even if this plan's is better, since the user would get a new search.
        best = DeviceSchedule(step, step, anew)
        if (
            best.timeline.peak_bytes > _WORTH_SAYING * self._simulated_bytes
            or best.peak_bytes > _WORTH_SAYING * self.peak_bytes
        ):
            return None
        return Remedy(change, best.peak_bytes, (1 + best.overhead) * (1 + self.spent_overhead) - 1)

    def _changes(self, kept_because: Collection[Reason]) -> Iterator[tuple[str, Graph]]:
        graph = self.graph
        for metric, nodes in self.metrics.items():
            yield f"Train without the {metric}", _without(graph, nodes)
        for reason in (reason for reason in self.substitutes if reason in kept_because):
            yield self.substitutes[reason], _repeatable(graph, reason)
        others = tuple(v for v in graph.results if not graph.nodes[graph.producer[v]].backward)
        if others != graph.results and self.takes_weights:
            change = "Apply the gradients inside the step, freeze layers, or use LoRA"
            yield change, replace(graph, results=others)
        if self.per_example:
            yield "Halve the batch", _halved(graph, self.per_example)


def _metrics(step: Step, least_bytes: int) -> dict[str, list[int]]:
    """Return, by each metric's name, its large nodes that the backward pass does not depend on.

    A node is large if it reads or writes a buffer of more than `least_bytes`.
    """
    graph = step.graph
    feeds_backward = [node.backward for node in graph.nodes]
    for index in reversed(graph.plain):
        for value in graph.nodes[index].inputs if feeds_backward[index] else ():
            feeds_backward[graph.producer[value]] = True
    found = defaultdict(list)
    for index, node in enumerate(graph.nodes):
        sizes = (graph.values[graph.buffer[v]].bytes for v in node.inputs + node.outputs)
        is_large = not feeds_backward[index] and max(sizes, default=0) > least_bytes
        if is_large and (layer := step.locate(index).layer).startswith(METRIC):
            found[layer].append(index)
    return dict(found)


def _without(graph: Graph, nodes: Collection[int]) -> Graph:
    emptied = {value for index in nodes for value in graph.nodes[index].outputs}
    values = tuple(Value(0) if v in emptied else value for v, value in enumerate(graph.values))
    idle = {
        index: replace(graph.nodes[index], inputs=(), overwrites=(), seconds=0, scratch_bytes=0)
        for index in nodes
    }
    return replace(graph.with_nodes(idle), values=values)


def _repeatable(graph: Graph, reason: Reason) -> Graph:
    return graph.with_nodes(
        {
            index: replace(node, kept_because=None)
            for index, node in enumerate(graph.nodes)
            if node.kept_because is reason and graph.output_bytes[index]
        }
    )


def _halved(graph: Graph, per_example: Collection[int]) -> Graph:
    """Return the graph for half the batch.

    Scratch stays as it is, since a kernel's or a loop's may not shrink with the batch.
    """
    values = tuple(
        replace(value, bytes=value.bytes // 2) if index in per_example else value
        for index, value in enumerate(graph.values)
    )
    return replace(graph, values=values)
