"""Plans the programs of one function, and remembers the plans for the calls that follow."""

import functools
import math
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from memsaver.core.graph import Graph
from memsaver.planning import Plan, budget_of, decide, sizes, summary_of, supervision
from memsaver.planning.conditions import while_planning
from memsaver.planning.plan import with_notes
from memsaver.planning.request import Leeway, Request
from memsaver.planning.supervision import Correction
from memsaver.search.choose import Mode, goal_for
from memsaver.search.split import LEAST_PEAK_BYTES
from memsaver.torch import devices, inductor, kernels, private, rows, running
from memsaver.torch.backend import ProgramBackend, Reusable
from memsaver.torch.extract import device_of, graph_of
from memsaver.torch.program import Program
from memsaver.torch.running import Runnable

_MOST_REMEMBERED = 64  # programs, and plans; the one that was used longest ago is dropped
_NOTICEABLE_SHARE = 0.02  # of the plain time
_AMPLE_SAVING = 16  # times less memory than plain
# The default plan may take this much more time if it would otherwise save less than
# `_SCANT_SAVING`, and if that lowers its peak by the last of these factors.
_LONGER_TIMES, _SCANT_SAVING, _WORTH_A_LONGER_TIME = (0.65, 1.0), 6, 1.5
_MOST_SIZES = 8  # plans for one structure
# A program with less than this share of a plan's elements gets a plan of its own, which is faster.
_LEAST_SHARE_OF_A_PLAN = 0.25
_AFTER_A_REFUSAL = (
    "It runs again under a smaller plan, which later steps keep. A lower budget avoids this."
)


class Remembered(OrderedDict):
    def find(self, key: Hashable) -> Any:
        if (found := self.get(key)) is not None:
            self.move_to_end(key)
        return found

    def add(self, key: Hashable, value: Any) -> Any:
        self[key] = value
        while len(self) > _MOST_REMEMBERED:
            self.popitem(last=False)
        return value


@dataclass(eq=False)
class Planned:
    """A program that is ready to run. `plan` may have been made for larger sizes."""

    runnable: Runnable
    plan: Plan
    leeway: Leeway
    is_checked: bool = False  # whether a run has been compared with the budget


