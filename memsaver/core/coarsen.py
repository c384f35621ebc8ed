"""Shrinks a graph for the search, and expands the search's schedules to the full graph.

Most ops of a real step are constants, views and arithmetic on a few numbers. They hardly affect the
peak, so they are removed, and only the ordering that they imply is kept. An op that only
post-processes another's output (a bias, an activation function, a sum) is merged into that op.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from memsaver.core.graph import Fused, Graph, Node, Reason, Schedule, Value
from memsaver.core.simulator import simulate

_SMALL_SHARE = 0.003  # all "small" values together take at most this share of the plain peak
_MOST_INHERITED = 8  # a small node that follows more kept nodes is kept too, or edges multiply
_FEWEST_TO_JOIN = 64  # a graph with fewer nodes keeps its small values, and no nodes are merged


@dataclass(frozen=True)
class Coarse:
    """A shrunken `graph`, with no views or small values, and its mapping to the full graph `fine`.

    Node `i` of `graph` stands for the nodes `members[i]` of `fine`.
    """

    fine: Graph
    graph: Graph
    members: list[list[int]]
    left_out_bytes: int  # the most that small values take together in the plain order

    def expand(self, schedule: Schedule) -> Schedule:
        """Turn a schedule of `graph` into a schedule of `fine`."""
        groups = schedule[self.graph.fixed_count :]
        nodes = [node for group in groups for node in self.members[group]]
        return _with_late_writes(self.fine, complete(self.fine, nodes))


def _with_late_writes(graph: Graph, schedule: Schedule) -> Schedule:
    """Delay the variable writes that run before a reader of the old value, if that lowers the peak.

    Such a write has to copy the variable. The search does not see variables, so it may put a
    recomputed reader after the write.
    """
    last_run = {node: position for position, node in enumerate(schedule)}
    late = {
        write
        for borrowed in graph.borrowed
        if (write := borrowed.written_by) is not None
        and any(last_run[reader] > last_run[write] for reader in graph.readers_of(borrowed))
    }
    if not late:
        return schedule
    for index, earlier in enumerate(graph.predecessors):
        if not late.isdisjoint(earlier):
            late.add(index)
    rest = schedule[graph.fixed_count :]
    delayed = complete(graph, sorted(rest, key=late.__contains__))
    return min(schedule, delayed, key=lambda order: simulate(graph, order).peak_bytes)


def complete(graph: Graph, partial: Iterable[int]) -> Schedule:
    """Return a full schedule, with each node that `partial` lacks just before its first consumer.

    `partial` leaves out the first runs of the graph's first `fixed_count` nodes, which are put in
    front. A missing node that nothing needs goes last. A view is recomputed whenever its buffer has
    been, and a fused node is recomputed for each run of its reader.
    """
    schedule = list(range(graph.fixed_count))
    last_run = schedule + [-1] * (len(graph.nodes) - graph.fixed_count)
    feeders = _feeders_of_fused_nodes(graph)

    def lacking(node: int) -> list[int]:
        found = [before for before in graph.predecessors[node] if last_run[before] < 0]
        for value in graph.nodes[node].inputs:
            view, owner = graph.producer[value], graph.producer[graph.buffer[value]]
            if last_run[view] < last_run[owner] or (
                view in feeders and last_run[view] < last_run[node]
            ):
                found.append(view)
        if found or node not in feeders:
            return found
        has_new_input = any(last_run[p] >= last_run[node] for p in graph.predecessors[node])
        return [] if has_new_input else feeders[node]

    def run(node: int) -> None:
        pending = [(node, len(schedule))]
        while pending:
            top, asked_at = pending[-1]
            if last_run[top] >= asked_at:
                pending.pop()
            elif needed := lacking(top):
                pending += [(before, len(schedule)) for before in reversed(needed)]
            else:
                last_run[top] = len(schedule)
                schedule.append(top)

    for node in partial:
        run(node)
    for node in graph.plain:
        if last_run[node] < 0:
            run(node)
    return tuple(schedule)


def _feeders_of_fused_nodes(graph: Graph) -> dict[int, list[int]]:
    """Map each fused node that can be recomputed to the producers to recompute along with it."""
    found: dict[int, list[int]] = {}
    for index, node in enumerate(graph.nodes):
        if node.fused and not node.kept_because:
            producers = [graph.producer[value] for value in node.inputs]
            if node.fused is Fused.FROM_ANY_INPUTS:
                found[index] = []
            elif repeatable := [p for p in producers if not graph.nodes[p].kept_because]:
                found[index] = [max(repeatable, key=graph.output_bytes.__getitem__)]
    return found


def coarsen(fine: Graph, plain_peak_bytes: int, *, keep_nodes: bool = False) -> Coarse:
    """Shrink the graph for the search, as the module's docstring describes.

    With `keep_nodes`, only views and nodes that touch no memory are removed, and none are merged.
    """
    is_tiny = keep_nodes or len(fine.nodes) < _FEWEST_TO_JOIN
    small = 0 if is_tiny else small_bytes(fine, plain_peak_bytes)
    nodes = _without_small_nodes(fine, small)
    results = {fine.buffer[v] for v in fine.results if fine.values[fine.buffer[v]].bytes > small}
    members = {index: [index] for index in nodes}
    if not is_tiny:
        _join_followers(fine, nodes, members, results)

    group_of = {node: g for g, group in enumerate(members.values()) for node in group}
    outputs = [value for node in nodes.values() for value in node.outputs]
    number = {value: index for index, value in enumerate(outputs)}

    def renumbered(node: Node) -> Node:
        return replace(
            node,
            inputs=tuple(number[v] for v in node.inputs),
            outputs=tuple(number[v] for v in node.outputs),
            overwrites=tuple(number[v] for v in node.overwrites),
            after=tuple(sorted({group_of[before] for before in node.after})),
        )

    graph = Graph(
        nodes=tuple(renumbered(node) for node in nodes.values()),
        values=tuple(Value(fine.values[value].bytes) for value in outputs),
        results=tuple(sorted(number[value] for value in results)),
        fixed_count=sum(index < fine.fixed_count for index in nodes),
    )
    return Coarse(fine, graph, list(members.values()), _peak_of_small_values(fine, small))


def _peak_of_small_values(fine: Graph, small: int) -> int:
    if not small:
        return 0
    only_small = Graph(
        tuple(Node(node.inputs, node.outputs, 0) for node in fine.nodes),
        tuple(value if value.bytes <= small else Value(0) for value in fine.values),
        fine.results,
    )
    return simulate(only_small, fine.plain).peak_bytes


def small_bytes(graph: Graph, plain_peak_bytes: int) -> int:
    """Return the size up to which a value is too small to plan for.

    All values up to that size together take at most `_SMALL_SHARE` of the plain peak.
    """
    limit = total = 0
    for size, count in sorted(Counter(value.bytes for value in graph.values).items()):
        total += size * count
        if total > _SMALL_SHARE * plain_peak_bytes:
            break
        limit = size
    return limit


def _without_small_nodes(fine: Graph, small: int) -> dict[int, Node]:
    """Return the nodes that allocate or read a large buffer, by their index in `fine`.

    A buffer is large if it has more than `small` bytes. The returned nodes list only large values,
    with each view replaced by its buffer. The ordering that a removed node implied moves into the
    `after` of later nodes.
    """

    def large(values: tuple[int, ...]) -> tuple[int, ...]:
        buffers = dict.fromkeys(fine.buffer[value] for value in values)
        return tuple(buffer for buffer in buffers if fine.values[buffer].bytes > small)

    nodes: dict[int, Node] = {}
    stands_after: list[set[int]] = []  # for each node, the remaining nodes that it is or follows
    for index, node in enumerate(fine.nodes):
        inputs = large(node.inputs)
        outputs = tuple(v for v in node.outputs if fine.values[v].bytes > small)
        after = set().union(*(stands_after[before] for before in fine.predecessors[index]))
        if node.kept_because:  # if a view cannot be recomputed, its buffer must not be either
            for buffer in set(large(node.outputs)) - set(outputs):
                owner = nodes[fine.producer[buffer]]
                reason = owner.kept_because or node.kept_because
                nodes[fine.producer[buffer]] = replace(owner, kept_because=reason)
        matters = outputs or node.scratch_bytes > small or (inputs and not fine.is_view[index])
        if not matters and len(after) <= _MOST_INHERITED:
            stands_after.append(after)
            continue
        stands_after.append({index})
        nodes[index] = replace(
            node,
            inputs=inputs,
            outputs=outputs,
            after=tuple(after - {fine.producer[value] for value in inputs}),
            overwrites=large(node.overwrites),
        )
    return nodes


def _join_followers(
    fine: Graph, nodes: dict[int, Node], members: dict[int, list[int]], results: set[int]
) -> None:
    """Merge followers into the nodes that feed them, changing `nodes` and `members` in place.

    A follower, such as an activation function, has one large input, is that input's only reader,
    and has outputs no larger than that input. Keeping the input is then never better than keeping
    the follower's outputs, so the search can treat the two nodes as one.

    They stay apart if the input is a result, a checkpoint that the user chose, or one of several
    outputs; if the follower has to wait for a further node; or if only one of the two is in the
    backward pass, in a given block or among the fixed nodes.
    """
    readers = Counter(value for node in nodes.values() for value in node.inputs)
    leader = {index: index for index in nodes}
    for index, node in list(nodes.items()):
        if len(node.inputs) != 1 or readers[between := node.inputs[0]] != 1 or between in results:
            continue
        head = leader[fine.producer[between]]
        first = nodes[head]
        size = fine.values[between].bytes
        output_bytes = sum(fine.values[value].bytes for value in node.outputs)
        implied = {head, *(leader[n] for n in first.after)}
        implied.update(leader[fine.producer[value]] for value in first.inputs)
        if (
            first.outputs != (between,)
            or output_bytes > size
            or not implied.issuperset(leader[n] for n in node.after)
            or (first.backward, first.blocks) != (node.backward, node.blocks)
            or (head < fine.fixed_count) != (index < fine.fixed_count)
            or first.kept_because is Reason.REQUESTED
        ):
            continue
        first_need = size + first.scratch_bytes
        own_need = output_bytes + node.scratch_bytes + (0 if node.overwrites else size)
        nodes[head] = replace(
            first,
            outputs=node.outputs,
            seconds=first.seconds + node.seconds,
            scratch_bytes=max(first_need, own_need) - output_bytes,
            kept_because=first.kept_because or node.kept_because,
            expensive=first.expensive or node.expensive,
        )
        leader[index] = head
        members[head] += members.pop(index)
        del nodes[index]
