"""Checks the first run of a plan against its budget, and learns from running out of memory."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from memsaver.machine import host
from memsaver.planning import budget_of, summary_of, supervision
from memsaver.torch import devices, private
from memsaver.torch.planner import Planned, Planner


@dataclass
class Meter:
    """Follows the memory in use over the pieces of a step, between which other code runs."""

    device: str
    held_bytes: int = 0
    peak_bytes: int = 0

    @contextlib.contextmanager
    def piece(self) -> Iterator[None]:
        if self.device.startswith("GPU") and not torch.backends.mps.is_available():
            index = devices.index_of(self.device)
            read = torch.accelerator.memory_allocated, torch.accelerator.max_memory_allocated
            before, highest = (each(index) for each in read)
            yield
            after, new_highest = (each(index) for each in read)
            # The highest is never reset, as the user may be reading it. So only a new one tells.
            self._note(after - before, max(after, new_highest * (new_highest > highest)) - before)
        elif self.device.startswith("GPU"):  # MPS keeps no peak
            before = torch.mps.current_allocated_memory()
            yield
            self._note(change := torch.mps.current_allocated_memory() - before, change)
        elif private.is_profiling():  # only one profiler can run
            yield
        else:
            with private.cpu_allocations() as sizes:
                yield
            self._note(sum(sizes), max(itertools.accumulate(sizes, initial=0)))

    def _note(self, change_bytes: int, rise_bytes: int) -> None:
        self.peak_bytes = max(self.peak_bytes, self.held_bytes + rise_bytes)
        self.held_bytes += change_bytes


class Supervisor:
    """Watches one run of a plan. `held_bytes` is what the step has allocated before it starts."""

    def __init__(self, planner: Planner, planned: Planned, held_bytes: int) -> None:
        self._planner, self._planned, self._meter = planner, planned, None
        device = summary_of(planned.plan).device
        if device.startswith("CPU") and not planned.is_checked:
            host.avoid_holes_if_short_of_memory(planned.plan.peak_bytes)
        if budget_of(planned.plan) and not planned.is_checked:
            self._meter = Meter(device, held_bytes)

    def piece(self) -> contextlib.AbstractContextManager:
        return self._meter.piece() if self._meter else contextlib.nullcontext()

    def end(self) -> None:
        """Warn if the run has passed its budget, and have the next call planned tighter."""
        meter, planned, self._meter = self._meter, self._planned, None
        planned.is_checked = True
        if meter and meter.peak_bytes > (budget_of(planned.plan) or 0):
            learned = self._planner.correction.learn_from_overrun(
                planned.plan, planned.leeway, meter.peak_bytes
            )
            outlook = "The next step is planned for less." if learned else supervision.NO_LOWER_PLAN
            warnings.warn(
                f"{supervision.overrun(planned.plan, meter.peak_bytes)} {outlook}", stacklevel=2
            )
            if learned:
                self._planner.forget()

    def may_try_again(self, error: Exception) -> bool:
        """Return whether to try a tighter plan. If not, add advice to an out-of-memory error."""
        self._meter = None
        return self._planner.may_try_again(self._planned.plan, error)