@dataclass(eq=False)
class Planner:
    """The state of one planned function or module. With no `request`, ops run in their order."""

    request: Request | None
    compiles: bool = False  # with Inductor
    device: str | None = None  # to plan for, if not that of the tensors
    announces: bool = True  # whether its plans are put to use
    whole: "Planner | None" = None  # set if this plans the pieces of a model; see `pieces.py`
    optimizer_state: float = devices.STATE_PER_WEIGHT  # times the size of the trainable weights
    may_plan_anew: bool = False  # for a saved plan's budget or time, if that plan does not match
    latest_plan: Plan | None = None
    most_input_elements: int = 0  # of a module's calls with gradients
    # Of its calls without, the largest input that needed no plan, by the names of the keywords.
    fitting_elements: dict[Hashable, int] = field(default_factory=dict)
    lowered_parts: int = 0  # how many would have passed the step's peak or budget with no plan
    correction: Correction = field(default_factory=Correction)
    backward_passes: Remembered = field(default_factory=Remembered)  # see `joint.py`
    # What the latest step did, as a guess at the next. See `handover.py`.
    used_outputs: dict[Hashable, tuple[int, ...]] = field(default_factory=dict)
    takes_the_loss_outside: bool = False
    running: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)  # each a `Run`
    said: set[str] = field(default_factory=set)
    _planned: Remembered = field(default_factory=Remembered)
    _reusable: Remembered = field(default_factory=Remembered)
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def __reduce__(self) -> tuple:
        """A copy has the same options, and makes its own plans."""
        return Planner, (self.request, self.compiles, self.device)

    @functools.cached_property
    def for_pieces(self) -> "Planner":
        return Planner(self.request, self.compiles, self.device, announces=False, whole=self)

    def for_step(self, program: Program, weights: Sequence[torch.Tensor] = ()) -> Planned:
        """Return the plan for a forward and a backward pass. Raises `BudgetError` if none fits."""
        assert self.request
        # The command plans on the meta device, which records some small ops differently.
        is_the_command_s = bool(self.request.saved and summary_of(self.request.saved).settings)
        leeway = Leeway(may_plan_anew=is_the_command_s or self.may_plan_anew)
        return self._plan(program, self.request, leeway, weights, is_step=True)

    def for_part(self, program: Program) -> Runnable:
        """Return a program that is only a part of a step, within what the step has left."""
        size_bytes = sum(kind.bytes for kind in program.types[program.input_count :])
        if (
            self.request is None
            or self.request.mode is Mode.BLOCKS
            or (size_bytes < LEAST_PEAK_BYTES and not self.request.has_limit)
        ):
            if found := self._planned.find(key := (program.key, None)):
                return found
            graph = graph_of(program, device_of(program))
            return self._planned.add(key, running.runnable(program, graph, None))
        return self._planned_part(program).runnable

    def _planned_part(self, program: Program) -> Planned:
        assert self.request
        budget, enough_bytes = self._room_for_a_part()
        mode = self.request.mode if self.request.mode is Mode.MEMORY else Mode.AUTO
        request = Request(
            mode,
            budget=budget,
            split=self.request.split,
            enough_bytes=enough_bytes,
        )
        planned = self._plan(program, request, Leeway(may_miss_budget=True), (), is_step=False)
        self.note_plain_peak(planned.plan.baseline_bytes)
        return planned

    def _room_for_a_part(self) -> tuple[int | None, int]:
        """Return what is left of the budget, and the peak below which a part need not go."""
        latest, asked = self.latest_plan, self.request and self.request.budget
        budget = asked if isinstance(asked, int) else budget_of(latest) if latest else None
        if budget:
            budget = max(budget - sum(run.held_bytes for run in self.running), 1)
        return budget, latest.peak_bytes if latest else LEAST_PEAK_BYTES

    def note_plain_peak(self, peak_bytes: int) -> None:
        """Count a part of a step that would have taken too much with no plan."""
        if peak_bytes:
            budget, enough_bytes = self._room_for_a_part()
            self.lowered_parts += peak_bytes > (budget or enough_bytes)

    def note(self, plan: Plan) -> None:
        """Make it the latest plan. For a model that is planned in pieces, that is the largest."""
        latest = self.latest_plan
        if not (self.whole and latest and latest.baseline_bytes > plan.baseline_bytes):
            self.latest_plan = (self.whole or self).latest_plan = plan

    def evaluate(self, program: Program, inputs: Sequence[Any]) -> list[torch.Tensor]:
        with private.plain_kernels():
            return self.for_part(program)(inputs)

    def evaluate_until_it_fits(self, program: Program, inputs: Sequence[Any]) -> list[torch.Tensor]:
        """Like `evaluate`, but take a smaller plan each time that memory runs out."""
        while True:
            planned = self._planned_part(program)
            try:
                with private.plain_kernels():
                    return planned.runnable(inputs)
            except Exception as error:
                if not self.may_try_again(planned.plan, error):
                    raise

    def may_try_again(self, plan: Plan, error: Exception) -> bool:
        """Return whether to try a tighter plan. If not, add advice to an out-of-memory error."""
        if not devices.is_out_of_memory(error):
            return False
        if not self.correction.learn_from_refusal(plan):
            error.add_note(supervision.what_would_fit(plan, [], was_undone=False))
            return False
        warnings.warn(f"{supervision.refusal(plan)} {_AFTER_A_REFUSAL}", stacklevel=2)
        self.forget()
        return True

    def forget(self) -> None:
        """Drop every plan, so that the next ones are made with the latest `correction`."""
        self._planned.clear()
        self._reusable.clear()

    def warn_once(self, message: str, category: type[Warning] = UserWarning) -> None:
        if message not in self.said:
            self.said.add(message)
            warnings.warn(message, category, stacklevel=2)

    def _plan(
        self,
        program: Program,
        request: Request,
        leeway: Leeway,
        weights: Sequence[torch.Tensor],
        *,
        is_step: bool,
    ) -> Planned:
        with self._lock:
            found = self._planned.find(program.key)
            if found and (is_step or _suits(found.plan, request)):
                return found
            with while_planning():
                key = program.key
                program = rows.picked_early(program) if request.may_split else program
                if self.correction.factor != 1:
                    request, leeway = self.correction.applied_to(request, leeway)
                found = self._reused(program, request, leeway) or self._decided(
                    program, request, leeway, weights, is_step
                )
            return self._planned.add(key, found)

    def _reused(self, program: Program, request: Request, leeway: Leeway) -> Planned | None:
        shapes = [kind.shape for kind in program.types]
        covers = functools.partial(sizes.covers, has_limit_in_bytes=request.has_limit_in_bytes)
        for each in self._reusable.find(program.structure) or ():
            is_near = _elements(shapes) >= _LEAST_SHARE_OF_A_PLAN * _elements(each.shapes)
            if (
                is_near
                and (not leeway.may_miss_budget or _suits(each.plan, request))
                and all(map(covers, each.shapes, shapes))
                and (found := each.applied_to(program))
            ):
                return Planned(found, each.plan, leeway, is_checked=True)
        return None

    def _decided(
        self,
        program: Program,
        request: Request,
        leeway: Leeway,
        weights: Sequence[torch.Tensor],
        is_step: bool,
    ) -> Planned:
        latest, is_smaller = self.latest_plan, self._is_smaller_than_an_earlier_step(program)
        if is_step and latest and is_smaller:
            request, smaller = sizes.for_a_smaller_batch(request.without_saved_plan(), latest)
            leeway = replace(leeway, may_plan_anew=leeway.may_plan_anew or smaller.may_plan_anew)
        make_runnable = inductor.runnable if self.compiles else running.runnable
        free_bytes = functools.partial(devices.free_bytes, weights=weights)
        weight_bytes = sum(w.nbytes for w in weights if isinstance(w, torch.nn.Parameter))
        backend = ProgramBackend(
            program,
            self.device or device_of(program),
            make_runnable,
            free_bytes,
            int(self.optimizer_state * weight_bytes),
        )
        graph = backend.original.step.graph
        recording = kernels.recording_seconds(program) / (graph.seconds or math.inf) * is_step
        decision = decide(backend, request, leeway)
        # The time of recording comes off the time allowed, but only where memory can spare it.
        quicker = _less_the_recording(request, graph, recording)
        if quicker is not request and _saving(decision.plan) >= _AMPLE_SAVING:
            other = decide(backend, quicker, leeway)
            decision = other if _saving(other.plan) >= _AMPLE_SAVING else decision
        # Where one layer is most of a step, to split it takes more than a third more time.
        for overhead in _LONGER_TIMES if _is_held_up_by_one_op(request, decision.plan) else ():
            other = decide(
                backend, replace(request, is_overhead_ours=True, max_overhead=overhead), leeway
            )
            if _WORTH_A_LONGER_TIME * other.plan.peak_bytes <= decision.plan.peak_bytes:
                decision = other
            if not _is_held_up_by_one_op(request, decision.plan):
                break
        plan = with_notes(decision.plan, (), recording)
        if leeway.may_miss_budget and (message := self.correction.warning_of_a_miss(decision.plan)):
            self.warn_once(message)
        if is_step and self.announces and not is_smaller:
            decision.announce()
        plans = [
            *(self._reusable.find(program.structure) or ()),
            Reusable.of(plan, backend, decision.devices[0]),
        ]
        self._reusable.add(
            program.structure, sorted(plans, key=lambda each: _elements(each.shapes))[-_MOST_SIZES:]
        )
        return Planned(decision.program(), plan, leeway)

    def _is_smaller_than_an_earlier_step(self, program: Program) -> bool:
        shapes = [kind.shape for kind in program.types]
        earlier = self._reusable.get(program.structure, ())
        return any(
            shapes != each.shapes and sizes.is_within(shapes, each.shapes) for each in earlier
        )


