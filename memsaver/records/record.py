"""Everything that a plan holds: its transformations, its schedules and their figures."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from memsaver.core.loops import LoopChoice
from memsaver.records.summary import Remedy, Summary
from memsaver.search.split import Split

EDITION = 3  # see `Record.edition`


@dataclass(frozen=True)
class Part:
    """One device's schedule, as indices into `Step.landmarks`, and the fingerprint of its step."""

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
    # The edition rises with each release that changes how a step is fingerprinted. If a plan does
    # not match its step, one of an earlier edition is planned anew, and one of this edition is
    # refused.
    edition: int = EDITION
    splits: tuple[Split | None, ...] = ()  # one for each device, or empty if nothing is split
    remedies: tuple[Remedy, ...] | None = field(default=None, compare=False)  # if searched for
