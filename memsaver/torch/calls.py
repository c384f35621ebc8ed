"""One planned call: record its ops, plan them with their backward pass, and run to the pause."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch

from memsaver.core.errors import NothingSavedWarning
from memsaver.core.graph import Reason
from memsaver.planning import Plan
from memsaver.torch import deferring, meta, private
from memsaver.torch.buffers import Buffer
from memsaver.torch.deferring import Deferring
from memsaver.torch.following import Follower, settle_earlier_calls
from memsaver.torch.planner import Planner
from memsaver.torch.runs import Call


@private.hidden_from_dynamo
def call_planned(
    run: Callable[[], Any],
    planner: Planner,
    root: torch.nn.Module | None = None,
    *,
    also_without_gradients: bool = False,
) -> Any:
    """Return `run()`, computed under a plan. A planner with no request makes it one block."""
    if mode := deferring.current():  # the call around this one plans both
        with contextlib.nullcontext() if planner.request else _marking_a_block(mode):
            return run()
    if not (torch.is_grad_enabled() or also_without_gradients):
        return run()
    if cause := private.what_forbids_deferring():
        planner.warn_once(
            f"memsaver saves nothing under {cause}, and runs the function as it is.",
            NothingSavedWarning,
        )
        return run()
    settle_earlier_calls()
    call = Call(planner, root)
    with private.seen_by_the_profiler(False), _filling_what_is_left(call) as waiting:
        result = call.record(run)
        if not planner.request:
            _finish_as_a_block(call)
        elif call.recording.ops and (call.saved.groups or call.buffers.in_use()):
            try:
                waiting += Follower(call).finish_call(result)
            except Exception as error:
                del result
                _give_up(call, error)
                raise
        return result


@private.hidden_from_dynamo
def plan_of_call(
    run: Callable[[], Any], planner: Planner, root: torch.nn.Module | None = None
) -> Plan:
    """Return the plan for `run()` and its backward pass. No tensor or generator changes."""
    call = Call(planner, root, is_dry=True)
    with _filling_what_is_left(call), torch.enable_grad():
        try:
            Follower(call).plan_call(
                call.record(functools.partial(_as_on_the_device, run, planner))
            )
        except Exception as error:
            _give_up(call, error)
            raise
        call.mode.undo()
    assert planner.latest_plan
    return planner.latest_plan


def _as_on_the_device(run: Callable[[], Any], planner: Planner) -> Any:
    with meta.Attention(is_for_a_gpu=(planner.device or "").startswith("GPU")):
        return run()


def _give_up(call: Call, error: Exception) -> None:
    """Put the tensors and the generators back, and drop the outputs that the traceback holds."""
    traceback.clear_frames(error.__traceback__)
    call.mode.undo()


@contextlib.contextmanager
def _filling_what_is_left(call: Call) -> Iterator[list[Buffer]]:
    """Make sure that no placeholder outlives the call, but for those that are put in the list."""
    waiting: list[Buffer] = []
    try:
        yield waiting
    finally:
        try:
            call.evaluate([each for each in call.buffers.in_use() if each not in waiting])
        finally:
            for buffer in call.buffers.in_use():
                if buffer not in waiting:  # only if computing it has failed too
                    call.buffers.fill(buffer, buffer.base.type.empty())
            call.leave()


def _finish_as_a_block(call: Call) -> None:
    """Compute the outputs, and what is marked to be kept. The rest is recomputed on demand."""
    recording = call.recording
    kept = [v for op in recording.ops if op.kept_because is Reason.REQUESTED for v in op.outputs]
    recording.known.update(zip(kept, call.evaluate(call.buffers.in_use(), kept), strict=True))
    recording.close(recording.known)


@contextlib.contextmanager
def _marking_a_block(mode: Deferring) -> Iterator[None]:
    before = mode.blocks
    mode.blocks = (*before, len(mode.recording.ops))
    try:
        yield
    finally:
        mode.blocks = before


def keep(x: Any) -> Any:
    if (mode := deferring.current()) is None:
        return x
    recording = mode.recording
    with mode.paused():
        for tensor in private.tensors_among(x):
            if buffer := mode.buffer_of(tensor):
                op = recording.ops[recording.producer[buffer.value]]
                op.kept_because = op.kept_because or Reason.REQUESTED
    return x
