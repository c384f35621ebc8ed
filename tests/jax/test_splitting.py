import random
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import memsaver
from memsaver.jax.extract import CompileContext, extract
from memsaver.jax.primitives import reason_to_keep
from memsaver.jax.program import flatten
from memsaver.jax.rules import SIGNATURES
from memsaver.jax.splittable import splittable_of
from memsaver.jax.splitting import with_loops
from memsaver.machine.cuts import Cut
from memsaver.search.chunk_loop import Loop
from memsaver.search.regions import Regions
from memsaver.search.split import Chunking
from memsaver.search.split_loops import Layout, lay_out
from tests.helpers.jax_programs import SHAPE, inputs, random_loss
from tests.helpers.jax_steps import assert_close, assert_same_in_less, normal, peak, slow

X, Y, KEY = normal(3, 5, 6, 4), normal(3, 5, 6, 4, seed=1), jax.random.key(5)
NHWC = ("NHWC", "HWIO", "NHWC")


def picks(x):
    return jnp.abs(x[..., :1] * 9).astype("int32") % 4


def convolve(x, y, groups=1):
    kernel = y[:, :2, : 4 // groups]
    return lax.conv_general_dilated(x, kernel, (1, 2), "SAME", None, None, NHWC, groups)


def pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 1, 1), (1, 2, 1, 1), "SAME")


def with_gradient(fn):
    return lambda x, y: (fn(x, y), jax.grad(lambda x, y: jnp.sum(fn(x, y) ** 2), (0, 1))(x, y))


# Each gives the primitives that it must show to be cut.
CASES = {
    "add sub lt select_n convert_element_type": lambda x, y: (
        x + y[:1, :, :1],
        x - 1,
        x < y,
        jnp.where(x < y, x, y),
        x.astype("bfloat16"),
    ),
    "broadcast_in_dim iota transpose squeeze": lambda x, y: (
        jnp.broadcast_to(x[:, :1], (2, 3, 5, 6, 4)),
        lax.broadcasted_iota("int32", (3, 5), 1),
        x.transpose(2, 0, 3, 1),
        jnp.squeeze(jnp.sin(y[:, :1]), 1) @ y[0, 0].T,
    ),
    "reshape": lambda x, y: (x.reshape(15, 24), y.reshape(3, 10, 3, 4), y.reshape(3, 5, 1, 6, 4)),
    "reduce_sum reduce_max reduce_min": lambda x, y: (
        x.sum((0, 2)),
        (-(x**2)).max(1),
        (x**2).min(1),
    ),
    "reduce_or reduce_and reduce_prod argmax": lambda x, y: (
        (x > 1).any(1),
        (x > -1).all(1),
        x.prod(1),
        x.argmax(1),
    ),
    "cumsum cummax sort rev": lambda x, y: (x.cumsum(1), lax.cummax(x, 2), x.sort(1), x[:, ::-1]),
    "slice pad concatenate split": lambda x, y: (
        lax.slice(x, (0, 1, 0, 0), (3, 4, 6, 4), (1, 1, 2, 1)),
        lax.pad(x, 2.0, [(0, 0, 0), (1, -1, 0), (0, 0, 1), (0, 0, 0)]),
        jnp.concatenate([x, y], 2),
        jnp.split(x, 2, 2),
        jnp.stack([x, y], 1),
        jnp.unstack(y, axis=1),
    ),
    "dynamic_slice dynamic_update_slice": lambda x, y: (
        lax.dynamic_slice(x, (picks(y)[0, 0, 0, 0], 1, 2, 0), (3, 2, 6, 4)),
        lax.dynamic_update_slice(x, y[:, :2], (1, picks(y)[0, 0, 0, 0], 0, 0)),
    ),
    "dot_general": lambda x, y: (
        jnp.einsum("bthd,bshd->bhts", x, y),
        jnp.einsum("btd,bsd->bts", x[:, :, 0], x[:, :, 0]),
    ),
    "conv_general_dilated": with_gradient(lambda x, y: convolve(x, y) + convolve(x, y, 4)),
    "reduce_window_max select_and_scatter_add": with_gradient(lambda x, y: pool(x)),
    "gather scatter-add": with_gradient(
        lambda x, y: jnp.take_along_axis(x, picks(y), -1) + y[0, 0][picks(x)[..., 0]]
    ),
    "random_bits": lambda x, y: (
        jax.random.bits(KEY, (3, 5, 4)),
        jax.random.bits(KEY, (5, 3), "uint8"),
    ),
}
QUICK = ("dot_general", "reshape")


def extracted_from(fn, *args):
    return extract(flatten(jax.make_jaxpr(fn)(*args)), CompileContext())


