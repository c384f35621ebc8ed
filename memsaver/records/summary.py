"""The facts about a schedule that a report shows, as plain data that a saved plan holds too."""

from dataclasses import dataclass, field

from memsaver.core.graph import Reason
from memsaver.machine.step import Step


@dataclass(frozen=True)
class Held:
    """The tensors that one layer and source line hold at the peak.

    A `count` of 0 stands for the scratch memory of the op that runs at the peak.
    """

    name: str  # of the op that made the largest tensor
    layer: str
    source: str
    count: int
    bytes: int
    what: str = ""  # such as "activations" or "gradients"
    tensor: str = ""  # the dtype and the shape of the largest


@dataclass(frozen=True)
class Recomputed:
    """The extra runs of one type of op, and where it makes its largest tensor."""

    kind: str
    runs: int
    bytes: int
    overhead: float
    layer: str = ""
    source: str = ""
    tensor: str = ""


@dataclass(frozen=True)
class Kept:
    """The tensors held at the peak that could not be recomputed, all for the same reason."""

    reason: Reason
    name: str  # of the op that made the largest tensor
    source: str
    count: int
    bytes: int
    layer: str = ""
    tensor: str = ""


@dataclass(frozen=True)
class Chunked:
    """A loop over chunks, named after its op with the largest output.

    `bytes` is the size of that output without splitting.
    """

    name: str
    layer: str
    source: str
    ops: int
    chunks: int
    bytes: int
    tensor: str = ""  # that output's dtype and shape
    cut: str = ""  # how many chunks it is cut into, and along which axes
    chunk: str = ""  # the dtype and the shape of one of them


@dataclass(frozen=True)
class Whole:
    """An op that memsaver cannot split, and the largest tensor that stays whole because of it."""

    name: str
    kind: str
    source: str
    bytes: int
    layer: str = ""
    tensor: str = ""
    axis: int | None = None  # set if the op can be split, but not along this axis of the tensor
    is_chunked: bool = False  # if so, `bytes` are those of the tensor's smallest chunk


@dataclass(frozen=True)
class Remedy:
    """A change that the user could make to lower the peak, and the predicted peak and overhead."""

    change: str
    peak_bytes: int
    overhead: float
    option: str = field(default="", compare=False)  # how `memsaver.commands` makes the change


@dataclass(frozen=True)
class Curve:
    """Memory over the step, in slices of equal time. The plain step ends at time 1."""

    end: float
    bytes: list[int]  # the peak within each slice
    recomputing: list[bool]


@dataclass(frozen=True)
class Made:
    """The bytes that the outputs of one type of op hold at the plain peak."""

    kind: str
    bytes: int


@dataclass(frozen=True)
class Settings:
    """The training set-up that the `memsaver` command planned for, defaults included."""

    model: str
    batch: int
    inputs: str
    targets: str
    loss: str
    optimizer: str
    metrics: str
    precision: str
    xla: bool | None  # `None` for a model that is not of Keras
    device: str

    def __str__(self) -> str:
        names = ("inputs", "targets", "loss", "optimizer", "metrics", "precision")
        parts = [f"{name} {getattr(self, name)}" for name in names if getattr(self, name)]
        parts += [] if self.xla is None else [f"jit_compile={self.xla}"]
        opening = f"{self.model} at batch {self.batch} on {self.device}"
        return f"{opening}, with {', '.join(parts)}" if parts else opening


@dataclass(frozen=True)
class Summary:
    device: str
    resident_bytes: int
    results_bytes: int  # the gradients, or whatever else the step returns
    lower_bound_bytes: int
    peak_at: Held  # the op that runs at the peak, with what it allocates
    held_before: list[Held]
    held_after: list[Held]
    made_by: list[Made]
    recomputed: list[Recomputed]
    kept: list[Kept]
    before: Curve
    after: Curve
    settings: Settings | None = None
    chunked: tuple[Chunked, ...] = ()
    stays_whole: Whole | None = None
    inputs: tuple[str, ...] = ()  # the dtype and the shape of each array of the batch
    loops_can_shrink: bool = True  # whether checkpointing a loop would save memory, given the time


def name_and_line(step: Step, node: int, *, with_op: bool = False) -> tuple[str, str]:
    """Return what the user knows a node by, and their line: its layer, or else its op and function.

    `with_op` names the op in a layer too.
    """
    place, kind = step.locate(node), step.kinds[node] if step.kinds else ""
    if place.layer and not with_op:
        return place.layer, place.source
    home = place.layer or (place.function if place.function.isidentifier() else "")
    return " in ".join(dict.fromkeys(filter(None, (kind, home)))), place.source
