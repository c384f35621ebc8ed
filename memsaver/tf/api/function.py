"""`memsaver.function`: a `tf.function` that makes a memory plan for each trace."""

import contextlib
import threading
import traceback
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from memsaver import planning
from memsaver.core.errors import BudgetError, NothingSavedWarning
from memsaver.core.units import FreeOnDevice, Share
from memsaver.planning import Plan
from memsaver.planning.conditions import while_planning
from memsaver.planning.request import NO_LEEWAY, Leeway, Request, read_request
from memsaver.planning.sizes import InputSizes, ShapeHistory, for_a_smaller_batch, is_within
from memsaver.tf.analysis import devices, input_sizes
from memsaver.tf.api import pipeline, reuse
from memsaver.tf.api.arguments import (
    Call,
    array_bytes_of_call,
    read_call,
    variables_of_call,
)
from memsaver.tf.api.replanning import Choice, Need, TracePlans
from memsaver.tf.api.supervisor import Run, SupervisedPlan, Supervisor
from memsaver.tf.graph.joint import Joint, finished_joint
from memsaver.tf.graph.state import state_of
from memsaver.tf.graph.trace_context import TraceContext
from memsaver.tf.passes.dump import Dumper
from memsaver.tf.private import stand_ins, tracing, xla
from memsaver.tf.private.op_facts import FuncGraph


@tracing.unconverted
def function(
    fn: Callable[..., Any] | None = None,
    *,
    checkpoints: Any = "auto",
    budget: int | float | str | None = None,
    max_overhead: float | None = None,
    costs: str = "model",
    max_shapes: Any = None,
    split: bool = True,
    **kwargs: Any,
) -> Any:
    """Trace a training step like `tf.function`, and plan it to use less memory.

    The whole step is planned once for each signature. It takes its gradients with a plain
    `GradientTape`, and may apply them.

    Args:
        checkpoints: "auto" trades up to a third more time for the lowest peak, and "memory" up to
            twice the time. "speed" recomputes cheap ops only. A list of tensors or layers, or
            "collection", names what to keep. A `Plan` is applied as it is.
        budget: The most that the step may allocate, above its weights and its batch: bytes, a size
            such as "2GiB", a share of the plain peak such as 0.25, or "device" for free memory.
            The fastest plan that fits is taken. If none does, `BudgetError` is raised.
        max_overhead: The most extra time: 0.2 is 20%.
        costs: "model" estimates each op's time, and "profile" measures it once.
        max_shapes: The largest shapes of the inputs, where a signature has `None` in it.
        split: Whether ops on large tensors may run in chunks. `False` allows only recomputation.
        **kwargs: Passed on to `tf.function`.

    >>> @memsaver.function(budget=0.5, autograph=False)
    ... def step(x):
    ...     with tf.GradientTape() as tape:
    ...         tape.watch(x)
    ...         h = x
    ...         for _ in range(20):
    ...             h = tf.tanh(h)
    ...     return tape.gradient(h, x)
    >>> step(tf.zeros((1024, 256))).shape
    TensorShape([1024, 256])
    """
    request = read_request(checkpoints, budget, max_overhead, costs, max_shapes, split)
    if fn is None:
        return lambda fn: planned_function(fn, request, **kwargs)
    return planned_function(fn, request, **kwargs)


def planned_function(fn: Any, request: Request, **kwargs: Any) -> "PlannedFunction":
    if not callable(fn):
        raise TypeError(
            f"expected a function that runs a training step, got {fn!r:.80}. "
            "Pass the function itself, without calling it; options are keywords."
        )
    if tracing.is_tf_function(fn):
        fn = tf.function(fn.python_function, **(tracing.options_of(fn) | kwargs))
    else:
        fn = tf.function(fn, **kwargs)
    planned = PlannedFunction.like(fn)
    planned.request = request
    return planned


