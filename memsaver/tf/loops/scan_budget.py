"""Chooses the layout of checkpoints for one `scan`, given its budget."""

import dataclasses

import tensorflow as tf

from memsaver.core.errors import over_budget
from memsaver.core.graph import Graph, Node, Value
from memsaver.core.loops import LoopCandidate
from memsaver.core.simulator import simulate
from memsaver.core.units import Budget, Share, format_bytes
from memsaver.planning.budget import PlainPeak, budget_in_bytes
from memsaver.search import loop_spacing
from memsaver.search.loop_spacing import Layout
from memsaver.tf.analysis import devices
from memsaver.tf.analysis.pricing import Pricing
from memsaver.tf.analysis.shapes import Shapes
from memsaver.tf.graph.while_op import MAXIMUM
from memsaver.tf.loops.pairs import Pair
from memsaver.tf.loops.twins import OVERLAPPING_STEPS
from memsaver.tf.runtime import bfc

_LONG = 1024  # a loop of unknown length is laid out as if it had this many iterations


def layout(budget: Budget | None, pair: Pair) -> Layout | None:
    """Return the layout of the loop's checkpoints, or `None` if the loop should get none.

    It gets none if the plain loop is known to fit the budget or, without a budget, if checkpoints
    are not worthwhile. Raises `BudgetError` if no layout fits, and `ValueError` if the budget needs
    a length or a size that is unknown while tracing.
    """
    loop = pair.refill.loop.op
    has_length = tf.get_static_value(loop.inputs[MAXIMUM]) is not None
    sizes = dataclasses.replace(pair.sizes, is_held_by_caller=True)
    if not has_length:  # leave out what every iteration stores: no budget covers it at any length
        sizes = dataclasses.replace(sizes, iterations=_LONG, stored_bytes=0)
    pair = dataclasses.replace(pair, sizes=sizes)
    if budget is None:
        simple = loop_spacing.square_root(sizes)
        return simple if loop_spacing.is_worthwhile(simple, sizes) else None

    _check_sizes_are_known(budget, pair, has_length)
    graph, candidate = _core_graph(pair)
    working_bytes = simulate(graph, graph.plain).peak_bytes - sizes.all_plain_bytes
    waste_bytes = bfc.most_lost_at_region_ends(sizes.carry_bytes, working_bytes)

    def peak_with(layout: Layout | None) -> int:
        laid_out = loop_spacing.checkpointed(graph, [candidate], iter([layout]))
        return simulate(laid_out, laid_out.plain).peak_bytes + waste_bytes

    plain_bytes = peak_with(None)
    device = devices.device_of(loop.device, devices.default_device())
    budget_bytes = budget_in_bytes(
        budget, lambda: PlainPeak(*[plain_bytes] * 3), lambda: devices.free_bytes(device)
    )
    if has_length and plain_bytes <= budget_bytes:
        return None
    room_bytes = budget_bytes - (plain_bytes - sizes.all_plain_bytes)
    found = loop_spacing.within(sizes, room_bytes, at_any_length=not has_length)
    if (peak_bytes := peak_with(found)) <= budget_bytes:
        return found
    lowest = min(peak_bytes, plain_bytes) if has_length else peak_bytes
    stored = pair.sizes.iterations * pair.sizes.stored_bytes
    cause = (
        f"with a carry of {format_bytes(pair.sizes.carry_bytes)} and "
        f"{format_bytes(stored)} of values that cannot be recomputed"
    )
    figures = budget_bytes, lowest, plain_bytes
    raise over_budget(*figures, cause=cause, terms=" for scan()", smaller="a smaller carry")


def _check_sizes_are_known(budget: Budget, pair: Pair, has_length: bool) -> None:
    if isinstance(budget, Share):
        if not has_length:
            raise ValueError(
                f"scan() cannot take budget={budget.fraction} as a share, because the length of "
                'xs is unknown while tracing. Pass a size, such as "200MiB".'
            )
    elif pair.refill.has_unknown_sizes:
        raise ValueError(
            "scan() cannot hold a budget in bytes, because a size in its step is unknown while "
            "tracing. Fix the shapes with tf.ensure_shape, or pass a share such as 0.1."
        )


def _core_graph(pair: Pair) -> tuple[Graph, LoopCandidate]:
    """Return a core graph with a node for each loop of the pair, and the pair's `LoopCandidate`.

    The loops are in separate functions, so no extracted step contains both.
    """
    forward, backward = pair.refill.loop, pair.backward
    outside = Shapes([])  # the gradient loop's graph is unfinished; its static shapes will do
    device = devices.device_of(forward.op.device, devices.default_device())
    pricing = Pricing(devices.target_of(device))
    runs = (
        pricing.of_run(forward.body, pair.shapes.inside(forward.op, forward.body)),
        pricing.of_run(backward.body, outside.inside(backward.op, backward.body)),
    )
    in_flight_bytes = OVERLAPPING_STEPS * max(
        run.scratch_bytes + run.plain_extra_scratch_bytes for run in runs
    )
    gradient_bytes = sum(outside.bytes(backward.op.inputs[slot]) for slot in backward.changing)
    # The carry counts twice, as `init` stays alive beside the last carry. So do the gradients, as
    # the initial ones stay alive beside the current ones.
    sizes = (pair.sizes.all_plain_bytes, 2 * pair.sizes.carry_bytes, 2 * gradient_bytes)
    nodes = (
        Node((), (0, 1), 0, scratch_bytes=in_flight_bytes),
        Node((0, 1), (2,), 0, scratch_bytes=in_flight_bytes),
    )
    return Graph(nodes, tuple(map(Value, sizes))), LoopCandidate(0, 1, (0,), pair.sizes)
