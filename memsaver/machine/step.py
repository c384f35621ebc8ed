"""A graph together with what ties it to the user's program: names, lines and a fingerprint."""

import hashlib
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from memsaver.core.graph import Graph
from memsaver.core.loops import LoopCandidate
from memsaver.machine.allocator import Allocator
from memsaver.machine.splittable import Splittable

METRIC, OPTIMIZER = "metric ", "optimizer "  # how the `Place.layer` of each starts


@dataclass(frozen=True)
class Place:
    """Where a node comes from."""

    layer: str = ""  # its path; or a loss, a metric or an optimizer
    source: str = ""  # file and line


@dataclass(frozen=True)
class Step:
    """What one device runs.

    `landmarks` maps the nodes that a saved plan lists to what each computes. The other nodes
    (constants, views, scalars) differ between traces of one program, and are filled in again.
    """

    graph: Graph
    names: Sequence[Hashable]
    landmarks: dict[int, str]
    locate: Callable[[int], Place] = lambda node: Place()
    kinds: Sequence[str] = ()  # the type of each op
    per_example: Callable[[], Collection[int]] = frozenset  # the values that grow with the batch
    device: str = ""
    is_device_here: bool = True  # or else the step was traced on another kind of device
    resident_bytes: int = 0  # weights, optimizer state and inputs
    allocator: Allocator = field(default_factory=Allocator)
    # What the backend offers to transform.
    loops: tuple[LoopCandidate, ...] = ()
    splittable: Callable[[], Splittable] | None = None  # worked out once, if it is asked for
    inner_steps: tuple[int, ...] = ()  # nodes that call a whole forward and backward pass
    has_checkpointed_loops: bool = False  # so it saves memory even with no schedule

    def fingerprint(self) -> str:
        """A hash of the landmarks and the edges between them. It ignores names."""
        graph, number = self.graph, {node: i for i, node in enumerate(self.landmarks)}
        digest = hashlib.sha256()
        for node, computes in self.landmarks.items():
            producers = (graph.producer[graph.buffer[v]] for v in graph.nodes[node].inputs)
            digest.update(f"{computes}{[number[p] for p in producers if p in number]}\n".encode())
        return digest.hexdigest()


def source_line(path: str, line: int) -> str:
    """For a `Place`. Jupyter gives each cell a file with a meaningless number for a name."""
    file = PurePath(path)
    return f"{'<cell>' if file.parent.name.startswith('ipykernel_') else file.name}:{line}"
