"""Checks each real run of a step against its plan, and decides when to plan again.

A new plan is needed if a step exceeds its budget or runs out of memory, or if its data-dependent
sizes are far from the planned ones.
"""

import contextlib
import math
import threading
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from memsaver import planning
from memsaver.core.units import format_bytes
from memsaver.planning.request import Request
from memsaver.tf.analysis import devices
from memsaver.tf.analysis.shapes import Shape
from memsaver.tf.api import snapshot
from memsaver.tf.api.pipeline import Outcome
from memsaver.tf.passes.observing import Observer
from memsaver.tf.private import workers
from memsaver.tf.private.op_facts import FuncGraph

# A tensor may grow to this multiple of its planned size without a new plan, unless a budget in
# bytes forbids it.
TOLERATED_GROWTH = 1.1
# A measured peak is multiplied by this for the next plan, since peaks vary a little between runs.
_HEADROOM = 1.03
# After running out of memory, the next plan aims at this fraction of the failed plan's peak.
_AFTER_REFUSAL = 0.8
# Retrying stops when a failed plan's peak is above this fraction of the previous failed plan's.
_NO_LOWER = 0.97
# Only this many first runs of a plan get a snapshot of the variables. The heap settles during them.
_GUARDED_RUNS = 3
# A snapshot is taken only if the plan needs over this fraction of what the allocator has left.
_NEAR_THE_LIMIT = 0.5
# Under a budget, memsaver plans again if a guessed size is off by more than this factor in the
# first run, or if a bounded loop exceeds its planned length by it.
_FAR = 2.0
# From the second revision on, a plan under a budget allows for this multiple of the observed sizes,
# since they may keep growing.
_GROWTH = 1.25
_NO_LOWER_PLAN = "No lower peak was found: use a larger budget, or smaller inputs."


@dataclass
class SupervisedPlan:
    """One plan of a traced graph, and the history of its runs."""

    outcome: Outcome
    request: Request
    revision: int
    runs: int = 0
    has_warned: bool = False
    # The number of runs with each set of shapes. It is counted only on devices that autotune.
    runs_by_shapes: Counter[Hashable] = field(default_factory=Counter)


@dataclass
class Run:
    """The state recorded just before one run of a step, to check or undo the run afterwards."""

    graph: FuncGraph
    supervised: SupervisedPlan
    number: int
    is_alone: bool
    before: dict[str, tuple[int, int]]  # the bytes in use and their peak, for each allocator
    shapes: Hashable = None  # the shapes of the call's arguments
    saved: snapshot.Snapshot | None = None


