"""Decides which input sizes to plan for, and when a plan can serve a call with other sizes."""

import math
import threading
from collections.abc import Sequence
from dataclasses import replace

from memsaver.core.units import FreeOnDevice, Share
from memsaver.planning.plan import Plan, budget_of
from memsaver.planning.request import NO_LEEWAY, Leeway, Request

Shape = tuple[int, ...]
InputSizes = tuple[Shape, ...]

# A tensor may grow to this multiple of its planned size without a new plan, unless a budget in
# bytes forbids it.
TOLERATED_GROWTH = 1.1
# When an axis has grown, planning tries these multiples of its new size, in this order. The extra
# room keeps the number of new plans low.
_GROWTHS = (2, 1.3)


def is_within(shapes: Sequence[Shape], largest: Sequence[Shape]) -> bool:
    """Return whether both lists have the same ranks, and no axis is longer than in `largest`."""
    return [*map(len, shapes)] == [*map(len, largest)] and all(
        size <= most
        for pair in zip(shapes, largest, strict=True)
        for size, most in zip(*pair, strict=True)
    )


def covers(planned: Shape, real: Shape, *, has_limit_in_bytes: bool) -> bool:
    """Return whether a plan made for a tensor of shape `planned` can serve one of shape `real`.

    The ranks must be equal. Under a limit in bytes, no axis may be longer than planned. Otherwise
    the longer axes may together grow the tensor by a factor of `TOLERATED_GROWTH`.
    """
    if len(planned) != len(real) or has_limit_in_bytes:
        return is_within([real], [planned])
    return math.prod(map(max, real, planned)) <= TOLERATED_GROWTH * math.prod(planned)


def for_a_smaller_batch(request: Request, full: Plan) -> tuple[Request, Leeway]:
    """Return the request and the leeway for a smaller batch, such as the last of an epoch.

    `full` is the plan for the full batch. A share or "device" as the budget becomes the budget in
    bytes of `full`. If a saved plan does not match the smaller batch, the planner plans anew and
    does not raise.
    """
    if isinstance(request.budget, Share | FreeOnDevice):
        return replace(request, budget=budget_of(full)), NO_LEEWAY
    return request, Leeway(may_plan_anew=bool(request.saved))


class ShapeHistory:
    """Remembers the largest input shapes seen so far, and proposes shapes to plan for."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Both tables are keyed by the ranks of the inputs.
        self._largest: dict[tuple[int, ...], InputSizes] = {}  # the maximum of each axis
        self._heaviest: dict[tuple[int, ...], InputSizes] = {}  # the call with the most elements
        self._outgrown: InputSizes | None = None

    def note(self, shapes: InputSizes | None) -> None:
        if shapes is None:
            return
        ranks = _ranks(shapes)
        with self._lock:
            before = self._largest.get(ranks, shapes)
            if not is_within(shapes, before):
                self._outgrown = before
            self._largest[ranks] = tuple(
                tuple(map(max, old, new)) for old, new in zip(before, shapes, strict=True)
            )
            self._heaviest[ranks] = max(self._heaviest.get(ranks, shapes), shapes, key=_elements)

    def candidates(
        self, shapes: InputSizes | None, needs_room: bool, outgrown: InputSizes | None = None
    ) -> list[InputSizes]:
        """Return the sizes to try planning for, largest first. Pass `shapes` to `note` beforehand.

        `needs_room` means that there is a limit in bytes, which a larger batch would exceed. The
        list then starts with the largest sizes seen, or with larger ones still on axes that have
        grown past `outgrown`, the shapes of the step's latest plan. Without `needs_room`, the list
        holds the shapes of one real call.
        """
        if shapes is None:
            return []
        ranks, outgrown = _ranks(shapes), outgrown or self._outgrown
        largest, heaviest = self._largest[ranks], self._heaviest[ranks]
        if not needs_room:  # plan for a call that really happened, so that the figures are true
            return [heaviest if is_within(shapes, heaviest) else shapes]
        if outgrown and _ranks(outgrown) == ranks:
            return [*(with_room(largest, outgrown, growth) for growth in _GROWTHS), largest, shapes]
        return [largest, shapes]


def with_room(shapes: Sequence[Shape], before: Sequence[Shape], growth: float) -> InputSizes:
    """Return the larger of each pair of sizes, times `growth` where `shapes` exceeds `before`."""
    return tuple(
        tuple(math.ceil(new * growth) if new > old else old for new, old in zip(*pair, strict=True))
        for pair in zip(shapes, before, strict=True)
    )


def _elements(shapes: Sequence[Shape]) -> int:
    return sum(map(math.prod, shapes))


def _ranks(shapes: Sequence[Shape]) -> tuple[int, ...]:
    return tuple(map(len, shapes))
