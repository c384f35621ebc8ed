"""What a report says about PyTorch alone: where values were read, and why nothing was split."""

from collections.abc import Mapping, Sequence

import torch

from memsaver.machine.step import Place
from memsaver.planning import Plan
from memsaver.planning.plan import with_notes
from memsaver.torch.extract import device_of, graph_of
from memsaver.torch.program import Program

FUNCTION = "an autograd.Function has to be called by PyTorch's own engine"
LOST_SOURCE = (
    "the call changes an input that has a history in place, or hides its use from memsaver"
)
WRITES_TWICE = (
    "a block under torch.utils.checkpoint writes a buffer, and does so again in that pass"
)
WEIGHT_HOOK = "a weight that only some of the outputs depend on has a hook"
UNUSUAL_TENSOR = "a tensor is sparse, nested or of a subclass"
_LEAST_LISTED = 0.01  # of the plain time


def escapes(tensor: torch.Tensor, place: Place | None) -> str:
    return (
        f"a tensor of shape {list(tensor.shape)}{_at(place)} is stored with its history, so "
        "its gradient may be asked for. Detach that tensor, or return it"
    )


def hook(place: Place | None) -> str:
    return f"a hook{_at(place)} has to see a whole gradient"


def _at(place: Place | None) -> str:
    where = (
        ", ".join(filter(None, (place.layer, place.library_source or place.source)))
        if place
        else ""
    )
    return f" ({where})" if where else ""


def explained(
    plan: Plan, step: Program, reads: Mapping[Place, Sequence[Program]], why_not_whole: str
) -> Plan:
    """Return the plan with those notes, and with the time that reading values takes."""
    notes, extra = [], 0.0
    if why_not_whole:
        notes.append(f"The backward pass is recomputed but not split, because {why_not_whole}.")
    by_line: dict[str, list[Program]] = {}
    for place, programs in reads.items():
        by_line.setdefault(place.library_source or place.source, []).extend(
            p for p in programs if p.ops
        )
    for line, programs in by_line.items():
        if programs and (share := sum(map(_seconds, programs)) / _seconds(step)) >= _LEAST_LISTED:
            extra += share
            notes.append(
                f"The graph breaks at {line or 'an unknown line'}, which needs the values of a "
                f"tensor. The ops before that run once more for it, for {share:.0%} more time."
            )
    return with_notes(plan, notes, extra) if notes else plan


def _seconds(program: Program) -> float:
    if "seconds" not in vars(program):
        vars(program)["seconds"] = graph_of(program, device_of(program)).seconds or 1e-9
    return vars(program)["seconds"]
