"""The planner's loop, for any backend: choose a plan, check its peak, and retry if over budget."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic

from memsaver.core.coarsen import small_bytes
from memsaver.core.simulator import lower_bound_bytes
from memsaver.machine.step import Step
from memsaver.planning import describe, transforming
from memsaver.planning.backend import UNCHANGED, Backend, Program, Transformations
from memsaver.planning.budget import PlainPeak, budget_in_bytes
from memsaver.planning.conditions import while_planning
from memsaver.planning.device_schedule import DeviceSchedule
from memsaver.planning.plan import (
    CompiledPeaks,
    Plan,
    budget_of,
    is_from_older_release,
    loop_choice_of,
    splits_of,
    with_compiled_peaks,
)
from memsaver.planning.request import AS_WRITTEN, NO_LEEWAY, Leeway, Request
from memsaver.planning.saved import (
    PlanMismatch,
    check_keeps_its_budget,
    saved_splits,
    with_saved_schedules,
)
from memsaver.planning.supervision import Correction
from memsaver.planning.transforming import Limits
from memsaver.planning.versions import Versions
from memsaver.search.choose import Mode, choose_schedule
from memsaver.search.split import may_gain

_MOST_ATTEMPTS = 5  # to fit a budget, before `_last_resort`
# A retry aims at this share of the limit that would just have fitted, so that it is likely the
# last.
_AIM_BELOW = 0.98
_ROOMY = 0.85  # an attempt below this share of the budget is retried once with a higher limit
# The share of a simulated peak that a compiler may save by fusion. A plain step that is over the
# budget even without that share is not compiled at first.
_MOST_FUSED_AWAY = 0.5
# "memory" takes four searches. A step with more large outputs than this is refused without them,
# if its lowest peak so far is over this many times the budget.
_LARGE_NODES, _HOPELESS = 500, 1.25
# A plan is assumed to compile to at most this many times its predicted peak, which already errs
# high.
_MOST_MISPREDICTED = 2


@dataclass(frozen=True)
class Decision(Generic[Program]):
    """The planner's result. Nothing has been applied yet."""

    plan: Plan
    devices: Sequence[DeviceSchedule]
    program: Callable[[], Program]  # builds the backend's program that follows the plan
    by_compiler: bool  # whether the search judged this plan by the compiler's own peak

    def announce(self) -> None:
        """Log the plan, and warn if it saves nothing. Call this when the plan is put to use."""
        describe.announce(self.plan, self.devices)

    def warn_of_a_missed_budget(self) -> None:
        """Warn if the plan is over its budget, as `Leeway.may_miss_budget` allows."""
        if message := Correction().warning_of_a_miss(self.plan):
            warnings.warn(message, stacklevel=2)


@while_planning()
def decide(
    backend: Backend[Any, Program],
    request: Request,
    leeway: Leeway = NO_LEEWAY,
    versions: Versions[Program] | None = None,
) -> Decision[Program]:
    """Choose the transformations and the schedules that best meet the request.

    Raises `BudgetError` if no plan fits the budget, and `PlanMismatch` if a saved plan does not
    match the step. `leeway` can waive either. Pass the same `versions` to several calls for one
    backend, so that they share their work.
    """
    versions = versions or Versions(backend)
    planner = _Planner(versions, request, leeway)
    chosen = planner.choose()
    plan = describe.make_plan(chosen.devices, planner.plain, chosen.transformations, request)
    plan = replace(
        plan, _has_its_margin=not chosen.judged_bytes or not budget_of(plan) or chosen.fits
    )
    compiled = chosen.compiled or planner.known_peaks(chosen)
    return Decision(
        with_compiled_peaks(plan, compiled) if compiled else plan,
        chosen.devices,
        functools.partial(versions.program, chosen.transformations, chosen.devices),
        chosen.by_compiler,
    )