@dataclass
class Supervisor:
    """Watches the runs of one planned function, and increments `revision` to make it plan again."""

    revision: int = 0
    observer: Observer = field(default_factory=Observer)
    _factor: float = 1.0  # see `Request.measured_over_predicted`
    _refused_bytes: float = math.inf  # the lowest predicted peak of a plan that ran out of memory
    _wants_a_new_plan: bool = False
    _runs: int = 0
    _callers: set[int] = field(default_factory=set)  # the ids of the threads now in a call

    def amended(self, request: Request) -> Request:
        """Return the request, corrected by what earlier runs have measured.

        A revised plan may miss its budget without raising, since training is already under way.
        """
        if not self.revision:
            return request
        if self._factor > 1:
            request = request.without_saved_plan()
        return replace(request, measured_over_predicted=self._factor, may_miss_budget=True)

    def sizes_to_plan_for(self, request: Request) -> dict[str, Shape]:
        """Return the shapes to assume for data-dependent tensors, based on the largest seen."""
        growth = _GROWTH if self.revision > 1 and request.may_retry else 1
        seen = dict(self.observer.largest)
        return {name: tuple(int(growth * size) for size in shape) for name, shape in seen.items()}

    def warn_if_missed(self, supervised: SupervisedPlan) -> None:
        """Warn if a revised plan is predicted to exceed the budget.

        `amended` lets it do that without raising, and the allocator's peak might never show it.
        """
        plan, budget_bytes = supervised.outcome.plan, planning.budget_of(supervised.outcome.plan)
        if not (
            supervised.request.may_miss_budget and budget_bytes and supervised.outcome.misses_budget
        ):
            return
        # After running out of memory, `_factor` is a chosen safety margin and not a measurement.
        was_refused = self._refused_bytes < math.inf
        expected_bytes = int(plan.peak_bytes * (1 if was_refused else self._factor / _HEADROOM))
        if max(expected_bytes, plan.peak_bytes) > budget_bytes:
            supervised.has_warned = True
            warnings.warn(
                f"Steps will take about {format_bytes(max(expected_bytes, plan.peak_bytes))}, and "
                f"pass their budget of {format_bytes(budget_bytes)}. {_NO_LOWER_PLAN}",
                stacklevel=2,
            )

    def before(
        self, graph: FuncGraph, supervised: SupervisedPlan, shapes: Hashable, is_judged: bool
    ) -> Run:
        """Start a run: read the allocators, and snapshot the variables if memory may run out."""
        self._runs += 1
        run = Run(graph, supervised, self._runs, len(self._callers) == 1, {}, shapes)
        if (
            is_judged
            and planning.budget_of(supervised.outcome.plan)
            and not supervised.outcome.is_compiled
        ):
            run.before = devices.allocator_readings(supervised.outcome.devices)
        if supervised.runs < _GUARDED_RUNS and _is_near_the_limit(supervised.outcome):
            run.saved = None if snapshot.cannot_be_undone(graph) else snapshot.Snapshot(graph)
        supervised.runs += 1
        return run

    @contextlib.contextmanager
    def counting_calls(self) -> Iterator[None]:
        self._callers.add(thread := threading.get_ident())
        try:
            yield
        finally:
            self._callers.discard(thread)

    def after(self, run: Run, arguments: Any) -> None:
        """Check a finished run, and start a new revision if the step needs another plan."""
        outcome = run.supervised.outcome
        if run.supervised.revision == self.revision and not self._wants_a_new_plan:
            self._judge(run, arguments)
        if outcome.has_other_workers:
            # All workers must plan again at the same step. They compare results only at runs 1, 2,
            # 4, 8 and so on, which makes the cost negligible.
            can_learn = planning.budget_of(outcome.plan) or outcome.guessed
            if run.number.bit_count() > 1 or not can_learn:
                return
            self._confer()
        self.revision += self._wants_a_new_plan
        self._wants_a_new_plan = False

    def _confer(self) -> None:
        own = self._wants_a_new_plan, self._factor, self.observer.largest
        for wants, factor, sizes in workers.exchange(own):
            self._wants_a_new_plan |= wants
            self._factor = max(self._factor, factor)
            self.observer.note(sizes)

    def _judge(self, run: Run, arguments: Any) -> None:
        supervised = run.supervised
        budget_bytes = planning.budget_of(supervised.outcome.plan) or math.inf
        # The allocator's peak would include any step that another thread ran at the same time.
        is_alone = run.is_alone and not self._callers and self._runs == run.number
        most_bytes, is_measured = (
            _measured(run, arguments, budget_bytes) if is_alone else (0, False)
        )
        if run.before and self._may_have_autotuned(run):
            # The peak includes autotuning scratch, so it is only an upper bound.
            is_measured = False
        grown = self._grown(supervised)
        may_have_passed = most_bytes > budget_bytes or not (run.before and is_alone)
        if self._is_far_from_its_guesses(supervised) or (
            grown and may_have_passed and budget_bytes < math.inf
        ):
            self._wants_a_new_plan = True
            # A fractional budget gets no warning: it is relative to the plain peak, which grew too.
            if grown and may_have_passed and supervised.request.has_absolute_budget:
                took = (
                    f"took {format_bytes(most_bytes)}, and passed"
                    if is_measured
                    else "may have passed"
                )
                warnings.warn(
                    f"A step {took} its budget of {format_bytes(int(budget_bytes))}: {grown}. "
                    "memsaver plans again.",
                    stacklevel=4,
                )
        elif is_measured and most_bytes > budget_bytes:
            self._tighten(supervised, most_bytes)

    def _may_have_autotuned(self, run: Run) -> bool:
        supervised = run.supervised
        if not supervised.outcome.autotuning_runs:
            return False
        shapes = run.shapes, *map(self.observer.latest.get, supervised.outcome.guessed)
        supervised.runs_by_shapes[shapes] += 1
        return supervised.runs_by_shapes[shapes] <= supervised.outcome.autotuning_runs

    def recover(self, run: Run, error: tf.errors.ResourceExhaustedError) -> None:
        """Handle an out-of-memory error: restore the variables and ask for a tighter plan.

        Raises the error again, with advice added, if the step cannot be retried.
        """
        plan = run.supervised.outcome.plan
        budget_bytes = planning.budget_of(plan)
        if run.saved:
            run.saved.restore()
        if not budget_bytes or plan.peak_bytes > _NO_LOWER * self._refused_bytes:
            raise _explained(error, _what_would_fit(run)) from None
        self._refused_bytes = plan.peak_bytes
        # Under XLA the predicted peak may exceed the budget although the compiler's figure fits it.
        refused_bytes = min(plan.peak_bytes, budget_bytes / self._factor)
        self._factor = budget_bytes / (_AFTER_REFUSAL * refused_bytes)
        self.revision += not run.supervised.outcome.has_other_workers
        if not run.saved:
            raise _explained(error, _cannot_retry(run)) from None
        warnings.warn(
            f"The allocator refused a step that was planned for {format_bytes(plan.peak_bytes)}, "
            f"under a budget of {format_bytes(budget_bytes)}. memsaver has put the variables back, "
            "and runs the step again with a tighter plan.",
            stacklevel=3,
        )

    def _ratios(self, supervised: SupervisedPlan) -> dict[str, float]:
        """Return actual over planned size for each data-dependent tensor in the latest run."""
        seen = self.observer.latest
        return {
            name: max(math.prod(seen[name]), 1) / max(math.prod(shape), 1)
            for name, shape in supervised.outcome.guessed.items()
            if name in seen
        }

    def _grown(self, supervised: SupervisedPlan) -> str | None:
        """Describe the tensor or loop that most outgrew its planned size, or return `None`."""
        ratios = {
            n: r for n, r in self._ratios(supervised).items() if n not in supervised.outcome.bounded
        }
        if not ratios or ratios[name := max(ratios, key=ratios.__getitem__)] <= 1:
            return None
        seen, planned = self.observer.latest[name], supervised.outcome.guessed[name]
        if name in supervised.outcome.loop_counters:
            loop = name.rpartition(":")[0]
            return f"the loop {loop} ran {seen[0]} times, where {planned[0]} were planned for"
        return f"{name} had the shape {seen}, where {planned} was planned for"

    def _is_far_from_its_guesses(self, supervised: SupervisedPlan) -> bool:
        """Whether the run's sizes differ enough from the planned ones to plan again.

        This can hold even if the run stayed within its budget.
        """
        ratios, outcome = self._ratios(supervised), supervised.outcome
        is_first = not self.revision and supervised.runs == 1
        if not planning.budget_of(outcome.plan):
            least = 1 / TOLERATED_GROWTH if is_first else 0
            return any(not least <= ratio <= TOLERATED_GROWTH for ratio in ratios.values())
        # A bounded loop fits its budget at any length, but is slow when far longer than planned.
        if any(ratios.get(name, 0) > _FAR for name in outcome.bounded):
            return True
        return is_first and any(not 1 / _FAR <= ratio <= _FAR for ratio in ratios.values())

    def _tighten(self, supervised: SupervisedPlan, measured_bytes: int) -> None:
        """Warn that a step exceeded its budget, and plan again unless no lower peak was found."""
        plan = supervised.outcome.plan
        budget_bytes = planning.budget_of(plan) or 0
        took = (
            f"A step took {format_bytes(measured_bytes)}, and passed its budget of "
            f"{format_bytes(budget_bytes)} (predicted: {format_bytes(plan.peak_bytes)})."
        )
        is_lowest = supervised.request.measured_over_predicted * plan.peak_bytes > budget_bytes
        if not is_lowest:
            self._factor = _HEADROOM * measured_bytes / max(plan.peak_bytes, 1)
            self._wants_a_new_plan = True
            warnings.warn(f"{took} memsaver plans again, more tightly.", stacklevel=5)
        elif not supervised.has_warned:
            supervised.has_warned = True
            warnings.warn(f"{took} {_NO_LOWER_PLAN}", stacklevel=5)


