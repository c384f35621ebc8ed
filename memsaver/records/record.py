"""Everything that a plan holds: its transformations, its schedules and their figures."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from memsaver.core.loops import LoopChoice
from memsaver.records.summary import Remedy, Summary
from memsaver.search.splitting import Split

EDITION = 3


@dataclass(frozen=True)
class Part:
    """One device's schedule, over the numbered landmarks of `Step`."""

    fingerprint: str
    order: list[int] | None  # `None` leaves the step as it is


@dataclass(frozen=True)
class Record:
    peak_bytes: int
    baseline_bytes: int
    budget_bytes: int | None
    overhead: float
    schedule: list[Hashable]
    checkpoints: list[Hashable]
    parts: list[Part]
    loops: LoopChoice | None  # `None` if no loop was rewritten
    summary: Summary
    # Rises with each release that changes how a step is fingerprinted. A plan of an earlier edition
    # that does not match its step is planned anew, where one of this edition is refused.
    edition: int = EDITION
    splits: tuple[Split | None, ...] = ()  # one for each device, or none at all
    remedies: tuple[Remedy, ...] = field(default=(), compare=False)  # found when first needed
