"""The planner's `Backend` for TensorFlow. Each covers one graph and one set of input shapes."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import tensorflow as tf

from memsaver.machine.runtime import Runtime
from memsaver.machine.splittable import Splittable
from memsaver.machine.step import Step
from memsaver.planning import Decision, DeviceSchedule, Transformations
from memsaver.planning.request import FOR_AN_INNER_STEP, Request
from memsaver.search.choose import Mode
from memsaver.tf.analysis import devices, input_sizes
from memsaver.tf.analysis.chosen import chosen_ops
from memsaver.tf.analysis.extract import Extracted, extract
from memsaver.tf.analysis.shapes import Shapes
from memsaver.tf.graph import drafts
from memsaver.tf.graph.joint import Joint, finished_joint, spans_workers
from memsaver.tf.graph.trace_context import InputShapes, TraceContext
from memsaver.tf.loops import pairs
from memsaver.tf.passes import bodies, compiling
from memsaver.tf.passes.dump import Dumper
from memsaver.tf.passes.rewrite import rewrite
from memsaver.tf.private import workers, xla
from memsaver.tf.private.op_facts import FuncGraph
from memsaver.tf.runtime.executor import Executor
from memsaver.tf.splitting import softmaxes
from memsaver.tf.splitting.analysis import SplitAnalysis, analyze_splits
from memsaver.tf.splitting.apply import apply_split

PlanInner = Callable[[FuncGraph, Request, TraceContext], object]


@dataclass(frozen=True)
class _Version:
    """The step after one set of transformations, in the user's graph or in a draft copy of it."""

    graph: tf.Graph
    joint: Joint
    given: InputShapes
    devices: list[Extracted]

    @property
    def steps(self) -> list[Step]:
        return [device.step for device in self.devices]


class _Scheduled(NamedTuple):
    """A version with its schedules. Its graph is edited to follow them only by `apply`."""

    version: _Version
    planned: Sequence[DeviceSchedule]