@dataclass(frozen=True)
class _Attempt:
    """One candidate plan: its transformations, and a schedule for each device."""

    transformations: Transformations
    devices: list[DeviceSchedule]
    # Each device's peak, to compare with its budget: the compiler's if there is one, or else
    # `most_bytes`.
    judged_bytes: Sequence[int] = ()
    by_compiler: bool = False
    compiled: CompiledPeaks | None = None  # set if the plain step was compiled too

    @property
    def is_plain(self) -> bool:
        return self.transformations == UNCHANGED and all(d.schedule is None for d in self.devices)

    @property
    def predicted_bytes(self) -> int:
        return max(device.peak_bytes for device in self.devices)

    @property
    def fullness(self) -> list[float]:
        """For each device, the judged peak as a share of the budget."""
        pairs = zip(self.judged_bytes, self.devices, strict=True)
        return [judged / (device.budget_bytes or 1) for judged, device in pairs]

    @property
    def fits(self) -> bool:
        return max(self.fullness) <= 1

    @property
    def needed_bytes(self) -> list[int]:
        """For each device, the least budget that raises no `BudgetError`.

        That is the judged peak minus its margin. A peak from the compiler has no margin.
        """
        pairs = zip(self.judged_bytes, self.devices, strict=True)
        return [judged - (0 if self.by_compiler else d.margin_bytes) for judged, d in pairs]

    @property
    def fullness_without_margin(self) -> list[float]:
        pairs = zip(self.needed_bytes, self.devices, strict=True)
        return [needed / (device.budget_bytes or 1) for needed, device in pairs]

    @property
    def overhead(self) -> float:
        return max(device.overhead for device in self.devices)

    @property
    def reached_its_limits(self) -> bool:
        return all(device.timeline.peak_bytes <= device.aimed_at_bytes for device in self.devices)

    def next_limits(self) -> Limits:
        """Return the simulated peaks to aim at next, so as to just fill the budget.

        This assumes that the ratio of the judged peak to the simulated one stays the same.
        """
        found = {}
        for device, fullness in zip(self.devices, self.fullness, strict=True):
            peak_bytes, limit_bytes = device.timeline.peak_bytes, device.aimed_at_bytes
            if self.fits or fullness > 1:
                basis = peak_bytes if self.fits else min(peak_bytes, limit_bytes)
                limit_bytes = int(_AIM_BELOW * basis / (fullness or 1))
            found[device.step.device] = limit_bytes
        return found