def _is_held_up_by_one_op(request: Request, plan: Plan) -> bool:
    """Return whether the default saves little, because one op or loop takes half of the peak."""
    summary = summary_of(plan)
    above_bytes = plan.peak_bytes - summary.results_bytes
    is_scant = not request.has_goal and _saving(plan) < _SCANT_SAVING
    is_large = plan.baseline_bytes > LEAST_PEAK_BYTES and plan.peak_bytes > (
        request.enough_bytes or 0
    )
    return (
        is_scant and is_large and 2 * min(summary.lower_bound_bytes, above_bytes) > plan.peak_bytes
    )


def _suits(plan: Plan, request: Request) -> bool:
    """Return whether a plan serves a part of a step, whose room depends on what the rest holds."""
    room_bytes = request.budget if isinstance(request.budget, int) else math.inf
    return min(plan.peak_bytes, budget_of(plan) or math.inf) <= room_bytes


def _saving(plan: Plan) -> float:
    return plan.baseline_bytes / max(plan.peak_bytes, 1)


def _less_the_recording(request: Request, graph: Graph, share: float) -> Request:
    """Take the time of recording off the time that a request allows, or at most half of that."""
    if (
        request.mode is not Mode.AUTO
        or request.budget
        or request.saved
        or share < _NOTICEABLE_SHARE
    ):
        return request
    most = goal_for(graph, Mode.AUTO, None, request.max_overhead).most_extra_seconds / graph.seconds
    less, is_ours = round(max(most - share, most / 2), 2), request.max_overhead is None
    return replace(request, max_overhead=less, is_overhead_ours=is_ours)


def _elements(shapes: Sequence[tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes))