def _measured(run: Run, arguments: Any, budget_bytes: float) -> tuple[int, bool]:
    """Return the step's peak bytes on one device, and whether that is exact or an upper bound.

    memsaver never resets the allocator's statistics, which the user may be reading. So it can
    measure a step only when that step sets a new memory peak for the process.
    """
    outcome, found = run.supervised.outcome, [(0, False)]
    for device, (in_use, peak) in devices.allocator_readings(run.before).items():
        resident, earlier_peak = run.before[device]
        sharing = sum(devices.allocator_of(other) == device for other in outcome.devices)
        # Memory still in use, apart from the results, is newly created state or a prefetched batch.
        staying = max(in_use - resident - planning.summary_of(outcome.plan).results_bytes, 0)
        taken = peak - resident - staying
        if peak > earlier_peak and taken > sharing * budget_bytes:
            taken -= _incoming_bytes(arguments, device)
        found.append((taken // sharing, peak > earlier_peak))
    return max(found, key=lambda pair: (pair[1] and pair[0] > budget_bytes, pair[0]))


def _incoming_bytes(arguments: Any, device: str) -> int:
    """Return the bytes of the arguments that the call has to copy to the device.

    A plan leaves room for them where it can, but they do not count against the budget.
    """
    return sum(
        leaf.nbytes if isinstance(leaf, np.ndarray) else leaf.shape.num_elements() * leaf.dtype.size
        for leaf in tf.nest.flatten(arguments)
        if isinstance(leaf, np.ndarray)
        or (
            isinstance(leaf, tf.Tensor)
            and devices.allocator_of(devices.device_of(leaf.device, device)) != device
        )
    )


def _is_near_the_limit(outcome: Outcome) -> bool:
    if not planning.budget_of(outcome.plan) or outcome.has_other_workers:
        return False
    left = (devices.left_under_limit(device) for device in outcome.devices)
    return any(n is not None and outcome.plan.peak_bytes > _NEAR_THE_LIMIT * n for n in left)


def _what_would_fit(run: Run) -> str:
    plan = run.supervised.outcome.plan
    text = f"memsaver's plan takes {format_bytes(plan.peak_bytes)}"
    if not planning.budget_of(plan):
        return f'{text}. Pass budget="device" to have it fit what is free, or use smaller inputs.'
    state = "are as before the step" if run.saved else "may be partly updated"
    left = (devices.left_under_limit(device) for device in run.supervised.outcome.devices)
    share = min([_AFTER_REFUSAL * n / plan.peak_bytes for n in left if n] + [_AFTER_REFUSAL])
    return (
        f"{text}, and it has found none lower. The variables {state}. "
        f"A batch of at most {share:.0%} of this size should fit."
    )


def _cannot_retry(run: Run) -> str:
    why = "it kept no copy of the variables for this step"
    if name := snapshot.cannot_be_undone(run.graph):
        why = f"it cannot undo {name}"
    return (
        f"memsaver did not run the step again, because {why}, and the variables may be partly "
        "updated. Restore them from a checkpoint, and go on with a smaller budget."
    )


def _explained(error: tf.errors.OpError, advice: str) -> tf.errors.OpError:
    return type(error)(error.node_def, error.op, f"{error.message}\n\n{advice}")