@pytest.mark.parametrize("kinds", [k if k in QUICK else slow(k) for k in CASES])
def test_each_way_to_cut_an_op_gives_the_whole_op(kinds):
    """In chunks of two, so that most axes leave a shorter one."""
    extracted = extracted_from(CASES[kinds], X, Y)
    splittable, programs, seen = splittable_of(extracted), [], set()
    for index in splittable.rules:
        node, op = splittable.graph.nodes[index], extracted.ops[index - 1]
        axis_splits = {
            splittable.split_reading(index, slot, Cut(axis))
            for slot, value in enumerate((*node.inputs, *node.outputs))
            for axis in range(len(splittable.shapes[value]))
        }
        for axis_split in (
            axis_splits - {None} if op.kind in f"{kinds} stack unstack".split() else ()
        ):
            layout = Layout(
                [Loop(splittable, axis_split.extent, {index: axis_split}, node.outputs, ())],
                {index},
            )
            programs.append(with_loops(extracted, layout, [Chunking(2)]))
            seen.update(each.kind for each in (op, *extracted.fusion.ops_behind(op.inputs)))
    assert seen >= set(kinds.split())
    found = jax.jit(lambda *args: [program(*args) for program in programs])(X, Y)
    assert_close(found, [jax.tree.leaves(jax.jit(CASES[kinds])(X, Y))] * len(programs))


def test_shifted_logits_picked_by_arange_never_exist_whole():
    def loss(head, h, labels):
        scores = jax.nn.log_softmax((h @ head)[:, :-1]).reshape(-1, 4096)
        return -scores[jnp.arange(len(scores)), labels[:, 1:].ravel()].mean()

    args = normal(16, 4096), normal(2, 1024, 16), jnp.arange(2048).reshape(2, -1)
    assert_same_in_less(memsaver.jax.jit(jax.grad(loss)), jax.jit(jax.grad(loss)), args, 0.1, 1e-4)


def test_only_what_may_be_repeated_has_a_rule():
    assert [kind for kind in SIGNATURES if reason_to_keep(kind)] == []


@pytest.mark.parametrize("impl", ["rbg", "legacy"])
def test_a_draw_with_no_parts_has_no_rule(impl):
    key = jax.random.key(0, impl="rbg" if impl == "rbg" else None)
    with jax.threefry_partitionable(impl != "legacy"):
        extracted = extracted_from(lambda key: jax.random.bits(key, (4, 4)), key)
    assert not splittable_of(extracted).rules


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_random_programs_split_at_random_equal_plain(seed):
    step, draw = jax.value_and_grad(random_loss(100 + seed), (0, 1)), random.Random(seed)
    extracted = extracted_from(step, *inputs())
    regions = Regions(splittable := splittable_of(extracted), SHAPE[0] * SHAPE[1] * SHAPE[2])
    for value in draw.sample(range(len(regions.large)), 4):
        axis = draw.randrange(len(splittable.shapes[regions.large[value]]))
        if (region := regions.grow((value, 0 if seed % 2 else axis))).axis_splits:
            regions.add(region)
    layout = lay_out(regions)
    assert layout.loops
    chunkings = [Chunking(draw.choice([2, 3, 4])) for _ in layout.loops]
    found = jax.jit(with_loops(extracted, layout, chunkings).__call__)(*inputs())
    assert_close(found, jax.tree.leaves(jax.jit(step)(*inputs())), 2e-4)


def language_model(weights, h, labels, key):
    """Causal attention with dropout, and a large vocabulary. The mask is made as Keras does."""
    ones = jnp.ones((h.shape[1], h.shape[1]), "int32")
    scores = jnp.einsum("btd,bsd->bts", h @ weights["query"].astype(h.dtype), h) / 16
    scores = jax.nn.softmax(jnp.where(ones.cumsum(0) >= ones.cumsum(1), scores, -1e9))
    h += (scores * jax.random.bernoulli(key, 0.9, scores.shape)) @ h
    logits = jax.nn.log_softmax((h @ weights["words"].astype(h.dtype)).astype("float32") / 4)
    return -jnp.take_along_axis(logits, labels[..., None], -1).mean()


def batch(size=1, length=1021, dtype="float32"):
    weights = {"query": normal(16, 16), "words": normal(16, 2048, seed=1)}
    labels = jnp.arange(size * length).reshape(size, length) % 2048
    return weights, normal(size, length, 16, dtype=dtype), labels, KEY


STEP = jax.value_and_grad(language_model)


def test_logits_and_scores_of_a_prime_length_never_exist_whole():
    step = memsaver.jax.jit(STEP)
    assert_same_in_less(step, jax.jit(STEP), batch(), 1 / 6)
    assert not re.search(r"1021,(1021|2048)]", step.lower(*batch()).compile().as_text())


@pytest.mark.slow
def test_a_split_under_a_budget_in_mixed_precision_and_from_a_saved_plan(tmp_path):
    args = batch(2, 1024, "bfloat16")
    step = memsaver.jax.jit(STEP, budget=0.15)
    assert_same_in_less(step, jax.jit(STEP), args, 0.15, 3e-2)
    memsaver.plan_of(step).save(tmp_path / "plan.json")
    again = memsaver.jax.jit(STEP, checkpoints=memsaver.Plan.load(tmp_path / "plan.json"))
    assert peak(again, *args) <= 0.15 * peak(jax.jit(STEP), *args)


