import random
from dataclasses import replace

import numpy as np
import pytest

from memsaver.core.simulator import lower_bound_bytes, simulate
from memsaver.machine.cuts import Cut
from memsaver.machine.labels import Combine
from memsaver.search.choose import Mode, choose_schedule
from memsaver.search.loop_costs import body_graph, outer_graph
from memsaver.search.regions import Regions
from memsaver.search.split import layout_for, loops_of, may_gain, schedule_body
from memsaver.search.splitting import choose_split
from memsaver.search.stoppers import what_stopped
from tests.helpers.array_programs import Program, random_program

MIB = 2**20


def language_head(batch=2, length=2048, words=4096, blocked=False):
    """Logits, their loss and both gradients, with the batch merged into the length and back."""
    p = Program()
    x, w = p.input(batch, length, 32), p.input(32, words)
    rows = p.reshape(x, batch * length, 32)
    logits = p.reshape(p.einsum("ac,cv->av", rows, w), batch, length, words)
    exp = p.each(np.exp, p.opaque(logits) if blocked else logits)
    total = p.reduce(exp, 2)
    p.backward = True
    d = p.reshape(p.each(np.divide, exp, total), batch * length, words)
    return p, [total, p.einsum("av,cv->ac", d, w), p.einsum("ac,av->cv", rows, d)]


def layers(depth, batch, width, *, wide=1, between=None):
    p = Program()
    x, saved = p.input(batch, 256, width), []
    for _ in range(depth):
        up, down = p.input(width, wide * width), p.input(wide * width, width)
        hidden = p.each(np.tanh, p.einsum("blc,ch->blh", x, up))
        saved.append((x, hidden, up, down))
        x = p.einsum("blh,hc->blc", hidden, down)
        x = between(p, x) if between else x
    p.backward, results = True, []
    for before, hidden, up, down in reversed(saved):
        x = between(p, x) if between else x
        d = p.each(np.multiply, p.einsum("blc,hc->blh", x, down), hidden)
        results += [p.einsum("blh,blc->hc", hidden, x), p.einsum("blc,blh->ch", before, d)]
        x = p.einsum("blh,ch->blc", d, up)
    return p, results


def centred(p, x):
    return p.each(np.subtract, x, p.reduce(p.reduce(x, 0), 1))


def choose(program, results, mode=Mode.AUTO, *limits):
    splittable = program.splittable(results)
    return splittable, choose_split(splittable.graph, splittable, mode, *limits)