def trace_dry(
    step: "PlannedFunction", args: tuple, device: str | None, *, plans_whole_step: bool = True
) -> tuple[Plan, FuncGraph]:
    """Trace `step` and return its plan and graph, without applying the plan.

    `step` must be new, and is of no use afterwards, since its graph does not follow the plan. If
    `plans_whole_step` is false, the plan is the one that the step's own call of
    `memsaver.gradients` would make.
    """
    step.context, step.plans_whole_step = TraceContext(device, dry=True), plans_whole_step
    graph = step.get_concrete_function(*args).graph
    if (plan := state_of(graph).plan) is None:
        raise RuntimeError(pipeline.MISSING_HOOK)
    return plan, graph


class _Running(threading.local):
    """The state of the current thread's call of a `PlannedFunction`."""

    is_on = False  # whether an eager call is under way
    call = Call()
    run: Run | None = None
    traced: Any = None  # the concrete function that `tf.function` has chosen for the run
    arguments: tuple[tuple, dict[str, Any]] = (), {}
    # The handles of the latest call's variable arguments, held until the call has a plan.
    variables: Sequence[tf.Tensor] = ()
    spec: Any = None


class PlannedFunction(stand_ins.ServedFunction):
    """The `tf.function` that `memsaver.function` returns. It picks or makes each call's plan."""

    request: Request
    context = TraceContext()
    plans_whole_step = True
    is_first_trace_partial = False  # set if the trace that made variables has left out some ops

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.latest_plan: Plan | None = None  # the plan that the latest call used
        self._original: PlannedFunction | None = None  # the function that this is a clone of
        self._shapes = ShapeHistory()
        self._first: tuple[Plan, InputSizes] | None = None
        self._supervisor = Supervisor()
        self._plans: dict[FuncGraph, TracePlans] = {}
        self._running = _Running()
        self._has_other_workers = False
        pipeline.warn_if_hooks_are_missing()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        bound = super().__get__(instance, owner)
        if isinstance(bound, PlannedFunction):
            bound.request = self.request
        return bound

    def __reduce__(self) -> tuple:
        """Copy or pickle only the function and its options. The copy traces and plans again."""
        return _rebuilt, (self.python_function, self.request, tracing.options_of(self))

    def clone(self, fn: Any) -> "PlannedFunction":
        clone = _rebuilt(fn, self.request, tracing.options_of(self))
        clone._original = self
        return clone

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if tf.config.functions_run_eagerly():
            warnings.warn(
                "memsaver.function saves nothing while tf.config.run_functions_eagerly(True) is "
                "in force. Turn that off, or wrap the model's blocks in memsaver.checkpointed.",
                NothingSavedWarning,
                stacklevel=2,
            )
            return super().__call__(*args, **kwargs)
        running, supervisor = self._running, self._supervisor
        outer_call = running.call  # of a step that calls itself
        self._note_call(args, kwargs)
        if not tf.executing_eagerly():
            try:
                return super().__call__(*args, **kwargs)
            finally:
                running.call = outer_call
        while True:
            running.is_on, running.run, running.arguments = True, None, (args, kwargs)
            try:
                with supervisor.counting_calls():
                    results = super().__call__(*args, **kwargs)
            except tf.errors.ResourceExhaustedError as error:
                if running.run is None:
                    raise
                supervisor.recover(running.run, error)
                traceback.clear_frames(error.__traceback__)  # the frames keep the batch alive
            else:
                if running.run:
                    self._after(running.run)
                return results
            finally:
                running.is_on, running.run, running.arguments = False, None, ((), {})
                running.traced = None

    def call_as(self, spec: Any, argument: Any) -> Any:
        """Call the step on one argument, using a trace for any input that matches `spec`.

        If `spec` is `None`, the trace is chosen as usual.
        """
        self._running.spec = spec
        try:
            return self(argument)
        finally:
            self._running.spec = None

    def wider_spec(self) -> Any:
        return self._running.spec

    def serve(self, traced: Any) -> Any:
        running = self._running
        if (plans := self._plans.get(traced.graph)) is None:
            return traced
        choice = self._choice_for(traced, plans)
        function, running.variables = choice.function or traced, ()
        if plans.has_streams:
            function.for_eager_call = plans.drawing_twin
        if running.is_on:
            # Inputs larger than planned are not checked against the budget. A fractional budget is
            # relative to the plain peak, which a slightly larger batch raises too.
            shapes, planned = running.call.shapes, choice.made_for.shapes
            is_judged = not (shapes and planned) or is_within(shapes, planned[: len(shapes)])
            running.traced = traced
            running.run = self._supervisor.before(
                function.graph, choice.supervised, shapes, is_judged
            )
        return function

    @tracing.unconverted
    def get_concrete_function(self, *args: Any, **kwargs: Any) -> Any:
        self._note_call(args, kwargs)
        return super().get_concrete_function(*args, **kwargs)

    def variant(self) -> Hashable:
        # A plan suits one runtime and one device: XLA ignores control edges, only XLA can run
        # barriers, and kernels differ by device.
        return self._is_compiled(), devices.default_device()

    def before_trace(self, graph: FuncGraph) -> None:
        reuse.tie_to_runtime(graph)
        compiled = self._is_compiled()
        if not self.plans_whole_step:
            state_of(graph).dry_run = self.request, self._context(compiled)

        def finish(asked: Request) -> None:
            is_planned = state_of(graph).plan and not self.plans_whole_step
            if is_planned or self.is_making_variables():  # a variable-creating trace gets replaced
                return
            (request, leeway), dumper = self._request_for(graph, asked), Dumper(graph)
            with while_planning():
                joint, call = pipeline.run_passes(graph, request, dumper), self._running.call
                plans = TracePlans(graph, joint, asked, request, call, compiled=compiled)
                if not self.context.dry and plans.keep_original(joint):
                    joint = finished_joint(graph)
                need = plans.need_of(call, self._running.is_on)
                self._plan(graph, joint, plans, request, leeway, need, dumper)
            self._plans[graph] = plans

        pipeline.plan_when_traced(graph, finish)

    def _after(self, run: Run) -> None:
        supervisor, running = self._supervisor, self._running
        supervisor.after(run, running.arguments)
        is_outdated = (
            run.supervised.revision != supervisor.revision and run.supervised.outcome.guessed
        )
        if is_outdated and not planning.budget_of(run.supervised.outcome.plan):
            # Plan right away, so that `plan_of` describes the sizes that have just run.
            with self.tracing_lock:
                self._choice_for(running.traced, self._plans[running.traced.graph])

    def _choice_for(self, traced: Any, plans: TracePlans) -> Choice:
        need = plans.need_of(self._running.call, self._running.is_on)
        choice = plans.suited_to(need, self._supervisor.revision)
        if choice is None:
            choice = self._plan_again(traced, plans, need)
        self.latest_plan = choice.supervised.outcome.plan
        if self._original:
            self._original.latest_plan = self.latest_plan
        return choice

    def _plan_again(self, traced: Any, plans: TracePlans, need: Need) -> Choice:
        request, leeway = self._request_for(traced.graph, plans.asked)
        # Do not raise for a fractional budget: other sizes met it, and training is under way.
        if isinstance(request.budget, Share):
            leeway = replace(leeway, may_miss_budget=True)

        @while_planning()
        def plan_for(need: Need) -> Choice:
            graph, own_request = plans.unplanned(request)
            with graph.as_default():
                joint, dumper = finished_joint(graph), Dumper(graph)
                choice = self._plan(graph, joint, plans, own_request, leeway, need, dumper)
            choice.function = stand_ins.function_like(traced, graph)
            return choice

        if request.has_limit_in_bytes and not leeway.may_miss_budget:
            with contextlib.suppress(BudgetError):
                if roomy := plans.with_room(need):
                    return plan_for(roomy)
        return plan_for(need)

    def _plan(
        self,
        graph: FuncGraph,
        joint: Joint,
        plans: TracePlans,
        request: Request,
        leeway: Leeway,
        need: Need,
        dumper: Dumper,
    ) -> Choice:
        outgrown = plans.choices[-1].made_for.shapes if plans.choices else None
        context = self._context(plans.compiled, outgrown)
        context = replace(
            context,
            leeway=leeway,
            values=need.values,
            foreseen=need.foreseen,
            observed={**context.observed, **need.foreseen},
        )
        revision = self._supervisor.revision
        outcome = pipeline.plan_after_passes(graph, joint, request, context, dumper)
        supervised = SupervisedPlan(replace(outcome, shapes={}), request, leeway, revision)
        shapes = need.shapes
        if outcome.shapes and request.max_shapes is None:
            shapes = tuple(outcome.shapes.values())
        choice = Choice(supervised, replace(need, shapes=shapes))
        self._supervisor.warn_if_missed(supervised)
        plans.add(choice, need)
        self._has_other_workers |= outcome.has_other_workers
        self.latest_plan = outcome.plan
        if self._first is None and need.shapes:
            self._first = outcome.plan, need.shapes
        return choice

    def _request_for(self, graph: FuncGraph, asked: Request) -> tuple[Request, Leeway]:
        request, leeway = self._for_these_shapes(self.request.or_else(asked), graph)
        if request.enough_bytes:  # a validation step ran without memsaver, and may still fit
            leeway = replace(leeway, may_miss_budget=True)
        return self._supervisor.amended(request, leeway)

    def _context(self, compiled: bool, outgrown: InputSizes | None = None) -> TraceContext:
        running, call, history = self._running, self._running.call, self._shapes
        needs_room = self.request.has_limit_in_bytes
        context = replace(
            self.context,
            compiled=compiled,
            variables=running.variables,
            real_shapes=lambda graph: call.each_given_to(
                graph, history.candidates(call.shapes, needs_room, outgrown)
            ),
        )
        if compiled or not running.is_on:
            return context
        return replace(
            context,
            observed=self._supervisor.sizes_to_plan_for(self.request),
            watch=self._supervisor.observer.watch,
            incoming=array_bytes_of_call(*running.arguments),
        )

    def on_running_first_trace(self) -> None:
        assert not self.is_first_trace_partial, "only Keras' own code has run after the updates"
        warnings.warn(
            "memsaver.function saves nothing in this first call, which initializes a variable "
            "from the step's arguments. Make that variable before the call.",
            NothingSavedWarning,
            stacklevel=2,
        )

    def _is_compiled(self) -> bool:
        return xla.must_compile(self) or xla.is_compiled_by_xla()

    def _note_call(self, args: tuple, kwargs: dict[str, Any]) -> None:
        self._running.call = read_call(self, args, kwargs)
        self._shapes.note(self._running.call.shapes)
        if self.request.budget is not None and self._is_compiled():
            self._running.variables = variables_of_call(self, args, kwargs)

    def _for_these_shapes(self, request: Request, graph: FuncGraph) -> tuple[Request, Leeway]:
        """Return the request and the leeway with which to plan the current call.

        They come from `for_a_smaller_batch` if the inputs are no larger than the first call's, or
        if measuring free memory again would need other workers. Otherwise `request` is unchanged,
        as is a fractional budget if the trace has unknown sizes or the first call's shapes.
        """
        if self._first is None:
            return request, NO_LEEWAY
        (first, first_shapes), shapes = self._first, self._running.call.shapes
        is_smaller = bool(shapes and is_within(shapes, first_shapes))
        if isinstance(request.budget, Share):  # it stays a share in a trace that leaves sizes open
            inputs = input_sizes.placeholders(graph)
            is_static = all(op.outputs[0].shape.is_fully_defined() for op in inputs)
            is_smaller &= is_static and shapes != first_shapes
        # Measuring free memory needs all workers. This one may be the only one with a new shape,
        # and would wait for the others in vain.
        cannot_measure = self._has_other_workers and isinstance(request.budget, FreeOnDevice)
        if is_smaller or cannot_measure:
            return for_a_smaller_batch(request, first)
        return request, NO_LEEWAY


def _rebuilt(fn: Any, request: Request, options: dict[str, Any]) -> PlannedFunction:
    return planned_function(fn, request, **options)