@dataclass(frozen=True)
class GraphBackend:
    graph: tf.Graph
    joint: Joint
    request: Request
    context: TraceContext
    given: InputShapes
    dumper: Dumper
    # Plans a step nested in a loop, a branch or a call. It is `None` while the graph is unfinished,
    # and the planner then gets no loops to checkpoint, no ops to split and no nested steps.
    plan_inner: PlanInner | None
    is_whole_program: bool = True  # false for a function that another step calls

    runs_what_it_compiles = False  # it compiles a draft, not the graph that runs

    @functools.cached_property
    def original(self) -> _Version:
        return self._extracted(self.graph, self.joint, self.given)

    @property
    def can_compile(self) -> bool:
        is_compiled = self.context.compiled and self.is_whole_program and bool(self.joint.ops)
        return is_compiled and devices.is_present(self.original.steps[0].device)

    def transform(self, transformations: Transformations, *, in_place: bool) -> _Version:
        assert self.plan_inner
        version = self._to_split if transformations.splits else self.original
        graph, joint, given, found = version.graph, version.joint, version.given, version.devices
        shapes = found[0].shapes
        may_be_undone = not in_place or self.context.dry or self.context.compiled
        if may_be_undone or graph is not self.graph:
            draft = drafts.draft_of(graph, joint.ops, joint.results)
            given = {draft.copies.copies[op]: shape for op, shape in given.items()}
            found = [_on_draft(device, draft) for device in found]
            graph, joint = draft.graph, finished_joint(draft.graph)
            shapes = Shapes(joint.ops, given, observed=self.context.observed)
        for name, request in transformations.inner_steps:
            self._plan_inner(graph.get_operation_by_name(name), shapes, request)
        for index, split in enumerate(transformations.splits):
            if split:
                apply_split(found[index], self._analysis(index), split)
        if transformations.splits and graph is self.graph:
            self.dumper.dump("split")
        if transformations.loops:
            if transformations.splits:
                shapes = Shapes(finished_joint(graph).ops, given, observed=self.context.observed)
            pairs.checkpoint_loops(graph, shapes, transformations.loops, self.context.compiled)
        if graph is self.graph and (transformations.loops or transformations.inner_steps):
            self.dumper.dump("checkpoint_loops")
        return self._extracted(graph, finished_joint(graph), given, lists_candidates=False)

    def schedule(self, version: _Version, planned: Sequence[DeviceSchedule]) -> _Scheduled:
        return _Scheduled(version, planned)

    def compiled_peak(self, program: _Scheduled) -> int | None:
        (version, planned), context = program, self.context
        return compiling.peak_bytes(
            version.joint,
            version.devices[0],
            planned[0],
            self.graph,
            context.variables,
            context.values,
        )

    def apply(self, decision: Decision[_Scheduled]) -> None:
        """Edit the user's graph so that it follows the plan.

        In the outermost step, a budget in bytes also adds asserts that no input is larger than
        planned. Warns if XLA runs the step but could not check it against such a budget.
        """
        version, planned = decision.program()
        for device, schedule in zip(version.devices, planned, strict=True):
            rewrite(device, schedule)
        if version.graph is not self.graph:
            drafts.graft(version.graph, self.graph)
        self.dumper.dump("rewrite")
        if self.is_whole_program and self.request.has_absolute_budget:
            input_sizes.guard(self.given, self.joint, self.context.compiled)
        if self.request.has_absolute_budget and self.can_compile and not decision.by_compiler:
            warnings.warn(
                "memsaver cannot promise the budget: XLA does not compile this step from its "
                "shapes alone, as when a size comes from a tensor whose value is not known here. "
                "Call memsaver.function with such sizes as arguments, or check the step with "
                "memsaver.measure.",
                stacklevel=2,
            )
        if self.is_whole_program and not self.request.enough_bytes:
            decision.announce()

    def free_bytes(self, device: str) -> int:
        free_bytes = devices.free_bytes(device)
        if not device.startswith("CPU"):  # the batch may still be on the host
            shapes = self.original.devices[0].shapes
            free_bytes -= sum(shapes.bytes(op.outputs[0]) for op in self.given)
        if spans_workers(self.joint) and not self.context.dry:
            free_bytes = min(workers.exchange(free_bytes))
        return max(free_bytes, 1)

    def _plan_inner(self, caller: tf.Operation, shapes: Shapes, request: Request) -> None:
        def plan_body(body: FuncGraph, given: InputShapes) -> None:
            assert self.plan_inner
            context = TraceContext(
                device=devices.device_of(caller.device, self._default_device()),
                compiled=self.context.compiled or xla.is_compiled_call(caller),
                leeway=FOR_AN_INNER_STEP,
                real_shapes=lambda graph: [given],
            )
            self.plan_inner(body, request, context)

        bodies.replace_bodies(caller, shapes, plan_body)

    def _default_device(self) -> str:
        return self.context.device or devices.default_device()

    def _extracted(
        self, graph: tf.Graph, joint: Joint, given: InputShapes, lists_candidates: bool = True
    ) -> _Version:
        shapes = Shapes(joint.ops, given, observed=self.context.observed)
        if self.request.has_absolute_budget:
            input_sizes.check_known(shapes, self.context.watch is not None)
        found = extract(
            joint,
            shapes,
            default_device=self._default_device(),
            compiled=self.context.compiled,
            profile=self.request.profile,
            chosen={op for op in joint.ops if op.name in self._chosen},
        )
        loop_pairs, callers = [], set()
        if lists_candidates and self.plan_inner:
            loop_pairs = pairs.find_pairs(graph, shapes, self.context.compiled)
            # A differentiated loop stores all its body's activations, so planning the body alone
            # saves nothing. Only checkpointing the loop with its gradient loop does.
            callers = set(bodies.callers_of_steps(joint.ops)) - {
                p.refill.loop.op for p in loop_pairs
            }
        for index, device in enumerate(found):
            step = replace(
                device.step,
                runtime=self._with_the_batch(device.step),
                loops=pairs.candidates(loop_pairs, device),
                splittable=self._splittable(index)
                if lists_candidates and self.plan_inner
                else None,
                inner_steps=tuple(node for node, op in enumerate(device.ops) if op in callers),
                has_checkpointed_loops=any(map(pairs.is_checkpointed, device.ops)),
            )
            found[index] = replace(device, step=step)
        return _Version(graph, joint, given, found)

    def _with_the_batch(self, step: Step) -> Runtime:
        """Return the step's runtime, with room for the NumPy arguments of the call."""
        if isinstance(step.runtime, Executor) and step.device == self._default_device():
            return replace(step.runtime, incoming=self.context.incoming)
        return step.runtime

    def _splittable(self, device: int) -> Callable[[], Splittable]:
        return lambda: self._analysis(device).splittable

    @functools.cached_property
    def _analysis(self) -> Callable[[int], SplitAnalysis]:
        """A cached function that returns the `SplitAnalysis` of the device with a given index."""
        owns, users = self._to_split.devices, self.original.devices
        return functools.cache(
            lambda i: analyze_splits(owns[i], None if owns is users else users[i])
        )

    @functools.cached_property
    def _chosen(self) -> set[str]:
        if self.request.mode is not Mode.CHOSEN:
            return set()
        return {op.name for op in chosen_ops(self.request.chosen, self.graph)}

    @functools.cached_property
    def _to_split(self) -> _Version:
        """The version of the step in which to look for splits.

        If fused softmaxes would prevent a split, and the step has no loop candidates, it is a draft
        in which they are expanded into simpler ops. Otherwise it is the user's step.
        """
        ops = softmaxes.crossing(self.joint.ops, self.original.devices[0].shapes)
        # Loop candidates refer to nodes by index, and expanding an op would shift the indices.
        if not ops or any(step.loops for step in self.original.steps):
            return self.original
        draft = drafts.draft_of(self.graph, self.joint.ops, self.joint.results)
        softmaxes.open_softmaxes([draft.copies.copies[op] for op in ops])
        given = {draft.copies.copies[op]: shape for op, shape in self.given.items()}
        return self._extracted(
            draft.graph, finished_joint(draft.graph), given, lists_candidates=False
        )


def _on_draft(device: Extracted, draft: drafts.Draft) -> Extracted:
    """Return `device` with its ops and tensors replaced by their copies in the draft.

    The `shapes` of the result still describe the original tensors.
    """
    ops = [draft.copies.copies[op] for op in device.ops]
    return replace(device, ops=ops, tensors=[draft.copies[tensor] for tensor in device.tensors])
