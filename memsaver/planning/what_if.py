"""Estimates how changes that the user could make would lower the peak, using the core graph.

A `WhatIf` holds no framework objects, so a `Plan` can keep it and search only when it is asked.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from memsaver.core.graph import Graph, Reason, Schedule
from memsaver.core.simulator import simulate
from memsaver.core.units import format_bytes
from memsaver.machine.arrays import ArrayType, Given
from memsaver.machine.runtime import Runtime
from memsaver.machine.splittable import Splittable
from memsaver.machine.step import METRIC, Step
from memsaver.machine.weights import Sizes, layout_free, name_of, values_of_weights
from memsaver.planning import changes
from memsaver.planning.device_schedule import DeviceSchedule
from memsaver.planning.request import Request
from memsaver.records import chunks
from memsaver.records.summary import Remedy
from memsaver.report.advice import MORE_TIME
from memsaver.search.choose import Mode, choose_schedule
from memsaver.search.splitting import estimate
from memsaver.search.tile_regions import has_few_images

_WORTH_SAYING = 0.9  # a remedy is listed only if it lowers the peak to this share or less
_SHARE_FOR_TILES, _ROOM = 0.3, 1.15  # of the peak, to aim at; a budget's margin over that
_LARGE_SHARE = 0.02  # a metric's ops count only if they touch a tensor above this share of the peak
_TYPED_SHARE = 1e-4  # a value below this share of the peak is left as it is by every change
_MOST_FROZEN = 2  # weights of one shape, as an embedding and a head are; more are a whole model
_SHORT_FLOATS = ("float16", "bfloat16")
_IN_PLACE_OF = {  # the remedy to suggest, by the reason that an op cannot be recomputed
    Reason.STATEFUL: "Draw random numbers with stateless ops",
    Reason.PYTHON: "Use the framework's ops in place of the calls of Python",
}


class _Change(NamedTuple):
    text: str
    graph: Graph
    option: str = ""  # see `Remedy`
    added_bytes: int = 0  # memory that the change takes, and the graph does not show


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
    is_overhead_ours: bool
    metrics: dict[str, list[int]]  # the large nodes of each metric, by its name
    per_example: Collection[int]  # the values that grow with the batch
    given: Given
    types: Mapping[int, ArrayType]  # of the values that are large enough to matter
    exact: Collection[int]  # see `_exact_nodes`
    keeps_16_bits: bool  # whether a tensor of 16 bits takes half the memory on this device
    donatable_bytes: int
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
        least_bytes = _TYPED_SHARE * planned.timeline.peak_bytes
        large = (v for v, value in enumerate(graph.values) if value.bytes > least_bytes)
        return cls(
            graph,
            planned.schedule or step.graph.plain,
            step.runtime,
            {**_IN_PLACE_OF, **step.substitutes},
            planned.peak_bytes,
            planned.transformed_overhead,
            request.mode,
            request.max_overhead,
            request.is_overhead_ours,
            _metrics(step, int(_LARGE_SHARE * planned.timeline.peak_bytes)),
            step.per_example(),
            original.given(),
            {v: kind for v in large if (kind := step.type_of(v))},
            _exact_nodes(planned),
            # A compiler computes in float32 on a CPU, and stores that too.
            not (step.runtime.compiler and step.device.startswith("CPU")),
            step.donatable_bytes(),
            unsplit,
        )

    def remedies(self, kept_because: Collection[Reason]) -> tuple[Remedy, ...]:
        """Return the changes that lower the peak, the best first.

        `kept_because` holds the reasons why tensors at the peak could not be recomputed.
        """
        if not self._simulated_bytes:
            return ()
        found = [self._with_more_time(), self._in_tiles()]
        # Rough searches are enough, since only a large saving is worth reporting.
        found += (
            self._searched(change, self.mode, self.max_overhead, rough=True)
            for change in self._changes(kept_because)
        )
        return tuple(sorted(filter(None, found), key=lambda remedy: remedy.peak_bytes))

    @functools.cached_property
    def _simulated_bytes(self) -> int:
        return simulate(self.graph, self.schedule).peak_bytes

    def _with_more_time(self) -> Remedy | None:
        change = MORE_TIME
        if self.max_overhead is not None and not self.is_overhead_ours:
            change += ", without max_overhead"
        elif self.mode is not Mode.AUTO:
            return None
        if not (self.unsplit and (lowest := estimate(*self.unsplit, Mode.MEMORY))):
            # A rough search with more time seldom beats the full one that made this plan.
            return self._searched(_Change(change, self.graph), Mode.MEMORY, None, rough=False)
        # The chunks of "memory" are smaller than this plan's, so `self.graph` does not show them.
        # Scale this plan's peak by the estimate instead.
        share = lowest[0] / self._simulated_bytes
        remedy = Remedy(change, int(share * self.peak_bytes), lowest[1])
        return remedy if share <= _WORTH_SAYING else None

    def _in_tiles(self) -> Remedy | None:
        """Offer a budget that tiles meet, in more time than a mode may spend, as norms need."""
        if not (self.unsplit and has_few_images(self.unsplit[1])):
            return None
        aim_bytes = int(_SHARE_FOR_TILES * self._simulated_bytes)
        found = estimate(*self.unsplit, Mode.AUTO, aim_bytes)
        if not found or found[0] > 2 * aim_bytes:
            return None
        share = max(found[0], aim_bytes) / self._simulated_bytes
        size = format_bytes(peak_bytes := int(_ROOM * share * self.peak_bytes), round_up=True)
        change = f'Pass budget="{size.replace(" ", "")}", which runs the images in small tiles'
        return Remedy(change, peak_bytes, found[1])

    def _searched(
        self, change: _Change, mode: Mode, max_overhead: float | None, *, rough: bool
    ) -> Remedy | None:
        graph = change.graph
        if graph is not self.graph and graph == self.graph:
            return None
        anew = choose_schedule(graph, mode, None, max_overhead, self.spent_overhead, rough=rough)
        step = Step(graph, names=(), landmarks={}, runtime=self.runtime)
        # Use the new schedule even if this plan's is better, since the user would get a new search.
        best = DeviceSchedule(step, step, anew)
        peak_bytes = best.peak_bytes + change.added_bytes
        if (
            best.timeline.peak_bytes + change.added_bytes > _WORTH_SAYING * self._simulated_bytes
            or peak_bytes > _WORTH_SAYING * self.peak_bytes
        ):
            return None
        overhead = (1 + best.overhead) * (1 + self.spent_overhead) - 1
        return Remedy(change.text, peak_bytes, overhead, change.option)

    def _changes(self, kept_because: Collection[Reason]) -> Iterator[_Change]:
        graph, size = self.graph, self.given.batch_size
        for metric, nodes in self.metrics.items():
            yield _Change(f"Train without the {metric}", changes.without(graph, nodes))
        for reason in (reason for reason in self.substitutes if reason in kept_because):
            yield _Change(self.substitutes[reason], changes.repeatable(graph, reason))
        shapes = {value: kind.shape for value, kind in self.types.items()}
        copies, gradients = values_of_weights(graph, shapes, self.given.weights)
        yield from self._changes_to_the_weights(gradients)
        if self.per_example and size > 1:
            halved = changes.scaled(graph, self.per_example, size // 2 / size)
            verb = "Lower" if size % 2 else "Halve"
            yield _Change(f"{verb} the batch, to {size // 2}", halved, f"batch={size // 2}")
        dtypes = {kind.dtype for kind in self.types.values()}
        if self.keeps_16_bits and self.given.weights and dtypes.isdisjoint(_SHORT_FLOATS):
            floats = {value for value, kind in self.types.items() if kind.dtype == "float32"}
            mixed = changes.in_mixed_precision(graph, floats - {*copies, *gradients}, self.exact)
            # The products read a copy of each weight, in 2 bytes an element.
            cast_bytes = 2 * sum(weight.type.elements for weight in self.given.weights)
            text = "Train in mixed precision, which rounds more"
            yield _Change(text, mixed, 'precision="bf16"', cast_bytes)

    def _changes_to_the_weights(self, gradients: Mapping[int, Sizes]) -> Iterator[_Change]:
        graph, weights = self.graph, self.given.weights
        # A compiler may allocate all the results at the start, as one value of no type.
        pooled = [v for v in graph.results if not graph.producer[v] and v not in self.types]
        others = tuple(v for v in graph.results if not graph.nodes[graph.producer[v]].backward)
        if self.donatable_bytes:
            sizes = {v: max(graph.values[v].bytes - self.donatable_bytes, 0) for v in pooled}
            text = "Donate the weights and the optimizer's state to the step, with donate_argnums"
            yield _Change(text, changes.resized(graph, sizes))
            pooled = []  # a frozen weight would be returned as well
        elif others != graph.results and weights and Reason.RESULT in self.substitutes:
            yield _Change(self.substitutes[Reason.RESULT], replace(graph, results=others))
        if not weights:
            return
        frozen = changes.scaled(graph, [*gradients, *pooled], 0)
        yield _Change("Train LoRA adapters in place of the weights", frozen, "lora=True")
        largest = max((weight.type for weight in weights), key=lambda kind: kind.elements)
        sizes_of_it = layout_free(largest.shape)
        alike = [weight for weight in weights if layout_free(weight.type.shape) == sizes_of_it]
        if len(alike) <= _MOST_FROZEN and len(alike) < len(weights):
            share = len(alike) * largest.elements / sum(w.type.elements for w in weights)
            own = [value for value in gradients if gradients[value] == sizes_of_it]
            frozen = changes.scaled(changes.scaled(graph, own, 0), pooled, 1 - share)
            yield _Change(f"Freeze {name_of(weights, sizes_of_it)} ({largest})", frozen)


def _exact_nodes(planned: DeviceSchedule) -> set[int]:
    """Return the nodes that mixed precision leaves in float32, and the loops that have one."""
    step, original, is_exact = planned.step, planned.original, changes.STAYS_IN_FLOAT32.search
    kinds = {kind for kind in {*step.kinds, *original.kinds} if is_exact(kind)}
    loops = chunks.loops_in(original, planned.split) if original.kinds else []
    found = {
        index
        for index, kind in enumerate(step.kinds)
        if kind in kinds or step.graph.nodes[index].kept_because is Reason.CHUNKED
    }
    for index, number in chunks.by_node(step, loops).items():
        members = map(loops[number].splittable.origin, loops[number].axis_splits)
        if kinds.isdisjoint(original.kinds[member] for member in members):
            found.discard(index)
    return found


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
