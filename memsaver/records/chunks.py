"""Describes the loops over chunks of a split, for a report."""

from collections import defaultdict
from collections.abc import Sequence

from memsaver.core.graph import Reason
from memsaver.machine.arrays import ArrayType
from memsaver.machine.cuts import Cut
from memsaver.machine.splittable import Splittable
from memsaver.machine.step import Step
from memsaver.records.summary import Chunked, name_and_line
from memsaver.search.chunk_loop import Loop
from memsaver.search.split import Chunking, Split, loops_of


def describe_cut(loop: Loop, chunking: Chunking, value: int) -> tuple[str, tuple[int, ...]]:
    """Say how a loop cuts a value, as in "8 along axis 1", and return the shape of a chunk too."""
    splittable, cut = loop.splittable, loop.made_as(value)
    shape, count = [*map(splittable.planned, splittable.shapes[value])], loop.chunks(chunking.chunk)
    if not isinstance(cut, Cut):
        return str(count), tuple(shape)
    if cut.strips:
        tile, axes = loop.tile(chunking.chunk), sorted({s.axis for s in cut.strips if s})
        for axis in axes:
            own = cut._replace(
                strips=tuple(s if s and s.axis == axis else None for s in cut.strips)
            )
            shape[axis] = round(shape[axis] * tile.share(splittable, value, own))
        counts, named = (
            " x ".join(str(grid.tiles) for grid in tile.grids),
            ", ".join(map(str, axes)),
        )
        if count == 1:
            return "1, as it fits whole", tuple(shape)
        return f"{counts} tiles along {'axes' if axes[1:] else 'axis'} {named}", tuple(shape)
    length = splittable.planned(cut.window.length if cut.window else loop.extent)
    shape[cut.axis] = shape[cut.axis] * min(chunking.chunk, length) // length
    return f"{count} along axis {cut.axis}", tuple(shape)


def loops_in(step: Step, split: Split | None) -> list[Loop]:
    return loops_of(step.splittable(), split).loops if split and step.splittable else []


def describe_loops(step: Step, split: Split | None) -> list[Chunked]:
    pairs = zip(loops_in(step, split), split.chunkings if split else (), strict=False)
    return [_described(step, loop, chunking) for loop, chunking in pairs]


def by_node(step: Step, loops: Sequence[Loop]) -> dict[int, int]:
    """Return the index of the loop that each node of a split step is, going by its outputs."""
    waiting = defaultdict(list)
    for at, loop in enumerate(loops):
        waiting[tuple(loop.splittable.elements[value] for value in loop.outputs)].append(at)
    found = {}
    for index, node in enumerate(step.graph.nodes):
        if node.kept_because is Reason.CHUNKED:
            sizes = tuple(kind.elements for kind in map(step.type_of, node.outputs) if kind)
            if waiting[sizes]:
                found[index] = waiting[sizes].pop(0)
    return found


def type_in(step: Step, splittable: Splittable, value: int) -> ArrayType:
    """Return the type of a value of `splittable`, whose numbers may not be those of the step."""
    index = splittable.graph.producer[value]
    made = step.graph.nodes[splittable.origin(index)].outputs
    own = step.type_of(made[min(splittable.graph.nodes[index].outputs.index(value), len(made) - 1)])
    shape = tuple(map(splittable.planned, splittable.shapes[value]))
    return ArrayType(shape, own.dtype if own else "")


def _described(step: Step, loop: Loop, chunking: Chunking) -> Chunked:
    splittable, graph = loop.splittable, loop.splittable.graph
    made = [value for index in loop.axis_splits for value in graph.nodes[index].outputs]
    cut = [value for value in made if isinstance(loop.made_as(value), Cut)]
    # Of two tensors of one size, that with more axes shows the user's own: the other is flattened.
    value = max(cut or made, key=lambda v: (splittable.whole_bytes(v), len(splittable.shapes[v])))
    node = splittable.origin(graph.producer[value])
    working = [index for index in loop.axis_splits if graph.output_bytes[index]] or [
        *loop.axis_splits
    ]
    forward = [index for index in working if not graph.nodes[index].backward] or working[::-1]
    first, last = (name_and_line(step, splittable.origin(forward[at]))[0] for at in (0, -1))
    whole = type_in(step, splittable, value)
    along, shape = describe_cut(loop, chunking, value)
    return Chunked(
        name=str(step.names[node]),
        layer=_span(first, last, name_and_line(step, node)[0]),
        source=step.locate(node).source,
        ops=len(loop.axis_splits),
        chunks=loop.chunks(chunking.chunk),
        bytes=splittable.whole_bytes(value),
        tensor=str(whole),
        cut=along,
        chunk=str(whole._replace(shape=shape)),
    )


def _span(first: str, last: str, largest: str) -> str:
    """Name a loop by its first and its last layer, and by the one with its largest tensor."""
    op, _, home = first.partition(" in ")
    start = op if home and last.endswith(f" in {home}") else first
    span = first if first == last else f"{start} to {last}"
    return span if largest in (first, last) else f"{span}, largest at {largest}"