def outcome(splittable, split, mode=Mode.AUTO, budget=None):
    """The peak and the time ratio, as a backend would come to them."""
    layout = loops_of(splittable, split)
    outer, places = outer_graph(splittable, layout)
    priced = {}
    for loop, chunking, place in zip(layout.loops, split.chunkings, places, strict=True):
        body = body_graph(loop, chunking.chunk)
        one = simulate(body, schedule_body(body, chunking))
        seconds = one.seconds * -(-loop.extent // chunking.chunk)
        priced[place] = replace(outer.nodes[place], scratch_bytes=one.peak_bytes, seconds=seconds)
    outer = outer.with_nodes(priced)
    spent = outer.seconds / splittable.graph.seconds - 1
    timeline = simulate(outer, choose_schedule(outer, mode, budget, None, spent))
    return timeline.peak_bytes, timeline.seconds / splittable.graph.seconds


def test_any_regions_of_random_programs_give_the_whole_results():
    looped = regrouped = recomputed = 0
    for seed in range(600):
        (program, results), draw = random_program(seed), random.Random(seed)
        splittable, least = program.splittable(results), draw.choice([1, 12, 30, 70])
        large = Regions(splittable, least).large
        picked = draw.sample(range(len(large)), min(len(large), 3))
        seeds = [(at, draw.randrange(len(splittable.shapes[large[at]]))) for at in picked]
        layout = layout_for(splittable, least, seeds)
        chunks = [draw.randint(1, loop.extent) for loop in layout.loops]
        pairs = zip(program.run(results, layout, chunks), program.run(results), strict=True)
        for got, want in pairs:
            np.testing.assert_allclose(got, want, atol=1e-8, err_msg=f"seed {seed}")
        outer = outer_graph(splittable, layout)[0]
        for graph in (outer, *map(body_graph, layout.loops, chunks)):
            simulate(graph, graph.plain)
        nodes = [index for loop in layout.loops for index in loop.axis_splits]
        cuts = [
            cut
            for loop in layout.loops
            for axis_split in loop.axis_splits.values()
            for cut in axis_split.inputs
        ]
        looped += bool(nodes)
        recomputed += len(set(nodes)) < len(nodes)
        regrouped += any(cut and cut.groups > 1 for cut in cuts)
    assert looped > 400 and recomputed > 20 and regrouped > 20


def test_logits_their_loss_and_both_gradients_share_one_loop_along_the_length():
    program, results = language_head()
    splittable, split = choose(program, results)
    (loop,) = loops_of(splittable, split).loops
    assert [loop.made_as(v) for v in results] == [Cut(1), Cut(0, groups=2), Combine.SUM]
    peak, ratio = outcome(splittable, split)
    assert peak < lower_bound_bytes(splittable.graph) / 12 and ratio <= 1.34


def test_of_two_axes_at_one_price_the_longer_is_cut(monkeypatch):
    program, results = language_head(batch=4)
    monkeypatch.setattr(Regions, "_score", lambda self, region, component: 0.0)
    regions = Regions(program.splittable(results), 4 * 2048 * 4096)
    regions.add_the_best()
    assert regions.found[0].extent == 2048


def test_a_size_that_is_unknown_is_the_extent_itself():
    batch, length = 2**61 - 1, 2**89 - 1
    program, results = language_head()
    sized = {2: batch, 2048: length}
    shapes = [tuple(sized.get(size, size) for size in shape) for shape in program.shapes]
    shapes = [(batch * length, *s[1:]) if s[0] == 4096 else s for s in shapes]
    unknown = {batch: 2, length: 2048}
    splittable = replace(program.splittable(results), shapes=shapes, unknown_sizes=unknown)
    split = choose_split(splittable.graph, splittable, Mode.AUTO)
    (loop,) = loops_of(splittable, split).loops
    assert (loop.extent, loop.made_as(results[1])) == (length, Cut(0, groups=batch))


def test_independent_examples_become_one_loop_that_recomputes_inside():
    program, results = layers(16, batch=8, width=64)
    for index, rule in program.rules.items():  # as attention does, let only the batch be cut
        inputs = tuple(tuple(None if k in ("l", -2) else k for k in each) for each in rule.inputs)
        outputs = tuple(tuple(None if k in ("l", -2) else k for k in e) for e in rule.outputs)
        program.rules[index] = replace(rule, inputs=inputs, outputs=outputs)
    splittable = program.splittable(results)
    split = choose_split(splittable.graph, splittable, Mode.MEMORY)
    (loop,) = loops_of(splittable, split).loops
    assert loop.extent == 8 and set(loop.outputs) == set(results)
    assert split.chunkings[0].body_overhead
    unsplit = simulate(splittable.graph, choose_schedule(splittable.graph, Mode.MEMORY))
    assert outcome(splittable, split, Mode.MEMORY)[0] < unsplit.peak_bytes


def test_statistics_of_the_batch_end_a_region():
    splittable, split = choose(*layers(3, batch=16, width=32, wide=64, between=centred))
    assert len(loops_of(splittable, split).loops) == 6  # forward and backward, three times
    peak, ratio = outcome(splittable, split)
    assert peak < 16 * MIB and ratio <= 1.45


def test_nothing_is_split_where_loops_would_hand_on_as_much_as_they_save():
    assert choose(*layers(4, batch=32, width=64, between=lambda p, x: p.opaque(x)))[1] is None


@pytest.mark.parametrize("budget", [8 * MIB, 40 * MIB, 100 * MIB])
def test_a_budget_gets_chunks_no_smaller_than_it_needs(budget):
    splittable, split = choose(*language_head(), Mode.AUTO, budget)
    assert budget / 3 < outcome(splittable, split, budget=budget)[0] <= budget


@pytest.mark.parametrize("mode", [Mode.SPEED, Mode.CHOSEN, Mode.BLOCKS])
def test_other_modes_never_split(mode):
    assert choose(*language_head(), mode)[1] is None


def test_a_split_stays_within_max_overhead():
    program = layers(3, batch=16, width=32, wide=64, between=centred)
    assert choose(*program, Mode.AUTO, None, 0.05)[1] is None


def test_small_steps_are_not_tried():
    small, large = language_head(length=64, words=512), language_head()
    assert [may_gain(p.splittable(r).graph) for p, r in (small, large)] == [False, True]


def test_the_op_that_stops_a_split_is_named():
    program, results = language_head(blocked=True)
    splittable, split = choose(program, results)
    stopper = what_stopped(splittable, split, 128 * MIB)
    assert program.functions[stopper.node] is np.flip and stopper.bytes == 64 * MIB
    splittable, split = choose(*language_head())
    assert what_stopped(splittable, split, outcome(splittable, split)[0]) is None


def test_the_split_of_another_graph_is_refused():
    splittable, split = choose(*language_head())
    for wrong in (replace(split, seeds=((99, 0),)), replace(split, chunkings=())):
        with pytest.raises(ValueError, match="it splits"):
            loops_of(splittable, wrong)
