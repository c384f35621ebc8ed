import math
import random
import statistics
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import memsaver
from memsaver.core.coarsen import complete
from memsaver.core.graph import Fused, Graph, Node, Value
from memsaver.core.order import low_peak_order
from memsaver.core.simulator import lower_bound_bytes, simulate
from memsaver.planning.digraph import read_digraph
from memsaver.search import moves, slots
from memsaver.search.chain import solve_chain
from memsaver.search.choose import Mode, choose_schedule
from memsaver.search.goal import Goal
from memsaver.tf.runtime.waits import Unorderable, find_waits
from tests.helpers.graphs import chain, fastest_within, replay, rich_graph, small_graph


def test_simulator_counts_views_overwrites_scratch_and_results():
    graph = Graph(
        nodes=(
            Node((), (0,), 1.0),
            Node((0,), (1,), 1.0),  # a view, which keeps value 0 alive
            Node((), (2,), 1.0, scratch_bytes=7),
            Node((1,), (3,), 1.0, overwrites=(1,)),
            Node((3,), (4,), 1.0),
        ),
        values=(Value(100), Value(0, view_of=0), Value(10), Value(100), Value(1)),
        results=(2,),
    )
    assert simulate(graph, graph.plain).held_bytes.tolist() == [100, 100, 117, 110, 111]


@pytest.mark.parametrize(
    ("schedule", "message"),
    [((1, 0, 2, 3), "before one that it depends on"), ((0, 1, 2), "exactly the nodes")],
)
def test_simulator_refuses_an_invalid_schedule(schedule, message):
    with pytest.raises(ValueError, match=message):
        simulate(read_digraph(chain(2)).graph, schedule)


@pytest.mark.parametrize("seed", range(20))
def test_incremental_peak_equals_the_simulators(seed):
    graph = rich_graph(seed, views=False)
    most = [1 if node.kept_because else 5 for node in graph.nodes]
    state = slots.make_slots(graph, most, [1] * len(most))
    schedule, chain_space = np.array(graph.plain), np.zeros((3, 48), np.int64)
    for _ in range(10):  # hot enough to take nearly every move
        state = slots.load(state, schedule, graph.fixed_count, softness=20_000)
        moves.run_moves(state, chain_space, 300, 5.0, 1.0, math.inf, math.inf)
        schedule = slots.unload(state)
        timeline = simulate(graph, tuple(schedule.tolist()))
        assert state.tree[1, slots.PEAK] == timeline.peak_bytes
        assert state.totals[0]["seconds"] == pytest.approx(timeline.seconds)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("mode", [Mode.AUTO, Mode.MEMORY, Mode.SPEED, Mode.CHOSEN])
def test_every_mode_gives_a_valid_schedule(mode, seed):
    graph = rich_graph(seed)
    timeline = simulate(graph, choose_schedule(graph, mode))
    assert timeline.peak_bytes >= lower_bound_bytes(graph)
    if mode in (Mode.AUTO, Mode.MEMORY):
        assert timeline.peak_bytes < simulate(graph, graph.plain).peak_bytes
        assert timeline.seconds <= (1.35 if mode is Mode.AUTO else 2) * graph.seconds


@pytest.mark.parametrize("seed", range(20))
def test_low_peak_order_runs_each_node_once_and_is_no_worse_than_plain(seed):
    graph = rich_graph(seed)
    order = low_peak_order(graph)
    assert sorted(order) == list(graph.plain)
    assert simulate(graph, order).peak_bytes <= simulate(graph, graph.plain).peak_bytes


@pytest.mark.parametrize("seed", range(10))
def test_any_order_that_obeys_the_waits_stays_within_the_peak(seed):
    graph = read_digraph(small_graph(seed)).graph
    schedule = choose_schedule(graph, Mode.MEMORY)
    timeline = simulate(graph, schedule)
    waits = find_waits(graph, schedule, timeline, timeline.peak_bytes, Unorderable())
    latest, runs = {}, []
    for step, node in enumerate(schedule):
        reads = tuple(latest[value] for value in graph.nodes[node].inputs)
        runs.append(Node(reads, (step,), 1.0, after=tuple(waits.get(step, ()))))
        latest[node] = step
    unrolled = Graph(tuple(runs), tuple(graph.values[node] for node in schedule))
    draw = random.Random(seed)
    for _ in range(100):
        order = []
        while len(order) < len(runs):
            ready = (s for s in unrolled.plain if set(unrolled.predecessors[s]) <= set(order))
            order.append(draw.choice([step for step in ready if step not in order]))
        assert simulate(unrolled, tuple(order)).peak_bytes <= timeline.peak_bytes