class _Planner:
    def __init__(self, versions: Versions, request: Request, leeway: Leeway) -> None:
        self.versions, self.backend, self.request = versions, versions.backend, request
        self.leeway, self.factor = leeway, leeway.measured_over_predicted
        self.may_plan_anew = leeway.may_plan_anew or bool(
            request.saved and is_from_older_release(request.saved)
        )
        # Whether more than one set of transformations may be tried.
        self.may_retry = request.has_limit or self.may_plan_anew
        self.original = {
            step.device: _with_rules_if_useful(step, request) for step in versions.steps(UNCHANGED)
        }
        self.steps = list(self.original.values())
        self.plain = [DeviceSchedule(step, step) for step in self.steps]
        self.budget_on = functools.cache(self._budget_on)

    def choose(self) -> _Attempt:
        if saved := self.request.saved:
            self.request = self.request.without_saved_plan()
            if attempt := self._from_saved(saved):
                return attempt
        if self.request.budget is None:
            enough_bytes = self.request.enough_bytes
            if enough_bytes and all(device.most_bytes <= enough_bytes for device in self.plain):
                return _Attempt(UNCHANGED, self.plain)
            attempt = self._if_predicted_to_save(self._attempt(self.request, {}))
        else:
            attempt = self._within_budget()
        return self._if_compiled_to_save(attempt)

    def known_peaks(self, chosen: _Attempt) -> CompiledPeaks | None:
        """Return the compiler's peaks, if it compiles the very program that will run."""
        peak_bytes = self._compiled_peak(chosen) if self.backend.runs_what_it_compiles else None
        if peak_bytes is None:
            return None
        return CompiledPeaks(self.versions.known_peak(UNCHANGED, self.plain), peak_bytes)

    def _if_compiled_to_save(self, attempt: _Attempt) -> _Attempt:
        """Return the attempt, unless the compiler needs as much memory for it as for plain.

        In that case, return the lower of the step as written and, if the attempt splits, a plan
        without splitting. A compiler can fuse away tensors that the simulator counts, and a plan's
        barriers and loops can prevent that. Compiling is slow, so it is skipped where the saving is
        beyond doubt.
        """
        is_by_hand = self.request.mode in (Mode.BLOCKS, Mode.CHOSEN)
        if attempt.is_plain or is_by_hand or not self.backend.can_compile:
            return attempt
        floor_bytes = max(step.runtime.least_plain_bytes(step.graph) for step in self.steps)
        is_free = self.request.budget is not None or self.backend.runs_what_it_compiles
        if not is_free and _MOST_MISPREDICTED * attempt.predicted_bytes <= floor_bytes:
            return attempt
        if (peak_bytes := self._compiled_peak(attempt)) is None or peak_bytes < floor_bytes:
            return attempt
        as_written = self._attempt(AS_WRITTEN, {})
        if (written_bytes := self._compiled_peak(as_written)) is None:
            return attempt
        peaks = [(written_bytes, as_written), (peak_bytes, attempt)]
        if peak_bytes >= written_bytes and attempt.transformations.splits:
            whole = self._attempt(replace(self.request, split=False), self._first_limits())
            peaks.append((self._compiled_peak(whole) or written_bytes, whole))
        lowest_bytes, best = min(peaks, key=lambda pair: pair[0])
        best = replace(best, by_compiler=True)
        if not as_written.is_plain:
            return best
        return replace(best, compiled=CompiledPeaks(plain=written_bytes, planned=lowest_bytes))

    def _if_predicted_to_save(self, attempt: _Attempt) -> _Attempt:
        """Return the attempt, or the plain step if the attempt is predicted to save nothing.

        The attempt stays, whatever it saves, in three cases: the user asked for its recomputation
        by hand, it costs no time and raises no simulated peak, or its transformations were allowed
        to edit the original in place.
        """
        is_by_hand = self.request.mode in (Mode.BLOCKS, Mode.CHOSEN) or any(
            node.blocks for step in self.steps for node in step.graph.nodes
        )
        # With "speed", a saving that is too small to count is not worth any time.
        share = describe.NOTHING_SAVED_SHARE if self.request.mode is Mode.SPEED else 1
        is_only_ordered = not attempt.overhead and all(
            device.timeline.peak_bytes <= device.plain.peak_bytes for device in attempt.devices
        )
        if (
            is_by_hand
            or is_only_ordered
            or attempt.predicted_bytes < share * max(device.peak_bytes for device in self.plain)
        ):
            return attempt
        can_go_back = attempt.transformations == UNCHANGED or self.may_retry
        return _Attempt(UNCHANGED, self.plain) if can_go_back else attempt

    def _budget_on(self, device: str) -> int | None:
        if self.request.budget is None:
            return None
        free_bytes = functools.partial(self.backend.free_bytes, device)
        return budget_in_bytes(self.request.budget, self._plain_peak, free_bytes)

    def _plain_peak(self) -> PlainPeak:
        """Return the plain peak of the fullest device, so that a share is the same bytes on all."""
        plain = self._judged(_Attempt(UNCHANGED, self.plain))
        most = max(plain.judged_bytes)
        if plain.by_compiler:
            compiled = round(most / self.factor)
            return PlainPeak(compiled, compiled, compiled)
        least = max(device.timeline.peak_bytes for device in self.plain)
        return PlainPeak(least, max(device.peak_bytes for device in self.plain), most)

    def _first_limits(self) -> Limits:
        return {
            device: step.runtime.first_aim(int(budget_bytes / self.factor))
            for device, step in self.original.items()
            if (budget_bytes := self.budget_on(device))
        }

    def _from_saved(self, saved: Plan) -> _Attempt | None:
        """Return the saved plan as an attempt on this step, or `None` if the step needs a new plan.

        If the saved plan does not match the step, this raises `PlanMismatch`. It returns `None`
        instead when `may_plan_anew` is set, which the leeway or a plan from an older release does.
        It also returns `None` if the plan matches, but the compiler's peak for it is over its
        budget.
        """
        inner = transforming.requests_for_inner_steps(
            self.steps, self.request, self._first_limits()
        )
        try:
            splits = saved_splits(saved, self.steps)
            transformations = Transformations(loop_choice_of(saved), inner, splits)
            devices = with_saved_schedules(saved, self._transformed(transformations))
            for device in () if self.backend.can_compile else devices:  # or the compiler judges
                check_keeps_its_budget(saved, device)
        except PlanMismatch:
            if not self.may_plan_anew:
                raise
            if is_from_older_release(saved):
                describe.logger.info(
                    "the saved plan is from an older memsaver, and does not match this step: "
                    "planning anew for the same budget or time"
                )
            return None
        attempt = _Attempt(transformations, devices)
        if budget_of(saved) and (judged := self._judged(attempt)).by_compiler and not judged.fits:
            return None
        return attempt

    def _within_budget(self) -> _Attempt:
        as_written = self._attempt(AS_WRITTEN, {})
        may_fit = all(
            (1 - _MOST_FUSED_AWAY) * device.timeline.peak_bytes <= (device.budget_bytes or 0)
            for device in as_written.devices
        )
        if may_fit and (judged := self._judged(as_written)).fits:
            return judged

        limits, lowest_limits = self._first_limits(), dict.fromkeys(self.original, 0)
        fitting = None
        for attempts_left in reversed(range(_MOST_ATTEMPTS)):
            attempt = self._judged(self._attempt(self.request, limits))
            is_lowest = not attempt.reached_its_limits and (
                limits == lowest_limits or attempt.transformations == self._tightest
            )
            if fitting:
                return attempt if attempt.fits and attempt.overhead < fitting.overhead else fitting
            if attempt.fits:
                if max(attempt.fullness) >= _ROOMY or not attempt.overhead:
                    return attempt
                fitting = attempt
            elif is_lowest:
                break
            limits = attempt.next_limits() if fitting or attempts_left > 1 else lowest_limits
        return fitting or self._last_resort(as_written)

    @functools.cached_property
    def _tightest(self) -> Transformations:
        limits = dict.fromkeys(self.original, 0)
        return transforming.choose_transformations(self.steps, self.request, limits)

    def _last_resort(self, as_written: _Attempt) -> _Attempt:
        """Try a few fallback attempts, and return the fastest that fits or else the lowest.

        Raises `BudgetError` if the lowest is over the budget even without its margin, unless
        `leeway.may_miss_budget` is set. The error's figure is the peak of one of these attempts,
        which a higher budget makes again. So passing it as the budget succeeds.
        """
        lowest_limits = dict.fromkeys(self.original, 0)
        lowest = self._judged(self._attempt(self.request, lowest_limits))
        attempts = [lowest, self._judged(as_written)]
        if lowest.transformations.splits and all(
            lower_bound_bytes(step.graph) < max(lowest.judged_bytes) for step in self.steps
        ):  # a split is chosen from estimates, so the unsplit step may turn out lower
            unsplit = replace(self.request, split=False)
            attempts.append(self._judged(self._attempt(unsplit, lowest_limits)))
        # The search is a heuristic, so what a user gets without a budget may be lower still.
        is_large = sum(map(_count_of_large_outputs, self.plain)) > _LARGE_NODES
        is_hopeless = min(max(attempt.fullness) for attempt in attempts) > _HOPELESS
        unbudgeted = [
            self._judged(self._attempt(replace(self.request, mode=mode, budget=None), {}))
            for mode in ((Mode.AUTO,) if is_large and is_hopeless else (Mode.AUTO, Mode.MEMORY))
            if not any(attempt.fits for attempt in attempts)
        ]
        attempts += unbudgeted
        if fitting := [attempt for attempt in attempts if attempt.fits]:
            return min(fitting, key=lambda attempt: attempt.overhead)
        # Do not refuse a budget that only the margin exceeds. The real run is still checked.
        best = min(attempts, key=lambda attempt: max(attempt.fullness_without_margin))
        fullness = best.fullness_without_margin
        if max(fullness) <= 1 or self.leeway.may_miss_budget:
            return best
        raise describe.budget_error(
            best.devices[fullness.index(max(fullness))],
            self.plain,
            self._budget_to_offer(best, unbudgeted),
            self.request.max_overhead,
            best.by_compiler,
        )

    def _budget_to_offer(self, best: _Attempt, unbudgeted: Sequence[_Attempt]) -> int:
        """Return the budget for a `BudgetError` to suggest.

        That is the best attempt's peak with its margin, or the likely peak of an `unbudgeted`
        attempt if that is lower. It is never below the best attempt's `needed_bytes`, so that it
        succeeds.
        """
        peaks = [max(best.judged_bytes)]
        if not best.by_compiler:  # a peak from the compiler has no margin to cut
            peaks += [int(self.factor * max(d.likely_bytes for d in a.devices)) for a in unbudgeted]
        return max(*best.needed_bytes, min(peaks))

    def _transformed(self, transformations: Transformations) -> list[DeviceSchedule]:
        splits = dict(zip(self.original, transformations.splits, strict=False))
        return [
            DeviceSchedule(
                self.original.get(step.device, step),
                step,
                budget_bytes=self.budget_on(step.device),
                split=splits.get(step.device),
            )
            for step in self.versions.steps(transformations, in_place=not self.may_retry)
        ]

    def _attempt(self, request: Request, limits: Limits) -> _Attempt:
        transformations = transforming.choose_transformations(self.steps, request, limits)
        devices = []
        for device in self._transformed(transformations):
            limit_bytes = limits.get(device.step.device, device.budget_bytes) if limits else None
            devices.append(_scheduled(device, request, limit_bytes))
        return _Attempt(transformations, devices)

    def _compiled_peak(self, attempt: _Attempt) -> int | None:
        return self.versions.compiled_peak(attempt.transformations, attempt.devices)

    def _judged(self, attempt: _Attempt) -> _Attempt:
        peak_bytes = self._compiled_peak(attempt)
        judged = [
            int(self.factor * (device.most_bytes if peak_bytes is None else peak_bytes))
            for device in attempt.devices
        ]
        return replace(attempt, judged_bytes=judged, by_compiler=peak_bytes is not None)


def _count_of_large_outputs(plain: DeviceSchedule) -> int:
    small = small_bytes(plain.step.graph, plain.timeline.peak_bytes)
    return sum(size > small for size in plain.step.graph.output_bytes)


def _with_rules_if_useful(step: Step, request: Request) -> Step:
    """Return the step, without its `splittable` if splitting is not allowed or cannot help.

    The step always keeps its `splittable` if the request has a saved plan that splits.
    """
    is_wanted = request.may_split and may_gain(step.graph)
    return (
        step
        if is_wanted or (request.saved and splits_of(request.saved))
        else replace(step, splittable=None)
    )


def _scheduled(device: DeviceSchedule, request: Request, limit_bytes: int | None) -> DeviceSchedule:
    step: Step = device.step
    if request.mode is Mode.BLOCKS:
        if not any(node.blocks for node in step.graph.nodes):
            return device
        limit_bytes = None
    schedule = choose_schedule(
        step.graph, request.mode, limit_bytes, request.max_overhead, device.transformed_overhead
    )
    return replace(device, schedule=schedule, aimed_at_bytes=limit_bytes or 0)
