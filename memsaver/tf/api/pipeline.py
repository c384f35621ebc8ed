"""Takes a TensorFlow graph to the planner: decides when to plan, and runs the passes first."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from memsaver import planning
from memsaver.core.errors import BudgetError, NothingSavedWarning
from memsaver.core.units import Share
from memsaver.planning import Plan
from memsaver.planning.conditions import while_planning
from memsaver.planning.plan import loop_choice_of
from memsaver.planning.request import AS_WRITTEN, Request
from memsaver.planning.saved import PlanMismatch
from memsaver.planning.versions import Versions
from memsaver.search.choose import Mode
from memsaver.search.split import LEAST_PEAK_BYTES, LEAST_TENSOR_BYTES
from memsaver.tf.analysis import devices, input_sizes
from memsaver.tf.analysis.shapes import Shape, Shapes, is_loop_counter
from memsaver.tf.api.backend import GraphBackend
from memsaver.tf.graph import functions, rules, views
from memsaver.tf.graph.joint import (
    Joint,
    finished_joint,
    joint_graph,
    makes_gradient,
    ops_behind,
    spans_workers,
)
from memsaver.tf.graph.state import state_of
from memsaver.tf.graph.trace_context import InputShapes, TraceContext
from memsaver.tf.loops import open_ended
from memsaver.tf.passes import (
    asserts,
    branches,
    calls,
    constants,
    frozen_norms,
    placement,
    transposes,
    updates,
)
from memsaver.tf.passes.dump import Dumper
from memsaver.tf.private import tracing, xla
from memsaver.tf.private.op_facts import FuncGraph

MISSING_HOOK = (
    f"memsaver saves nothing: TensorFlow {tf.__version__} does not let it see the end of a trace. "
    "Upgrade memsaver, or use an earlier TensorFlow."
)
# Auto-clustering compiles a cluster once it has run twice with the same shapes, so autotuning can
# last until the third run.
_RUNS_UNTIL_CLUSTERED = 3


@dataclass(frozen=True)
class Outcome:
    """A plan, with the facts that the supervisor needs to check its runs."""

    plan: Plan
    shapes: InputShapes  # the input shapes that the plan was made for
    guessed: dict[str, Shape]  # the shapes assumed for tensors whose size depends on the data
    devices: list[str]
    is_compiled: bool
    has_other_workers: bool
    misses_budget: bool  # allowed by `Leeway.may_miss_budget`, or because a size was guessed
    loop_counters: frozenset[str]  # the names in `guessed` that stand for the length of a loop
    bounded: frozenset[str]  # the loop counters whose value does not affect the peak
    autotuning_runs: int  # how many first runs with each set of shapes may autotune kernels


def plan_when_traced(graph: FuncGraph, finish: Callable[[Request], object]) -> None:
    """Call `finish(request)` when the graph's trace ends.

    `request` merges the options of all the `memsaver.gradients` calls made in the trace.
    """
    state = state_of(graph)
    state.asked = state.asked or Request()

    def at_end() -> None:
        asked, state.asked = state.asked, None
        finish(asked or Request())

    tracing.when_traced(graph, at_end)
    warn_if_hooks_are_missing()


def plan_blocks_when_traced(graph: FuncGraph) -> None:
    """Arrange to plan the graph's `checkpointed` blocks when its trace ends.

    Nothing is planned if another plan is already due then, or if the graph has no gradient ops.
    """
    if tracing.awaits_end_of_trace(graph):
        return
    context = TraceContext(compiled=xla.is_compiled_by_xla())

    def at_end() -> None:
        if state_of(graph).blocks and any(map(makes_gradient, graph.get_operations())):
            plan_finished(graph, AS_WRITTEN, context)

    tracing.when_traced(graph, at_end)
    warn_if_hooks_are_missing()


def warn_if_hooks_are_missing() -> None:
    if not tracing.hooks_fire():
        warnings.warn(MISSING_HOOK, NothingSavedWarning, stacklevel=2)


@while_planning()
def plan_gradients(
    tensors: Sequence[tf.Tensor], request: Request, context: TraceContext, first_new: int
) -> None:
    """Plan the ops that compute `tensors`: now if possible, or else when the trace ends.

    `first_new` is the creation index of the first backward op.
    """
    graph = tensors[0].graph
    is_traced = tracing.is_being_traced(graph)
    context = replace(context, compiled=context.compiled or xla.is_compiled_by_xla())
    ops = ops_behind(tensors, graph)

    def plan_at_the_end() -> None:
        plan_when_traced(graph, lambda asked: plan_finished(graph, asked, context))
        state_of(graph).ask(request)

    if is_traced and (
        any(op.type in rules.CALLS | rules.LOOPS for op in ops) or _may_split(ops, request)
    ):
        # Calls and loops can be rewritten, and ops split, only after `tf.function` has ordered the
        # side effects, which it does at the end of the trace.
        plan_at_the_end()
        return
    dumper = Dumper(graph)
    if not graph.building_function and _skips_asserts() and asserts.skip_asserts(graph):
        dumper.dump("skip_asserts")
        ops = ops_behind(tensors, graph)
    # A `Session` may have run the forward ops already, and may run them with other feeds.
    joint = joint_graph(ops, tensors, fixed_before=-1 if is_traced else first_new)
    try:
        _plan(graph, joint, request, context, dumper, is_finished=False)
    except PlanMismatch:
        if not is_traced:
            raise
        # The saved plan may have been made at the end of the trace. That happens for any step large
        # enough to split, even if it ends up unsplit.
        plan_at_the_end()
        return
    for op in ops:
        state_of(graph).blocks.pop(op.name, None)  # so that a later plan does not redo the block


def _may_split(ops: set[tf.Operation], request: Request) -> bool:
    """Whether the planner might split these ops, judged cheaply from tensor sizes alone.

    If the request holds a saved plan, the answer is whether that plan has splits.
    """
    if not (request.may_split and ops):
        return False
    if request.saved:
        return bool(planning.splits_of(request.saved))
    given = input_sizes.input_shapes(next(iter(ops)).graph, request.max_shapes)
    shapes = Shapes(functions.in_order(ops), given)
    made = (op for op in ops if not views.passes_on(op) and op.type != "ReadVariableOp")
    sizes = [shapes.bytes(tensor) for op in made if op.inputs for tensor in op.outputs]
    return max(sizes, default=0) >= LEAST_TENSOR_BYTES and sum(sizes) >= LEAST_PEAK_BYTES


@while_planning()
def plan_finished(
    graph: FuncGraph, request: Request, context: TraceContext, *, is_whole_program: bool = True
) -> Outcome:
    """Run the passes on a fully traced function, plan it, and return the outcome.

    The plan is applied unless `context.dry` is set, so a dry run can be repeated on the same graph.
    `is_whole_program` is false for a function that another step calls.
    """
    dumper = Dumper(graph)
    joint = run_passes(graph, request, dumper)
    return _plan(graph, joint, request, context, dumper, True, is_whole_program)


@while_planning()
def plan_after_passes(
    graph: FuncGraph, joint: Joint, request: Request, context: TraceContext, dumper: Dumper
) -> Outcome:
    return _plan(graph, joint, request, context, dumper, is_finished=True)


@while_planning()
def run_passes(graph: FuncGraph, request: Request, dumper: Dumper) -> Joint:
    """Make the edits that depend on neither sizes nor the budget, and return the joint graph."""
    if calls.inline_calls(graph):
        dumper.dump("inline_calls")
    only_marked = request.mode is Mode.BLOCKS
    if branches.part_conditionals(graph, only_marked):
        dumper.dump("part_conditionals")
    if not only_marked and _skips_asserts() and asserts.skip_asserts(graph):
        dumper.dump("skip_asserts")
    joint = finished_joint(graph)
    folds = transposes.fold_transposes, constants.merge_constants, frozen_norms.drop_unused_reserves
    for fold in () if only_marked else folds:
        if fold(graph, joint):
            dumper.dump(fold.__name__)
            joint = finished_joint(graph)
    if updates.interleave_updates(graph, joint):
        dumper.dump("interleave_updates")
    return finished_joint(graph)


def _plan_inner(graph: FuncGraph, request: Request, context: TraceContext) -> Outcome:
    return plan_finished(graph, request, context, is_whole_program=False)


def _skips_asserts() -> bool:
    return os.environ.get("MEMSAVER_SKIP_ASSERTS", "").strip().lower() in ("1", "true", "yes")


def _plan(
    graph: tf.Graph,
    joint: Joint,
    request: Request,
    context: TraceContext,
    dumper: Dumper,
    is_finished: bool,
    is_whole_program: bool = True,
) -> Outcome:
    if is_for_tpu := any(map(xla.is_for_tpu, joint.ops)):
        warnings.warn(
            "memsaver saves nothing in a step for a TPU, whose compiler it does not model. "
            "That compiler recomputes by itself when a step does not fit.",
            NothingSavedWarning,
            stacklevel=2,
        )
        request = AS_WRITTEN
        state_of(graph).blocks.clear()
    placement.place_gradients(joint)
    candidates = [input_sizes.input_shapes(graph, request.max_shapes)]
    if request.max_shapes is None:
        candidates = context.real_shapes(graph) or candidates
    plan_inner = _plan_inner if is_finished else None
    bounded = frozenset[str]()
    if is_finished and _bounds_open_loops(joint, request, context):
        shapes = Shapes(joint.ops, candidates[0], observed=context.observed)
        bounded = open_ended.bound_memory(graph, shapes)
    for given in candidates:
        backend = GraphBackend(
            graph, joint, request, context, given, dumper, plan_inner, is_whole_program
        )
        shapes = backend.original.devices[0].shapes
        if shapes.guessed and context.watch and not request.saved and given is candidates[0]:
            context.watch(graph, shapes.guessed)
            joint = finished_joint(graph)
            backend = replace(backend, joint=joint)
        try:
            is_dry = context.dry or is_for_tpu
            plan, misses_budget = _plan_for_guesses(backend, given is candidates[-1], is_dry)
            break
        except BudgetError:
            if given is candidates[-1]:
                raise
    state_of(graph).plan = plan
    guessed = {tensor.name: shapes.guess_for(tensor) for tensor in shapes.guessed}
    if request.has_absolute_budget and is_whole_program and not (context.dry or context.compiled):
        is_reported = context.watch and not request.saved
        open_ended.warn_of_unchecked(shapes, guessed if is_reported else bounded)
    used = [step.device for step in backend.original.steps]
    return Outcome(
        plan,
        given,
        guessed=guessed,
        devices=used,
        is_compiled=context.compiled,
        has_other_workers=spans_workers(joint),
        misses_budget=misses_budget,
        loop_counters=frozenset(t.name for t in shapes.guessed if is_loop_counter(t)),
        bounded=bounded,
        autotuning_runs=max(map(_autotuning_runs, used)),
    )


def _bounds_open_loops(joint: Joint, request: Request, context: TraceContext) -> bool:
    """Whether loops with no maximum length should be checkpointed in a fixed amount of memory.

    This is done under a budget, but not under XLA, which needs a maximum, nor if the user has
    limited the extra time.

    A saved plan gets this only if it has a budget and checkpoints loops.
    """
    if context.compiled or not any(op.type in rules.LOOPS for op in joint.ops):
        return False
    if saved := request.saved:
        return bool(planning.budget_of(saved) and loop_choice_of(saved))
    return request.budget not in (None, Share(1.0)) and request.max_overhead is None


def _autotuning_runs(device: str) -> int:
    """Return how many first runs with new shapes may have their peak inflated by autotuning.

    A GPU times each of cuDNN's and cuBLAS's kernels when it first meets a shape. These trials take
    a second copy of the output, guard bands and up to 4 GiB of workspace from the step's own
    allocator (conv_ops_gpu.cc). A trial that runs out of memory is simply skipped.
    """
    if device.startswith("CPU"):
        return 0
    return _RUNS_UNTIL_CLUSTERED if devices.is_auto_clustered(device) else 1


def _plan_for_guesses(
    backend: GraphBackend, is_last_chance: bool, is_dry: bool
) -> tuple[Plan, bool]:
    """Make a plan and, unless `is_dry`, apply it. Return it, and whether it misses its budget.

    If nothing fits, this raises `BudgetError`, unless `is_last_chance` says that no smaller input
    shapes are left to try. Then it takes the lowest peak instead in two cases: the leeway allows a
    miss, or a data-dependent size was guessed and may be too high. A guess excuses missing a budget
    in bytes only if the smallest possible sizes would fit.
    """

    def planned(may_miss_budget: bool) -> Plan:
        decision = planning.decide(
            backend, request, replace(leeway, may_miss_budget=may_miss_budget), versions
        )
        if not is_dry:
            backend.apply(decision)
        return decision.plan

    leeway, versions = backend.context.leeway, Versions(backend)
    request, shapes = backend.request, backend.original.devices[0].shapes
    guessed = [tensor for tensor in shapes.guessed if tensor.name not in backend.context.foreseen]
    try:
        return planned(may_miss_budget=False), False
    except BudgetError as error:
        if not (is_last_chance and (guessed or leeway.may_miss_budget)):
            raise
        if not (leeway.may_miss_budget or isinstance(request.budget, Share)):
            least = {tensor.name: (1,) * len(shapes.guess_for(tensor)) for tensor in guessed}
            least.update(backend.context.foreseen)
            hopeful = replace(backend, context=replace(backend.context, observed=least, dry=True))
            try:
                planning.decide(hopeful, request, leeway)
            except BudgetError:
                raise error from None
    if guessed and not backend.context.watch:
        warnings.warn(
            f"memsaver cannot promise the budget, as the size of {guessed[0].name} depends on the "
            "data. It takes the lowest peak. memsaver.function would measure that size.",
            stacklevel=2,
        )
    return planned(may_miss_budget=True), True
