"""Asks XLA for the peaks of a step's candidate plans, and keeps its answers for later processes.

Most candidates never run, and to compile one takes longer than all the rest of planning.
"""

import hashlib
import os
from collections.abc import Callable
from typing import Any

import jax
import jaxlib

from memsaver.core import cache, progress
from memsaver.core.errors import BudgetError
from memsaver.jax import compiler
from memsaver.jax.backend import ProgramBackend
from memsaver.jax.program import Program
from memsaver.planning import Decision, budget_of, decide
from memsaver.planning.request import NO_LEEWAY, Leeway, Request

_FEWEST_OPS = 100  # a smaller program is quick to compile again
_MOST_CONSTANT_BYTES = 2**22  # the key is made from the program's text, which spells them out


class Judge:
    """Gives XLA's peak for a program, or `None` if it does not compile.

    `lower` returns a program's lowered function, or `None` if it has none. `options` are those that
    it is compiled with, on `device`.
    """

    def __init__(
        self, lower: Callable[[Program], Any], options: dict[str, Any] | None, device: Any
    ) -> None:
        self._lower, self._options, self._device = lower, options, device
        # Processes may tune kernels together, so each must compile all that the others do.
        self._may_recall = jax.process_count() == 1
        self._recalled: dict[Program, int] = {}
        self._compiled: dict[Program, int | None] = {}

    def __call__(self, program: Program) -> int | None:
        if program in self._compiled:
            return self._compiled[program]
        if (lowered := self._lower(program)) is None:
            return None
        key = self._key(program, lowered)
        if key and self._may_recall and (peak_bytes := cache.load("peak", key)) is not None:
            self._recalled[program] = peak_bytes
            return peak_bytes
        peak_bytes = self._compiled[program] = compiler.peak_if_it_compiles(lowered)
        if key:
            cache.store("peak", key, peak_bytes)
        return peak_bytes

    def decide(
        self, backend: ProgramBackend, request: Request, leeway: Leeway = NO_LEEWAY
    ) -> Decision[Program]:
        """Call `decide` on a backend that asks this judge.

        A stored peak may be out of date, as a GPU's depends on the kernels that autotuning picks.
        So it never vouches for a budget or refuses one. If the chosen program compiles to another
        peak, or nothing fits, the choice is made again with no stored peaks.
        """
        try:
            decision = decide(backend, request, leeway)
        except BudgetError:
            if not self._recalled:
                raise
            decision = None
        self._may_recall = False
        if decision and self._is_confirmed(decision, backend):
            return decision
        return decide(backend, request, leeway)

    def _is_confirmed(self, decision: Decision[Program], backend: ProgramBackend) -> bool:
        is_needed = backend.runs_what_it_compiles or budget_of(decision.plan)
        if not (self._recalled and is_needed) or decision.program() not in self._recalled:
            return True
        with progress.busy("compiling"):
            return self(decision.program()) == self._recalled[decision.program()]

    def _key(self, program: Program, lowered: Any) -> str | None:
        """Return all that the peak depends on, or `None` if it is not worth storing."""
        constant_bytes = sum(map(program.bytes, program.constants))
        if len(program.ops) < _FEWEST_OPS or constant_bytes > _MOST_CONSTANT_BYTES:
            return None
        return repr(
            (
                hashlib.sha256(lowered.as_text().encode()).hexdigest(),
                self._options,
                [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
                (jax.__version__, jaxlib.__version__, self._device.client.platform_version),
                self._device.device_kind,
            )
        )
