"""Turns a `Request` into a `Plan`, with the help of a `Backend`. Imports no framework."""

from memsaver.planning.backend import UNCHANGED, Backend, Transformations
from memsaver.planning.device_schedule import DeviceSchedule
from memsaver.planning.plan import (
    Plan,
    budget_of,
    least_limit_of,
    splits_of,
    summary_of,
    with_settings,
)
from memsaver.planning.planner import plan_and_apply, plan_only

__all__ = [
    "UNCHANGED",
    "Backend",
    "DeviceSchedule",
    "Plan",
    "Transformations",
    "budget_of",
    "least_limit_of",
    "plan_and_apply",
    "plan_only",
    "splits_of",
    "summary_of",
    "with_settings",
]
