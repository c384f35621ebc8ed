"""The compiled inner loop of the annealing, which edits a schedule at random and keeps or undoes.

Adding or removing a single op seldom helps, so each move includes the related edits. A
recomputation also recomputes inputs that are no longer alive, and a removal also removes or delays
the ops that fed it. A *run* is one execution of a node in the schedule.
"""

import math

import numpy as np

from memsaver.search.compiling import int64
from memsaver.search.slots import (
    EMPTY,
    MOST_EDITS,
    WRITE,
    Slots,
    called_from_python,
    commit,
    compiled,
    edit,
    inlined,
    next_event,
    peaks,
    undo,
)

_NEVER = 1 << 40  # stands for "no such slot", and is later than any real one
# What happens to a run when its first reader is removed or delayed: it stays where it is, moves to
# just before its next reader if it is a recomputation, or moves there in any case.
_STAYS, _FOLLOWS_IF_COPY, _FOLLOWS = range(3)


@called_from_python
def run_moves(
    s: Slots,
    chain: np.ndarray,
    count: int,
    temperature: float,
    price: float,
    wall_bytes: float,
    wall_seconds: float,
) -> None:
    """Try `count` moves to lower `seconds + price * log(soft peak)`, by the Metropolis rule.

    `wall_bytes` and `wall_seconds` are hard limits: no move may cross one, or go further past it.
    `chain` is working space, with a column for each node that one move may recompute.
    """
    totals = s.totals[0]
    peak, soft_peak = peaks(s)
    for _ in range(count):
        seconds = totals.seconds
        if _move(s, chain) and totals.seconds <= max(wall_seconds, seconds):
            new_peak, new_soft_peak = peaks(s)
            rise = totals.seconds - seconds + price * math.log(new_soft_peak / soft_peak)
            # An overflow in the soft peak makes `rise` infinite or NaN, and so is refused.
            if new_peak <= max(wall_bytes, peak) and (
                rise <= 0 or rise < -temperature * math.log(_uniform(s))
            ):
                peak, soft_peak = new_peak, new_soft_peak
                commit(s)
                continue
        undo(s)
        totals.seconds = seconds


@inlined
def _move(s: Slots, chain: np.ndarray) -> bool:
    """Make one random move, and return whether it is valid. The caller undoes an invalid one."""
    index = _below(s, len(s.nodes) - 1)
    node = s.nodes[index]
    run = _below(s, int64(node.runs))
    slot = _slot_of_run(s, index, run)
    if slot < s.totals[0].first_free:
        return False
    choice = _uniform(s)
    if run and node.runs > node.fewest and choice < 0.45:
        edit(s, index, slot, -1)
        _tidy(s, _FOLLOWS_IF_COPY if choice < 0.35 else _STAYS)
        return True
    if choice > 0.7:
        return _shift(s, index, slot)
    return _recompute_input(s, index, slot, chain)


@inlined
def _shift(s: Slots, index: int, slot: int) -> bool:
    """Run a node earlier or later, between its inputs and its first reader."""
    node = s.nodes[index]
    low = s.totals[0].first_free
    for edge in range(node.first_edge, node.first_output):
        low = max(low, _written_at(s, int64(s.edges[edge].value), slot) + 1)
    high = min(_first_read(s, index, slot), s.totals[0].end_free) - 1
    choice = _uniform(s)
    if choice < 0.25:
        target = low
        while target < slot and s.slots[target].node != EMPTY:
            target += 1
    elif choice < 0.5:
        target = _free_slot(s, high)
    elif choice < 0.75:
        target = _free_slot(s, slot - int((slot - low + 1) ** _uniform(s)))
    else:
        target = _free_slot(s, slot + int((high - slot + 1) ** _uniform(s)))
    if target < low or target > high or target == slot:
        return False
    edit(s, index, slot, -1)
    edit(s, index, target, 1)
    _tidy(s, _FOLLOWS if target > slot and _uniform(s) < 0.5 else _STAYS)
    return True


@inlined
def _recompute_input(s: Slots, index: int, slot: int, chain: np.ndarray) -> bool:
    """Recompute one input of the node at `slot`, so that it is freed after its previous use."""
    node = s.nodes[index]
    if node.first_edge == node.first_output:
        return False
    edge = node.first_edge + _below(s, int64(node.first_output - node.first_edge))
    value = int64(s.edges[edge].value)
    if not _may_recompute(s, value):
        return False
    last_used = s.events[next_event(s, value, slot * 4) - 1] >> 2
    length = _choose_chain(s, s.values[value].producer, slot, chain)
    replaces_next_run = _uniform(s) < 0.6
    target = slot
    if _uniform(s) < 0.1:
        target -= _below(s, slot - last_used)
    for link in range(length - 1, -1, -1):
        copied = chain[2, link]
        target = _free_slot(s, target - 1)
        if target < _slot_of_run(s, copied, 0) or (link == length - 1 and target < last_used):
            return False
        edit(s, copied, target, 1)
        later = _next_run(s, copied, target)
        if replaces_next_run and later != _NEVER:
            edit(s, copied, later, -1)
    _retire(s, value, int64(last_used), _NEVER, _STAYS)
    _tidy(s, _STAYS)
    return True


