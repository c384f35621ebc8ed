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
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from memsaver import planning
from memsaver.core.units import format_bytes
from memsaver.planning import supervision
from memsaver.planning.request import Leeway, Request
from memsaver.tf.analysis import devices
from memsaver.tf.analysis.shapes import Shape
from memsaver.tf.api import snapshot
from memsaver.tf.api.pipeline import Outcome
from memsaver.tf.passes.observing import Observer
from memsaver.tf.private import workers
from memsaver.tf.private.op_facts import FuncGraph

# Only this many first runs of a plan get a snapshot of the variables. The heap settles during them.
_GUARDED_RUNS = 3
# From the second revision on, a plan under a budget allows for this multiple of the observed sizes,
# since they may keep growing.
_GROWTH = 1.25


@dataclass
class SupervisedPlan:
    """One plan of a traced graph, and the history of its runs."""

    outcome: Outcome
    request: Request
    leeway: Leeway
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
    before: dict[str, supervision.Reading]  # for each allocator
    shapes: Hashable = None  # the shapes of the call's arguments
    saved: snapshot.Snapshot | None = None


@dataclass
class Supervisor:
    """Watches the runs of one planned function, and increments `revision` to make it plan again."""

    revision: int = 0
    observer: Observer = field(default_factory=Observer)
    _correction: supervision.Correction = field(default_factory=supervision.Correction)
    _wants_a_new_plan: bool = False
    _runs: int = 0
    _callers: set[int] = field(default_factory=set)  # the ids of the threads now in a call

    def amended(self, request: Request, leeway: Leeway) -> tuple[Request, Leeway]:
        """Return the request and the leeway for the next plan, corrected by earlier runs."""
        return self._correction.applied_to(request, leeway) if self.revision else (request, leeway)

    def sizes_to_plan_for(self, request: Request) -> dict[str, Shape]:
        """Return the shapes to assume for data-dependent tensors, based on the largest seen."""
        growth = _GROWTH if self.revision > 1 and request.has_limit else 1
        seen = dict(self.observer.largest)
        return {name: tuple(int(growth * size) for size in shape) for name, shape in seen.items()}

    def warn_if_missed(self, supervised: SupervisedPlan) -> None:
        """Warn if a revised plan is predicted to exceed the budget.

        A revision may do that without raising, and the allocator's peak might never show it.
        """
        is_missed = supervised.leeway.may_miss_budget and supervised.outcome.misses_budget
        if is_missed and (text := self._correction.warning_of_a_miss(supervised.outcome.plan)):
            supervised.has_warned = True
            warnings.warn(text, stacklevel=2)

    def before(
        self, graph: FuncGraph, supervised: SupervisedPlan, shapes: Hashable, is_judged: bool
    ) -> Run:
        """Return the `Run` for a step that is about to start, to pass to `after` or `recover`.

        The allocators are read only if `is_judged`, the plan has a budget and XLA does not compile
        it. The variables are copied only in a plan's first few runs, if it is near an allocator's
        limit and its side effects can be undone.
        """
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
        own = self._wants_a_new_plan, self._correction.factor, self.observer.largest
        for wants, factor, sizes in workers.exchange(own):
            self._wants_a_new_plan |= wants
            self._correction.factor = max(self._correction.factor, factor)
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
        outcome, is_first = supervised.outcome, not self.revision and supervised.runs == 1
        ratios = supervision.size_ratios(outcome.guessed, self.observer.latest)
        is_far = supervision.is_far_from_its_guesses(
            outcome.plan, ratios, outcome.bounded, is_first
        )
        grown = self._grown(supervised, ratios)
        may_have_passed = most_bytes > budget_bytes or not (run.before and is_alone)
        if is_far or (grown and may_have_passed and budget_bytes < math.inf):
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
        """Handle an out-of-memory error: restore the variables, ask for a tighter plan, and warn.

        If this returns, the caller should run the step again. It raises the error again, with
        advice added, if there is no tighter plan to try or the run has no snapshot.
        """
        plan = run.supervised.outcome.plan
        if run.saved:
            run.saved.restore()
        if not self._correction.learn_from_refusal(plan):
            left = map(devices.left_under_limit, run.supervised.outcome.devices)
            advice = supervision.what_would_fit(plan, left, was_undone=bool(run.saved))
            raise _explained(error, advice) from None
        self.revision += not run.supervised.outcome.has_other_workers
        if not run.saved:
            raise _explained(error, _cannot_retry(run)) from None
        warnings.warn(
            f"{supervision.refusal(plan)} memsaver has put the variables back, and runs the step "
            "again with a tighter plan.",
            stacklevel=3,
        )

    def _grown(self, supervised: SupervisedPlan, ratios: dict[str, float]) -> str | None:
        """Describe the tensor or loop that most outgrew its planned size, or return `None`."""
        ratios = {n: r for n, r in ratios.items() if n not in supervised.outcome.bounded}
        if not ratios or ratios[name := max(ratios, key=ratios.__getitem__)] <= 1:
            return None
        seen, planned = self.observer.latest[name], supervised.outcome.guessed[name]
        if name in supervised.outcome.loop_counters:
            loop = name.rpartition(":")[0]
            return f"the loop {loop} ran {seen[0]} times, where {planned[0]} were planned for"
        return f"{name} had the shape {seen}, where {planned} was planned for"

    def _tighten(self, supervised: SupervisedPlan, measured_bytes: int) -> None:
        """Warn that a step exceeded its budget, and plan again unless no lower peak was found."""
        plan = supervised.outcome.plan
        took = supervision.overrun(plan, measured_bytes)
        if self._correction.learn_from_overrun(plan, supervised.leeway, measured_bytes):
            self._wants_a_new_plan = True
            warnings.warn(f"{took} memsaver plans again, more tightly.", stacklevel=5)
        elif not supervised.has_warned:
            supervised.has_warned = True
            warnings.warn(f"{took} {supervision.NO_LOWER_PLAN}", stacklevel=5)


def _measured(run: Run, arguments: Any, budget_bytes: float) -> tuple[int, bool]:
    """Return the bytes that the run took on its worst device, and whether that figure is exact.

    An inexact figure is an upper bound. The worst device is the one that took the most, except that
    an exact figure over the budget outranks any bound. Devices that share an allocator are each
    charged an equal part.
    """
    outcome, found = run.supervised.outcome, [(0, False)]
    for device, after in devices.allocator_readings(run.before).items():
        sharing = sum(devices.allocator_of(other) == device for other in outcome.devices)
        taken, is_exact = supervision.taken_between(run.before[device], after, outcome.plan)
        if is_exact and taken > sharing * budget_bytes:
            taken -= _incoming_bytes(arguments, device)
        found.append((taken // sharing, is_exact))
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
    return supervision.is_near_the_limit(
        outcome.plan, map(devices.left_under_limit, outcome.devices)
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
