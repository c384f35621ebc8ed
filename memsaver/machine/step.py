"""A graph together with what ties it to the user's program: names, lines and a fingerprint."""

import hashlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from memsaver.core.graph import Graph, Reason
from memsaver.core.loops import LoopCandidate
from memsaver.core.simulator import Timeline
from memsaver.machine.arrays import ArrayType, Given
from memsaver.machine.runtime import Runtime
from memsaver.machine.splittable import Splittable

# An op is a landmark if an input or an output has more elements than this. The value is part of the
# format of saved plans: see `Step.landmarks`.
LANDMARK_ELEMENTS = 64
LOSS, METRIC, OPTIMIZER = "loss ", "metric ", "optimizer "  # how the `Place.layer` of each starts


@dataclass(frozen=True)
class Place:
    """Where in the user's model and source code a node comes from."""

    layer: str = ""  # the layer's path, or the name of a loss, a metric or an optimizer
    source: str = ""  # file and line, of the user's own code
    function: str = ""  # the one that has that line
    library_source: str = ""  # the line of a library that makes the op, if the user's calls one


@dataclass(frozen=True)
class Step:
    """The part of a training step that one device runs.

    `landmarks` maps each node that a saved plan lists to a description of what it computes. The
    other nodes (constants, views, scalars) differ between traces of one program, so they are filled
    in again when the plan is used.
    """

    graph: Graph
    names: Sequence[Hashable]
    landmarks: dict[int, str]
    locate: Callable[[int], Place] = lambda node: Place()
    kinds: Sequence[str] = ()  # the type of each op
    per_example: Callable[[], Collection[int]] = frozenset  # the values that grow with the batch
    type_of: Callable[[int], ArrayType | None] = lambda value: None
    given: Callable[[], Given] = Given
    # The bytes of results that are new values of inputs, and could have taken their buffers.
    donatable_bytes: Callable[[], int] = int
    device: str = ""
    # False if this machine lacks it, so that another kind of device was used to trace the step.
    is_device_here: bool = True
    resident_bytes: int = 0  # weights, optimizer state and inputs
    runtime: Runtime = field(default_factory=Runtime)
    # What the user could write in place of an op that cannot be recomputed, if the framework has
    # more to say than `planning.what_if` does.
    substitutes: Mapping[Reason, str] = field(default_factory=dict)
    # The candidates for transformations.
    loops: tuple[LoopCandidate, ...] = ()
    # Computed on the first call, and then cached.
    splittable: Callable[[], Splittable] | None = None
    inner_steps: tuple[int, ...] = ()  # nodes that call a whole forward and backward pass
    has_checkpointed_loops: bool = False  # if so, it saves memory even with no schedule

    def plain_timeline(self) -> Timeline:
        return self.runtime.plain_timeline(self.graph)

    def fingerprint(self) -> str:
        """Return a hash of the landmarks and the edges between them. It ignores names."""
        graph, number = self.graph, {node: i for i, node in enumerate(self.landmarks)}
        digest = hashlib.sha256()
        for node, computes in self.landmarks.items():
            producers = (graph.producer[graph.buffer[v]] for v in graph.nodes[node].inputs)
            digest.update(f"{computes}{[number[p] for p in producers if p in number]}\n".encode())
        return digest.hexdigest()


def source_line(path: str, line: int) -> str:
    """Return "file:line" without the folders, such as "model.py:42", for `Place.source`.

    A Jupyter cell gives "<cell>:42", since the name of its file is a meaningless number.
    """
    file = PurePath(path)
    return f"{'<cell>' if file.parent.name.startswith('ipykernel_') else file.name}:{line}"