@inlined
def _choose_chain(s: Slots, root: int, slot: int, chain: np.ndarray) -> int:
    """Choose the nodes to recompute for `root`, write them to `chain[2]`, and return their count.

    They are the root and some ancestors whose outputs are already freed at `slot`, in running
    order. A freed input that is not chosen has to stay alive until `slot`. Rows 0 and 1 of `chain`
    are the stack of the depth-first walk.
    """
    most = chain.shape[1] if _uniform(s) < 0.3 else 1 + _below(s, 8)
    boldness = 1.0 if _uniform(s) < 0.6 else 0.7
    chain[0, 0], chain[1, 0] = root, s.nodes[root].first_edge
    depth, length = 1, 0
    while depth:
        top, edge = chain[0, depth - 1], chain[1, depth - 1]
        if edge == s.nodes[top].first_output:
            chain[2, length] = top
            length += 1
            depth -= 1
            continue
        chain[1, depth - 1] += 1
        value = int64(s.edges[edge].value)
        if depth + length == most or not _may_recompute(s, value) or _uniform(s) > boldness:
            continue
        at = next_event(s, value, slot * 4)
        wanted = at == s.values[value].end_event or s.events[at] & WRITE != 0
        producer = s.values[value].producer
        for link in range(length):
            wanted &= chain[2, link] != producer
        if wanted:
            chain[0, depth], chain[1, depth] = producer, s.nodes[producer].first_edge
            depth += 1
    return length


@compiled
def _tidy(s: Slots, follow: int) -> None:
    """Remove or delay the runs that fed each removed one, and so on up the graph."""
    at = 0
    while at < s.totals[0].edits:
        if s.edits[at, 2] < 0:
            node, slot = s.nodes[s.edits[at, 0]], int64(s.edits[at, 1])
            for edge in range(node.first_edge, node.first_output):
                _retire(s, int64(s.edges[edge].value), slot, slot, follow)
        at += 1


@compiled
def _retire(s: Slots, value: int, held_at: int, lost_read: int, follow: int) -> None:
    """Remove the run that made the copy of `value` alive at `held_at`, if nothing reads it.

    If it is still read, but only after the slot `lost_read`, it is delayed as `follow` says.
    """
    if not s.values[value].bytes or s.totals[0].edits + 2 > MOST_EDITS:
        return
    slot = _written_at(s, value, held_at + 1)
    if slot < s.totals[0].first_free:
        return
    index = s.values[value].producer
    node = s.nodes[index]
    first_read = _first_read(s, index, slot)
    if first_read == _NEVER:
        if node.runs > node.fewest:
            edit(s, index, slot, -1)
    elif first_read > lost_read and follow != _STAYS:
        target = _free_slot(s, first_read - 1)
        if target > slot and (follow == _FOLLOWS or slot != _slot_of_run(s, index, 0)):
            edit(s, index, slot, -1)
            edit(s, index, target, 1)


@inlined
def _may_recompute(s: Slots, value: int) -> bool:
    producer = s.nodes[s.values[value].producer]
    return s.values[value].bytes > 0 and producer.runs < producer.most


@inlined
def _slot_of_run(s: Slots, index: int, run: int) -> int:
    at = s.values[s.edges[s.nodes[index].first_output].value].first_event
    while True:
        if s.events[at] & WRITE:
            if not run:
                return s.events[at] >> 2
            run -= 1
        at += 1


@inlined
def _next_run(s: Slots, index: int, slot: int) -> int:
    value = int64(s.edges[s.nodes[index].first_output].value)
    for at in range(next_event(s, value, slot * 4 + 4), s.values[value].end_event):
        if s.events[at] & WRITE:
            return s.events[at] >> 2
    return _NEVER


@inlined
def _written_at(s: Slots, value: int, slot: int) -> int:
    """Return the last slot before `slot` that writes the value, or -1 if none does."""
    for at in range(next_event(s, value, slot * 4) - 1, s.values[value].first_event - 1, -1):
        if s.events[at] & WRITE:
            return s.events[at] >> 2
    return -1


@inlined
def _first_read(s: Slots, index: int, slot: int) -> int:
    """Return the first slot that needs the run at `slot`, or `_NEVER` if none does.

    An ordering (`Node.after`) needs only a node's first run.
    """
    node, found = s.nodes[index], _NEVER
    for edge in range(node.first_output, node.end_edge):
        number = int64(s.edges[edge].value)
        value = s.values[number]
        at = next_event(s, number, slot * 4 + 4)
        is_read = at < value.end_event and not s.events[at] & WRITE
        if is_read and (value.bytes > 0 or at == value.first_event + 1):
            found = min(found, s.events[at] >> 2)
    return found


@inlined
def _free_slot(s: Slots, slot: int) -> int:
    """Return the last empty slot at or before `slot`, or -1 if there is none."""
    while slot >= s.totals[0].first_free:
        if s.slots[slot].node == EMPTY:
            return slot
        slot -= 1
    return -1


@inlined
def _uniform(s: Slots) -> float:
    """Return a random number in (0, 1).

    It uses xorshift on the search's own state, so every search gets the same numbers.
    """
    x = s.totals[0].random
    x ^= x << np.uint64(13)
    x ^= x >> np.uint64(7)
    x ^= x << np.uint64(17)
    s.totals[0].random = x
    return (int64(x >> np.uint64(12)) + 0.5) / 2.0**52


@inlined
def _below(s: Slots, limit: int) -> int:
    return int(_uniform(s) * limit)
