"""The largest image and the largest volume on which a U-Net trains within one memory limit.

    python -m benchmarks torch-largest image volume --limit 256MiB

The limit covers the image, its labels and the step's peak. The methods are plain, checkpointing by
blocks, and memsaver with the rest of the limit as its budget and a limit on its time. Each row has
run at its size, and gives its time for each pixel against plain's. A name that ends in "-norm" has
instance norms. It runs on a GPU if there is one.
"""

import functools
from collections.abc import Callable

import torch

import memsaver
from benchmarks.common import options, results
from benchmarks.common.results import Result, Row
from benchmarks.common.torch_measuring import IS_ON_GPU, Trainee
from benchmarks.models.torch_unet import STRIDE, UNet, inputs_of, loss_of
from memsaver.core.units import format_bytes, parse_bytes

# The number of axes, whether it has norms, and the channels at full resolution.
MODELS = {
    "image": (2, False, 16),
    "image-norm": (2, True, 16),
    "volume": (3, False, 8),
    "volume-norm": (3, True, 8),
}
_METHODS = ("plain", "blocks", "memsaver")
_TOLERANCE = 0.1  # of the pixels


class Trial:
    """One method on one size."""

    def __init__(
        self, name: str, method: str, side: int, limit_bytes: int, overhead: float
    ) -> None:
        torch.manual_seed(0)
        with torch.device("cuda" if IS_ON_GPU else "cpu"):
            self.model, self.inputs = UNet(*MODELS[name]), inputs_of(MODELS[name][0], side)
        self.model.by_blocks, self.is_ours = method == "blocks", method == "memsaver"
        self.room_bytes = limit_bytes - sum(each.nbytes for each in self.inputs.values())
        self.plain = functools.partial(loss_of, self.model)
        self.options = {"budget": max(self.room_bytes, 1), "max_overhead": overhead}
        loss = memsaver.torch.compile(self.plain, **self.options) if self.is_ours else self.plain
        self.trainee = Trainee(self.model, loss)

    def fits(self) -> bool:
        """Return whether the step fits. For memsaver its plan tells, and `measured` runs it."""
        try:
            if self.is_ours:
                memsaver.plan(self.plain, *self.inputs.values(), **self.options)
            return self.is_ours or self.trainee.peak_bytes(self.inputs) <= self.room_bytes
        except (memsaver.BudgetError, torch.OutOfMemoryError):
            return False


def largest_side(fits: Callable[[int], bool], rank: int) -> int:
    """Return the largest side that fits, to within a tenth of the pixels."""
    low, high = 0, 8 * STRIDE
    while fits(high):
        low, high = high, 2 * high
    while high - low > STRIDE and high**rank > (1 + _TOLERANCE) * low**rank:
        middle = (low + high) // 2 // STRIDE * STRIDE
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def measured(name: str, method: str, limit_bytes: int, overhead: float) -> Row:
    trial_at = functools.partial(Trial, name, method, limit_bytes=limit_bytes, overhead=overhead)
    row = Row(method, largest=largest_side(lambda side: trial_at(side).fits(), MODELS[name][0]))
    if row.largest:
        trial = trial_at(row.largest)
        row.peak_bytes, row.resident_bytes = (
            trial.trainee.peak_bytes(trial.inputs),
            limit_bytes - trial.room_bytes,
        )
        first = trial.trainee.seconds(trial.inputs)
        row.set_times(
            [first, *(trial.trainee.seconds(trial.inputs) for _ in range(0 if first > 5 else 4))]
        )
    return row


def main(argv: list[str]) -> None:
    parser = options.new_parser(__name__, __doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--limit", type=parse_bytes, default="256MiB", metavar="SIZE")
    parser.add_argument("--max-overhead", type=float, default=2.0, help="memsaver's (default: 2)")
    options.add_json(parser)
    args = parser.parse_args(argv)
    machine = results.describe_machine(torch.cuda.get_device_name() if IS_ON_GPU else None)
    route = (
        f"Run on {results.device_in_words(machine)}. The largest side within "
        f"{format_bytes(args.limit)}, by PyTorch's allocator. The time is for each pixel."
    )
    found = []
    for name in args.models:
        rank = MODELS[name][0]
        plain, *_ = rows = [measured(name, m, args.limit, args.max_overhead) for m in _METHODS]
        for row in rows:
            if plain.seconds and row.seconds:
                row.time_ratio = row.seconds / plain.seconds / (row.largest / plain.largest) ** rank
        found.append(Result(name, {"batch": 1, "axes": rank}, False, route, machine, rows))
        results.save(found, args.json)
        print(results.table(found[-1]), flush=True)
