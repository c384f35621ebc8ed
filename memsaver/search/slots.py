"""Stores a schedule in mostly empty slots, so that an edit updates its peak in logarithmic time.

This is an incremental version of the simulator (after FastSA, Imanishi et al. 2023), and a test
checks that the two agree. Each value lists its *events*, the slots that write or read it, in order.
Its buffer is freed at each event that no read follows. A segment tree over the slots sums the
changes into the peak, and into a *soft peak*, `softness * log(sum(exp(bytes / softness)))`, which
also falls when just one of several equal peaks does.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from memsaver.core.graph import Graph
from memsaver.search.compiling import cached, int64, jit

# Nothing below allocates, and reference counts on the arrays would triple the time.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}
called_from_python = cached(nogil=True, **_OPTIONS)
compiled = jit(nogil=True, **_OPTIONS)
# Small functions are inlined, because passing `Slots` copies some sixty words, which takes longer
# than they do.
inlined = jit(forceinline=True, **_OPTIONS)

EMPTY = -1
MOST_RUNS = 24  # the most times that the search lets one node run
MOST_EDITS = 512  # the most edits in one move

# An event is `slot * 4 + kind`, so that at one slot the reads sort before the write.
READ, OVERWRITE, WRITE = 0, 1, 2
# The columns of the tree. Each row covers a range of slots, and counts bytes relative to what is
# held before that range.
NET, PEAK, EXP_NET, EXP_SUM = range(4)

_NODE = np.dtype(
    [(name, "i4") for name in ("first_edge", "first_output", "end_edge", "runs", "fewest", "most")]
    + [(name, "f8") for name in ("seconds", "output_bytes", "scratch_bytes", "reused_bytes")]
)
_EDGE = np.dtype([("value", "i4"), ("kind", "i4")])
_VALUE = np.dtype([("bytes", "f8"), ("first_event", "i8"), ("end_event", "i8"), ("producer", "i8")])
_SLOT = np.dtype([("freed_bytes", "f8"), ("node", "i4"), ("overwritable", "i2"), ("stale", "i2")])
_TOTALS = np.dtype(
    [(name, "f8") for name in ("seconds", "softness")]
    + [(name, "i8") for name in ("edits", "stale", "replaced", "first_free", "end_free")]
    + [("random", "u8")]
)


class Slots(NamedTuple):
    nodes: np.ndarray  # the last is a stand-in that reads the results
    edges: np.ndarray  # each node's inputs, then its outputs
    values: np.ndarray
    events: np.ndarray
    slots: np.ndarray
    tree: np.ndarray
    stale: np.ndarray  # slots that the tree does not reflect yet
    edits: np.ndarray  # (node, slot, +1 or -1) for each edit of the current move, for `undo`
    # The tree's rows as they were before the current move, for `undo`. Each ends with its index.
    replaced: np.ndarray
    totals: np.ndarray


def make_slots(graph: Graph, most_runs: list[int], fewest_runs: list[int]) -> Slots:
    """Build the tables for a graph that has no views. `load` then gives them a schedule."""
    # An ordering (`Node.after`) is modelled as a read of an empty value that the earlier node
    # writes.
    done = len(graph.values)
    sizes = [value.bytes for value in graph.values] + [0] * (len(graph.nodes) + 1)
    producers = [*graph.producer, *range(len(graph.nodes) + 1)]
    edges: list[tuple[int, int]] = []
    nodes = []
    awaited = {before for node in graph.nodes for before in node.after}
    for index, node in enumerate(graph.nodes):
        first = len(edges)
        edges += [(v, OVERWRITE if v in node.overwrites else READ) for v in node.inputs]
        edges += [(done + before, READ) for before in node.after]
        first_output = len(edges)
        edges += [(value, WRITE) for value in node.outputs]
        if index in awaited or not node.outputs:
            edges.append((done + index, WRITE))
        reused = min((sizes[value] for value in node.overwrites), default=0)
        counts = (first, first_output, len(edges), 0, fewest_runs[index], most_runs[index])
        nodes.append((*counts, node.seconds, graph.output_bytes[index], node.scratch_bytes, reused))
    first = len(edges)
    edges += [(value, READ) for value in graph.results]
    nodes.append((first, len(edges), len(edges), 0, 1, 1, 0, 0, 0, 0))

    node_table, edge_table = np.array(nodes, _NODE), np.array(edges, _EDGE)
    room = np.repeat(node_table["most"] + 1, node_table["end_edge"] - node_table["first_edge"])
    room = np.bincount(edge_table["value"], room, len(sizes)).astype(np.int64)
    values = np.zeros(len(sizes), _VALUE)
    values["bytes"], values["producer"] = sizes, producers
    values["first_event"] = np.cumsum(room) - room
    totals = np.zeros(1, _TOTALS)
    totals["random"] = 0x9E3779B97F4A7C15
    return Slots(
        nodes=node_table,
        edges=edge_table,
        values=values,
        events=np.zeros(room.sum(), np.int32),
        slots=np.zeros(0, _SLOT),
        tree=np.zeros((0, 4)),
        stale=np.zeros(0, np.int32),
        edits=np.zeros((MOST_EDITS, 3), np.int32),
        replaced=np.zeros((0, 5)),
        totals=totals,
    )


def load(s: Slots, schedule: np.ndarray, fixed_count: int, softness: float) -> Slots:
    """Spread a schedule evenly over the slots, so that there is room between any two nodes."""
    count = 1 << (3 * len(schedule) + 16).bit_length()
    if count != len(s.slots):
        s = s._replace(
            slots=np.zeros(count, _SLOT),
            tree=np.zeros((2 * count, 4)),
            stale=np.zeros(count, np.int32),
            replaced=np.zeros((2 * count, 5)),
        )
    places = (np.arange(1, len(schedule) + 1) * (count - 1)) // (len(schedule) + 1)
    s.slots.fill(0)
    s.slots["node"] = EMPTY
    s.nodes["runs"] = 0
    s.values["end_event"] = s.values["first_event"]
    totals = s.totals[0]
    totals["seconds"], totals["softness"], totals["stale"] = 0, softness, 0
    totals["first_free"] = places[fixed_count - 1] + 1 if fixed_count else 0
    totals["end_free"] = count - 1
    _fill(s, schedule.astype(np.int64), places)
    return s


def unload(s: Slots) -> np.ndarray:
    nodes = s.slots["node"][:-1]
    return nodes[nodes != EMPTY]


@called_from_python
def _fill(s: Slots, schedule: np.ndarray, places: np.ndarray) -> None:
    for step in range(len(schedule)):
        _edit(s, schedule[step], places[step], 1)
    _edit(s, len(s.nodes) - 1, len(s.slots) - 1, 1)
    for slot in range(len(s.slots)):
        _set_leaf(s, slot)
    for branch in range(len(s.slots) - 1, 0, -1):
        _set_branch(s.tree, branch)
    s.totals[0].stale = 0
    commit(s)


@inlined
def edit(s: Slots, node: int, slot: int, change: int) -> None:
    """Put a node in an empty slot (+1) or take it out of its slot (-1), and log that for `undo`."""
    totals = s.totals[0]
    s.edits[totals.edits, 0] = node
    s.edits[totals.edits, 1] = slot
    s.edits[totals.edits, 2] = change
    totals.edits += 1
    _edit(s, node, slot, change)


@inlined
def commit(s: Slots) -> None:
    """Keep the current move. `peaks` must have been called after its last edit."""
    s.totals[0].edits = s.totals[0].replaced = 0


@compiled
def undo(s: Slots) -> None:
    """Take back the current move. Most moves end so, and to restore the tree beats updating it."""
    totals = s.totals[0]
    for index in range(totals.edits - 1, -1, -1):
        node, slot, change = s.edits[index, 0], s.edits[index, 1], s.edits[index, 2]
        _edit(s, int64(node), int64(slot), -int64(change))
    for index in range(totals.stale):
        s.slots[s.stale[index]].stale = 0
    for index in range(totals.replaced):
        row = np.uint64(s.replaced[index, 4])
        for column in range(4):
            s.tree[row, column] = s.replaced[index, column]
    totals.edits = totals.stale = totals.replaced = 0


@inlined
def next_event(s: Slots, value: int, event: int) -> int:
    """Return where in `s.events` the value's first event at or after `event` is.

    If there is none, that is one past the value's last event.
    """
    low, high = s.values[value].first_event, s.values[value].end_event
    while low < high:
        middle = (low + high) >> 1
        if s.events[middle] < event:
            low = middle + 1
        else:
            high = middle
    return low


@compiled
def _edit(s: Slots, index: int, slot: int, change: int) -> None:
    node = s.nodes[index]
    node.runs += change
    s.totals[0].seconds += change * node.seconds
    s.slots[slot].node = index if change > 0 else EMPTY
    _touch(s, slot)
    for edge in range(node.first_edge, node.end_edge):
        value = s.values[s.edges[edge].value]
        event = slot * 4 + s.edges[edge].kind
        at = next_event(s, int64(s.edges[edge].value), event)
        if change > 0:
            for later in range(value.end_event, at, -1):
                s.events[later] = s.events[later - 1]
            s.events[at] = event
            value.end_event += 1
        if value.bytes:
            ends_life = at + 1 == value.end_event or s.events[at + 1] & WRITE != 0
            if ends_life:
                _free_at(s, event, value.bytes, change)
            if at > value.first_event and ends_life != (event & WRITE != 0):
                before = int64(s.events[at - 1])
                _free_at(s, before, value.bytes, -change if ends_life else change)
        if change < 0:
            value.end_event -= 1
            for later in range(at, value.end_event):
                s.events[later] = s.events[later + 1]


@inlined
def _free_at(s: Slots, event: int, size: float, change: int) -> None:
    slot = s.slots[event >> 2]
    slot.freed_bytes += change * size
    slot.overwritable += change * (event & OVERWRITE)
    _touch(s, event >> 2)


@inlined
def _touch(s: Slots, slot: int) -> None:
    if not s.slots[slot].stale:
        s.slots[slot].stale = 1
        s.stale[s.totals[0].stale] = slot
        s.totals[0].stale += 1


@compiled
def peaks(s: Slots) -> tuple[float, float]:
    """Bring the tree up to date, and return the peak and the soft peak. Call it once for a move."""
    count, stale, saved = s.totals[0].stale, s.stale, 0
    for index in range(count):  # an insertion sort, as few slots are stale
        slot = stale[index]
        saved = _save_row(s, slot + len(s.slots), saved)
        _set_leaf(s, int64(slot))
        while index and stale[index - 1] > slot + len(s.slots):
            stale[index] = stale[index - 1]
            index -= 1
        stale[index] = slot + len(s.slots)
    while count and stale[0] > 1:
        parents = 0
        for index in range(count):
            parent = stale[index] >> 1
            if not parents or stale[parents - 1] != parent:
                saved = _save_row(s, int64(parent), saved)
                _set_branch(s.tree, int64(parent))
                stale[parents] = parent
                parents += 1
        count = parents
    s.totals[0].stale, s.totals[0].replaced = 0, saved
    return s.tree[1, PEAK], s.totals[0].softness * math.log(s.tree[1, EXP_SUM])


@inlined
def _save_row(s: Slots, row: int, count: int) -> int:
    """Add a row of the tree to the `count` rows in `s.replaced`, and return their new count."""
    at = np.uint64(count)
    for column in range(4):
        s.replaced[at, column] = s.tree[np.uint64(row), column]
    s.replaced[at, 4] = row
    return count + 1


@inlined
def _set_leaf(s: Slots, index: int) -> None:
    slot, tree, leaf = s.slots[index], s.tree, len(s.slots) + index
    slot.stale = 0
    if slot.node == EMPTY:
        tree[leaf, NET], tree[leaf, PEAK] = 0.0, -math.inf
        tree[leaf, EXP_NET], tree[leaf, EXP_SUM] = 1.0, 0.0
        return
    node, softness = s.nodes[slot.node], s.totals[0].softness
    net = node.output_bytes - slot.freed_bytes
    peak = node.output_bytes + node.scratch_bytes - (node.reused_bytes if slot.overwritable else 0)
    tree[leaf, NET], tree[leaf, PEAK] = net, peak
    tree[leaf, EXP_NET] = math.exp(net / softness) if net else 1.0
    tree[leaf, EXP_SUM] = math.exp(peak / softness) if peak else 1.0


@inlined
def _set_branch(tree: np.ndarray, branch: int) -> None:
    left, right = np.uint64(2 * branch), np.uint64(2 * branch + 1)
    top = np.uint64(branch)
    tree[top, NET] = tree[left, NET] + tree[right, NET]
    tree[top, PEAK] = max(tree[left, PEAK], tree[left, NET] + tree[right, PEAK])
    tree[top, EXP_NET] = tree[left, EXP_NET] * tree[right, EXP_NET]
    tree[top, EXP_SUM] = tree[left, EXP_SUM] + tree[left, EXP_NET] * tree[right, EXP_SUM]