def excess_over_the_oracle(seeds):
    ratios = []
    for seed in seeds:
        graph = small_graph(seed)
        plain, _ = replay(graph, read_digraph(graph).names)
        budget = int(plain * random.Random(seed).uniform(0.6, 0.9))
        while (best := fastest_within(graph, budget)) is None:
            budget += 1
        peak, seconds = replay(graph, memsaver.plan(graph, budget=budget).schedule)
        assert peak <= budget
        assert seconds >= best - 1e-9
        ratios.append(seconds / best)
    return statistics.mean(ratios) - 1


def test_cost_is_within_a_percent_of_the_oracles():
    assert excess_over_the_oracle(range(20)) < 0.01


@pytest.mark.slow
def test_cost_is_within_a_percent_of_the_oracles_on_many_graphs():
    assert excess_over_the_oracle(range(20, 220)) < 0.01


@pytest.mark.parametrize("budget", [3, 4, 5, 7])
def test_chain_program_takes_the_binomial_number_of_steps(budget):
    digraph = chain(7)
    graph = read_digraph(digraph).graph
    timeline = simulate(graph, solve_chain(graph, Goal(budget), graph.plain))
    assert timeline.peak_bytes <= budget
    # Griewank and Walther's count for 8 states, with the chain's input as one more checkpoint.
    places = budget - 2
    repeats = next(r for r in range(9) if math.comb(places + r, r) >= 8)
    assert timeline.seconds == 7 + 8 * repeats - math.comb(places + repeats, places + 1)
    assert memsaver.plan(digraph, budget=budget).overhead == pytest.approx(
        fastest_within(digraph, budget) / 14 - 1
    )


@pytest.mark.parametrize("seed", range(5))
def test_chain_program_fits_an_uneven_chain(seed):
    digraph, draw = chain(30), random.Random(seed)
    for node in digraph:
        digraph.add_node(node, bytes=draw.randint(1, 9), seconds=draw.random())
    graph = read_digraph(digraph).graph
    schedule = solve_chain(graph, Goal(45), graph.plain)
    assert simulate(graph, schedule).peak_bytes <= 45
    assert max(Counter(schedule).values()) > 1


@pytest.mark.parametrize("partial", [[0, 1, 2, 2], [0, 1, 2, 1, 2], [0, 1, 2, 0, 1, 2]])
def test_a_folded_node_runs_on_a_new_input_for_each_run_of_its_reader(partial):
    folded = Node((0,), (1,), 1, fused=Fused.FROM_A_NEW_INPUT)
    nodes = (Node((), (0,), 1), folded, Node((1,), (2,), 1))
    assert complete(Graph(nodes, (Value(8),) * 3), partial) == (0, 1, 2, 0, 1, 2)


def test_no_extra_time_stays_none_after_a_transformation():
    graph = read_digraph(chain(12)).graph
    assert len(choose_schedule(graph, Mode.AUTO, None, 0.0, spent_overhead=0.1)) == len(graph.nodes)


@pytest.mark.parametrize("scratch_bytes, recomputes", [(10**4, True), (10**8, False)])
def test_nothing_is_recomputed_if_one_op_is_all_but_a_hundredth_of_the_peak(
    scratch_bytes, recomputes
):
    graph = read_digraph(chain(30)).graph
    graph = replace(graph, values=(Value(10**4),) * len(graph.values))
    graph = graph.with_nodes({30: replace(graph.nodes[30], scratch_bytes=scratch_bytes)})
    schedule = choose_schedule(graph, Mode.AUTO, None, 1000.0)
    assert (len(schedule) > len(graph.nodes)) == recomputes
