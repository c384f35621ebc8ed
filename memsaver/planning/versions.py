"""Keeps what a backend has transformed, scheduled and compiled, so that none is done twice."""

from collections.abc import Hashable, Sequence
from typing import Any, Generic

from memsaver.core import progress
from memsaver.machine.step import Step
from memsaver.planning.backend import UNCHANGED, Backend, Program, Transformations, Version
from memsaver.planning.device_schedule import DeviceSchedule


class Versions(Generic[Program]):
    def __init__(self, backend: Backend[Any, Program]) -> None:
        self.backend = backend
        self._versions: dict[Transformations, Version] = {UNCHANGED: backend.original}
        self._programs: dict[Hashable, Program] = {}
        self._peaks: dict[Hashable, int | None] = {}

    def steps(self, transformations: Transformations, *, in_place: bool = False) -> Sequence[Step]:
        if transformations not in self._versions:
            version = self.backend.transform(transformations, in_place=in_place)
            self._versions[transformations] = version
        return self._versions[transformations].steps

    def program(
        self, transformations: Transformations, devices: Sequence[DeviceSchedule]
    ) -> Program:
        if (key := _key(transformations, devices)) not in self._programs:
            self._programs[key] = self.backend.schedule(self._versions[transformations], devices)
        return self._programs[key]

    def known_peak(
        self, transformations: Transformations, devices: Sequence[DeviceSchedule]
    ) -> int | None:
        """Return the compiler's peak if it has been asked for already."""
        return self._peaks.get(_key(transformations, devices))

    def compiled_peak(
        self, transformations: Transformations, devices: Sequence[DeviceSchedule]
    ) -> int | None:
        if not self.backend.can_compile:
            return None
        if (key := _key(transformations, devices)) not in self._peaks:
            with progress.busy("compiling"):
                program = self.program(transformations, devices)
                self._peaks[key] = self.backend.compiled_peak(program)
        return self._peaks[key]


def _key(transformations: Transformations, devices: Sequence[DeviceSchedule]) -> Hashable:
    return transformations, *((device.schedule, device.limit_bytes) for device in devices)