@pytest.mark.parametrize(("max_overhead", "most"), [(None, 0.34), (0.2, 0.2)])
def test_a_split_stays_within_its_time_and_is_not_reported_as_an_obstacle(max_overhead, most):
    def loss(weights, x):
        for weight in weights:
            x += jnp.tanh(x @ weight)
        return x.sum()

    args = [normal(64, 64)] * 12, normal(4096, 64)
    plan = memsaver.plan(jax.grad(loss), *args, max_overhead=max_overhead)
    assert 0 < plan.overhead <= most
    assert "Split into chunks" in plan.report()
    assert "cannot be recomputed" not in plan.report()


def test_split_false_makes_no_loop():
    plan = memsaver.plan(STEP, *batch(), split=False)
    assert not any(name.startswith("chunks") for name in plan.schedule)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*before JAX")
def test_grad_splits_inside_another_jit():
    step = jax.jit(memsaver.jax.value_and_grad(language_model))
    assert_same_in_less(step, jax.jit(STEP), batch(), 1 / 6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_a_split_on_several_devices_adds_no_gather(kind):
    explicit = AxisType.Explicit if kind is AxisType.Explicit else AxisType.Auto
    mesh, step = jax.make_mesh((4,), ("data",), (explicit,)), STEP
    specs = (P(), P("data"), P("data"), P())
    args = tuple(
        jax.device_put(a, NamedSharding(mesh, s))
        for a, s in zip(batch(4, 1024), specs, strict=True)
    )
    if kind is AxisType.Manual:
        each = jax.value_and_grad(lambda *args: lax.pmean(language_model(*args), "data"))
        step = jax.shard_map(each, mesh=mesh, in_specs=specs, out_specs=P())
    with jax.set_mesh(mesh):
        planned, plain = memsaver.jax.jit(step), jax.jit(step)
        assert_same_in_less(planned, plain, args, 1 / 4)
        texts = [each.lower(*args).compile().as_text() for each in (planned, plain)]
    found, expected = (len(re.findall(r" all-(gather|to-all)\(", text)) for text in texts)
    assert found <= expected


def test_one_hot_labels_do_not_part_the_forward_pass_from_the_backward_one():
    def loss(weights, h, labels):
        for weight in weights:
            h = jnp.tanh(h @ weight)
        return jnp.mean(-jnp.sum(jax.nn.one_hot(labels, 32) * jax.nn.log_softmax(h), -1))

    args = [normal(32, 32)] * 4, normal(8, 16, 32), jnp.zeros((8, 16), "int32")
    splittable = splittable_of(extracted_from(jax.grad(loss), *args))
    regions = Regions(splittable, args[1].size)
    regions.add_the_best()
    assert len(regions.found) == 2, "the labels' gradient is summed by itself"
    loops = lay_out(regions).loops
    assert (
        sum(any(splittable.graph.nodes[i].expensive for i in loop.axis_splits) for loop in loops)
        == 1
    )


def test_results_of_a_planned_split_have_their_bits_and_their_weak_types():
    def step(weight, x):
        h = jnp.tanh(x @ weight)
        flags = jnp.where(h > 0.5, 1 << (jnp.arange(len(x))[:, None] // 40), 0)
        weak = jnp.where(h > 0, 1.0, 2.0)
        reduced = lax.reduce_or(flags, (0,)), lax.reduce_and(~flags, (0,))
        kept_weak = [
            reduce(weak, (a,)) for reduce in (lax.reduce_max, lax.reduce_sum) for a in (0, 1)
        ]
        return reduced, kept_weak, jnp.mean(jax.nn.softmax(h * h) * h)

    args = normal(16, 2048) / 4, normal(1031, 16, seed=1)
    planned = memsaver.jax.jit(step)
    assert_same_in_less(planned, jax.jit(step), args, 1 / 2)
    assert all(result.weak_type for result in planned(*args)[1])


@pytest.mark.slow
@pytest.mark.parametrize("is_64_bits", [False, True])
def test_dropout_with_a_key_for_each_example_never_exists_whole(is_64_bits):
    def loss(weight, x, key):
        h = jnp.tanh(x @ weight)
        return jnp.mean(jax.nn.softmax(h * jax.random.bernoulli(key, 0.9, h.shape)) * h)

    step = jax.grad(lambda *args: jax.vmap(loss, (None, 0, 0))(*args).sum())
    args = normal(16, 1024) / 4, normal(2, 1021, 16, seed=1), jax.random.split(KEY)
    with jax.enable_x64(is_64_bits):
        assert_same_in_less(memsaver.jax.jit(step), jax.jit(step), args, 1 / 6)


def test_results_of_a_checkpointed_scan_keep_their_weak_types_too():
    def loss(weight, h, scales):
        h, _ = lax.scan(lambda h, scale: (jnp.tanh(h @ weight) * scale, None), h, scales)
        return h.sum()

    step, args = jax.grad(loss, (0, 2)), (normal(32, 32) / 6, normal(256, 32), jnp.full(103, 1.0))
    planned, plain = memsaver.jax.jit(step), jax.jit(step)
    assert_same_in_less(planned, plain, args, 1 / 4)
    assert [x.weak_type for x in planned(*args)] == [x.weak_type for x in plain(*args)]
