"""Turns a `Request` into a `Plan`, with the help of a `Backend`. Imports no framework."""

from memsaver.planning.backend import UNCHANGED, Backend, Transformations
from memsaver.planning.device_schedule import DeviceSchedule
from memsaver.planning.plan import (
    Plan,
    budget_of,
    has_its_margin,
    least_limit_of,
    remedies_of,
    report_with_flags,
    splits_of,
    summary_of,
    with_settings,
)
from memsaver.planning.planner import Decision, decide

__all__ = [
    "UNCHANGED",
    "Backend",
    "Decision",
    "DeviceSchedule",
    "Plan",
    "Transformations",
    "budget_of",
    "decide",
    "has_its_margin",
    "least_limit_of",
    "remedies_of",
    "report_with_flags",
    "splits_of",
    "summary_of",
    "with_settings",
]
