"""cuDNN's attention and LSTM. Nothing here runs them: they are traced, and planned for a GPU.

The rules' values are checked on JAX's own reference for each kernel.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import rnn
from jax.extend.core import jaxprs_in_params

import memsaver
from memsaver.core.graph import Reason
from memsaver.jax import kernels, primitives
from memsaver.jax.backend import ProgramBackend
from memsaver.jax.extract import CompileContext, extract
from memsaver.jax.program import flatten
from memsaver.jax.races import with_races_kept
from memsaver.jax.rules import rule_of
from memsaver.jax.splittable import splittable_of
from memsaver.jax.splitting import with_loops
from memsaver.machine.cuts import Cut
from memsaver.machine.labels import Combine
from memsaver.planning import decide
from memsaver.planning.request import read_request
from memsaver.search.chunk_loop import Loop
from memsaver.search.loop_costs import body_graph
from memsaver.search.split import Chunking
from memsaver.search.split_loops import Layout
from tests.helpers.jax_chunks import split_programs
from tests.helpers.jax_cudnn import fused_attention, traceable_cudnn  # noqa: F401
from tests.helpers.jax_steps import assert_close, normal

pytestmark = pytest.mark.usefixtures("traceable_cudnn")

FORWARD, BACKWARD = (f"dot_product_attention_{half}_wrapper" for half in ("fwd", "bwd"))
GPU = CompileContext("GPU:0")
BATCH, HEADS, QUERIES, KEYS, FEATURES = 5, 6, 4, 10, 8


def spec(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def with_gradients(fn):
    def step(*args):
        found, pull_back = jax.vjp(fn, *args)
        return found, pull_back(found)

    return step


def extracted_from(fn, *args):
    return extract(with_races_kept(flatten(jax.make_jaxpr(fn)(*args)), True), GPU)


def op_of(extracted, kind):
    (op,) = (op for op in extracted.ops if op.kind == kind)
    return op


def equations(jaxpr, kind):
    """At any depth, each with the jaxpr that holds it."""
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == kind:
            yield eqn, jaxpr
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner, kind)


def traced_alike(program, fn, args):
    """The program's jaxpr, once JAX has accepted each op's shapes and given the plain results'."""
    jaxpr = jax.make_jaxpr(program.__call__)(*jax.tree.leaves(args))
    assert jaxpr.out_avals == jax.make_jaxpr(fn)(*args).out_avals
    return jaxpr.jaxpr


def splittable_axes(extracted, kind):
    rule = rule_of(extracted.program, op_of(extracted, kind))
    return set(itertools.chain(*rule.inputs)) - {None} if rule else set()


def attention_operands(key_heads=HEADS, bias=None):
    key = spec(BATCH, KEYS, key_heads, FEATURES)
    biases = [spec(*bias, QUERIES, KEYS)] if bias else []
    return spec(BATCH, QUERIES, HEADS, FEATURES), key, key, *biases


def attend(*operands, implementation="cudnn", **options):
    return jax.nn.dot_product_attention(*operands, implementation=implementation, **options)


ATTENTIONS = {  # the operands, the options, and the axes that may be cut
    "plain": (attention_operands(), {}, {"batch", "heads"}),
    "causal": (attention_operands(), {"is_causal": True}, {"batch", "heads"}),
    "one key head": (attention_operands(1), {}, {"batch", "heads"}),
    "grouped heads": (attention_operands(2), {}, {"batch"}),
    "shared bias": (attention_operands(bias=(1, HEADS)), {}, {"batch", "heads"}),
    "bias for each example": (attention_operands(bias=(BATCH, 1)), {}, {"batch", "heads"}),
    "padded": (
        attention_operands(),
        {"key_value_seq_lengths": np.arange(2, 2 + BATCH, dtype="int32")},
        {"batch", "heads"},
    ),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_cut_along_the_batch_and_the_heads_that_are_alike(name):
    args, options, axes = ATTENTIONS[name]
    step = with_gradients(functools.partial(attend, **options))
    extracted = extracted_from(step, *args)
    for kind in (FORWARD, BACKWARD):
        assert splittable_axes(extracted, kind) == axes
        axis_splits = [
            (axis_split, p)
            for axis_split, p in split_programs(extracted, kind)
            if axis_split.inputs[0].groups == 1
        ]
        assert len(axis_splits) == len(axes)
        for axis_split, program in axis_splits:
            found = equations(traced_alike(program, step, args), kind)
            sizes = [eqn.invars[0].aval.shape[axis_split.inputs[0].axis] for eqn, _ in found]
            assert sizes == ([2, 1] if axis_split.extent == BATCH else [4, 2])


def assert_rule_holds(fn, operands, labels, result_labels, label, combine):
    """`fn` on two parts of the operands gives the parts, or the terms, of its whole results."""

    def on_part(part):
        index = (tuple(part if own == label else slice(None) for own in each) for each in labels)
        return fn(*(x[at] for x, at in zip(operands, index, strict=True)))

    parts = zip(on_part(slice(2)), on_part(slice(2, None)), result_labels, strict=True)
    for (first, rest, own), whole in zip(parts, fn(*operands), strict=True):
        assert label in own or combine is Combine.SUM
        found = np.concatenate([first, rest], own.index(label)) if label in own else first + rest
        assert_close(jnp.asarray(found), whole)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ATTENTIONS if name != "padded"])
def test_the_attention_rule_holds_for_the_values_of_xla_s_attention(name):
    args, options, axes = ATTENTIONS[name]
    extracted = extracted_from(with_gradients(functools.partial(attend, **options)), *args)
    forward, backward = (
        rule_of(extracted.program, op_of(extracted, k)) for k in (FORWARD, BACKWARD)
    )
    reference = with_gradients(functools.partial(attend, implementation="xla", **options))
    operands = [normal(*each.shape, seed=seed) for seed, each in enumerate(args)]
    assert backward.inputs[: len(forward.inputs)] == forward.inputs
    for label in axes:
        fn = jax.jit(lambda *xs: jax.tree.leaves(reference(*xs)))
        results = forward.outputs[0], *backward.outputs
        assert_rule_holds(fn, operands, forward.inputs[: len(args)], results, label, Combine.SUM)


def test_attention_with_its_heads_first_is_cut_along_those():
    step = with_gradients(
        functools.partial(fused_attention.dot_product_attention, qkv_layout="BNTH")
    )
    args = [spec(BATCH, 3, KEYS, FEATURES)] * 3
    for kind in (FORWARD, BACKWARD):
        found = list(split_programs(extracted_from(step, *args), kind))
        assert [axis_split.inputs[0] for axis_split, _ in found] == [Cut(0), Cut(1)]
        for _, program in found:
            traced_alike(program, step, args)


def test_attention_that_depends_on_a_head_s_number_or_on_packing_is_not_cut_there():
    def axes(**options):
        fn = functools.partial(fused_attention.dot_product_attention, **options)
        return splittable_axes(extracted_from(with_gradients(fn), *attention_operands()), BACKWARD)

    assert axes(mask_type=fused_attention.MaskType.ALIBI) == {"batch"}
    lengths, offsets = np.ones((BATCH, 2), "int32"), np.ones((BATCH, 3), "int32")
    assert not axes(q_seqlen=lengths, kv_seqlen=lengths, q_offsets=offsets, kv_offsets=offsets)


def test_attention_is_priced_as_the_products_that_it_fuses():
    def operations(fn, kinds):
        program = extracted_from(fn, *attention_operands()).program
        return sum(kernels.arithmetic(program, op)[1] for op in program.ops if op.kind in kinds)

    unfused = functools.partial(attend, implementation="xla")
    forward = operations(unfused, ["dot_general"])
    assert operations(attend, [FORWARD]) == forward
    assert operations(functools.partial(attend, is_causal=True), [FORWARD]) == forward // 2
    both_passes = operations(with_gradients(unfused), ["dot_general"])
    scores_again = forward // 2
    assert operations(with_gradients(attend), primitives.CUDNN) == both_passes + scores_again


def test_a_gradient_of_attention_that_is_ranked_is_kept():
    """Its rounding differs from run to run, so a second run could pick other elements."""
    gradient = jax.grad(lambda *operands: attend(*operands).sum().astype("float32"))
    for fn, reason in [(gradient, None), (lambda *xs: gradient(*xs).argmax(), Reason.UNREPEATABLE)]:
        assert op_of(extracted_from(fn, *attention_operands()), BACKWARD).kept_because is reason


def attend_as_keras_does(query):
    """JAX refuses cuDNN a mask of an odd length only once it is asked for the gradient."""
    mask = np.tri(query.shape[1], dtype=bool)
    try:
        found = attend(query, query, query, mask=mask)
    except NotImplementedError:
        found = attend(query, query, query, mask=mask, implementation="xla")
    return found.astype("float32").sum()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::memsaver.NothingSavedWarning")
@pytest.mark.parametrize("entry", ["jit", "grad", "checkpointed"])
def test_code_that_tries_cudnn_and_falls_back_runs_as_it_does_plain(entry):
    step = {
        "jit": memsaver.jax.jit(jax.grad(attend_as_keras_does)),
        "grad": jax.jit(memsaver.jax.grad(attend_as_keras_does)),
        "checkpointed": jax.jit(jax.grad(memsaver.checkpointed(attend_as_keras_does))),
    }[entry]
    query = normal(2, 7, 2, FEATURES, dtype="bfloat16")
    assert_close(step(query), jax.jit(jax.grad(attend_as_keras_does))(query), 3e-2)


def lstm(x, h, c, weights, dropout=0.0, layers=1, bidirectional=False, lengths=None):
    lengths = jnp.full(len(x), x.shape[1], "int32") if lengths is None else lengths
    options = x.shape[-1], h.shape[-1], layers, dropout, bidirectional
    return rnn.lstm(x, h, c, weights, lengths, *options)


def lstm_operands(batch=BATCH, length=7, width=3, hidden=4, layers=1, bidirectional=False):
    state = spec(layers * (1 + bidirectional), batch, hidden, dtype="float32")
    count = rnn.get_num_params_in_lstm(width, hidden, layers, bidirectional)
    return spec(batch, length, width, dtype="float32"), state, state, spec(count, dtype="float32")


@pytest.mark.parametrize("kind", [FORWARD, "rnn_fwd"])
@pytest.mark.filterwarnings("ignore:.*before JAX")
def test_a_kernel_with_dropout_is_neither_recomputed_nor_split(kind):
    if kind == FORWARD:
        fn = functools.partial(fused_attention.dot_product_attention, dropout_rate=0.1)
        args = attention_operands()
    else:
        fn, args = functools.partial(lstm, dropout=0.1, layers=2), lstm_operands(layers=2)
    extracted = extracted_from(with_gradients(fn), *args)
    nodes = [i for i, op in enumerate(extracted.ops, start=1) if op.kind in primitives.CUDNN]
    assert [extracted.step.graph.nodes[i].kept_because for i in nodes] == [Reason.STATEFUL] * 2
    assert splittable_of(extracted).rules.keys().isdisjoint(nodes)

    block = jax.make_jaxpr(with_gradients(memsaver.checkpointed(fn)))(*args)
    assert len(list(equations(block.jaxpr, kind))) == 1


def assert_reserves_are_paired(jaxpr):
    """Each backward op has a reserve space to itself, from a forward op on as many examples."""
    found = list(equations(jaxpr, "rnn_bwd"))
    for backward, owner in found:
        made_by = {value: eqn for eqn in owner.eqns for value in eqn.outvars}
        reserve = backward.invars[8]
        while (eqn := made_by[reserve]).primitive.name == "optimization_barrier":
            reserve = eqn.invars[eqn.outvars.index(reserve)]
        assert eqn.primitive.name == "rnn_fwd" and eqn.invars[0].aval == backward.invars[3].aval
    assert len({id(eqn.invars[8]) for eqn, _ in found}) == len(found)
    return [eqn.invars[3].aval.shape[0] for eqn, _ in found]


@pytest.mark.parametrize(
    ("loops", "batches"),
    [
        ([["rnn_fwd", "rnn_bwd"]], [2, 1]),
        ([["rnn_fwd"], ["rnn_bwd"]], [3, 2]),
        ([["rnn_bwd"]], [2, 1]),
        ([["rnn_fwd"]], [BATCH]),
    ],
)
def test_an_lstm_s_reserve_space_never_enters_or_leaves_a_loop(loops, batches):
    options = {"layers": 2, "bidirectional": True}
    step, args = with_gradients(functools.partial(lstm, **options)), lstm_operands(**options)
    splittable = splittable_of(extracted := extracted_from(step, *args))
    node = {op.kind: index for index, op in enumerate(extracted.ops, start=1)}
    built = []
    for kinds in loops:
        axis_splits = {
            node[kind]: splittable.split_reading(node[kind], 0, Cut(0)) for kind in kinds
        }
        outputs = tuple(
            value for index in axis_splits for value in splittable.graph.nodes[index].outputs
        )
        built.append(Loop(splittable, BATCH, axis_splits, outputs, ()))
    layout = Layout(built, frozenset(index for loop in built for index in loop.axis_splits))
    program = with_loops(extracted, layout, [Chunking(2), Chunking(3)][: len(loops)])
    assert assert_reserves_are_paired(traced_alike(program, step, args)) == batches


def test_an_lstm_whose_reserve_space_is_returned_is_not_split():
    extracted = extracted_from(lambda *args: jax.vjp(lstm, *args), *lstm_operands())
    assert not splittable_axes(extracted, "rnn_fwd")


@pytest.mark.slow
def test_the_lstm_rule_holds_for_the_values_of_jax_s_reference():
    args = lstm_operands(layers=2, bidirectional=True)
    step = with_gradients(functools.partial(lstm, layers=2, bidirectional=True))
    extracted = extracted_from(step, *args)
    forward, backward = (
        rule_of(extracted.program, op_of(extracted, k)) for k in ("rnn_fwd", "rnn_bwd")
    )

    def reference(*operands):
        def run(x, h, c, weights):
            unpacked = rnn.unpack_lstm_weights(weights, 3, 4, 2, True)
            return rnn.lstm_ref(x, h, c, *unpacked, operands[-1], 3, 4, 2, 0.0, True)

        return jax.tree.leaves(with_gradients(run)(*operands[:-1]))

    operands = [normal(*each.shape, seed=seed) / 2 for seed, each in enumerate(args)]
    operands.append(np.array([7, 2, 5, 7, 1], "int32"))
    results = *forward.outputs[:3], *backward.outputs
    assert_rule_holds(
        jax.jit(reference), operands, forward.inputs, results, "batch", backward.combine
    )


def test_each_chunk_of_an_lstm_pays_for_all_time_steps():
    """A small batch leaves a GPU idle, so a split is priced far above its share of the work."""
    splittable = splittable_of(extracted := extracted_from(lstm, *lstm_operands(64, 500, 32, 32)))
    index = extracted.ops.index(op_of(extracted, "rnn_fwd")) + 1
    loop = Loop(splittable, 64, {index: splittable.split_reading(index, 0, Cut(0))}, (), ())
    assert body_graph(loop, 8).seconds > 0.9 * splittable.graph.nodes[index].seconds


def transformer(weights, x):
    for query, key, value in weights:
        heads = [(x @ w).reshape(*x.shape[:2], 8, 64) for w in (query, key, value)]
        x += attend(*heads, is_causal=True).reshape(x.shape)
    return jnp.mean(x.astype("float32") ** 2)


def stacked_lstms(weights, x):
    state = jnp.zeros((1, len(x), x.shape[-1]))
    for each in weights:
        x, _, _ = lstm(x, state, state, each)
    return jnp.mean(x**2)


@pytest.mark.parametrize(("split", "share"), [(False, 0.65), (True, 0.25)])
@pytest.mark.parametrize("kind", [FORWARD, "rnn_fwd"])
def test_a_deep_model_of_fused_kernels_is_planned_smaller(kind, split, share):
    """These are the simulator's peaks. No compiler for a GPU is here to confirm them."""
    if kind == FORWARD:
        step, args = jax.grad(transformer), ([[spec(512, 512)] * 3] * 6, spec(30, 4096, 512))
    else:
        x, _, _, weights = lstm_operands(2000, 256, 512, 512)
        step, args = jax.grad(stacked_lstms), ([weights] * 4, x)
    request = read_request("memory", None, None, "model", None, split)
    backend = ProgramBackend(flatten(jax.make_jaxpr(step)(*args)), GPU, request)
    decision = decide(backend, request)
    assert decision.plan.peak_bytes < share * decision.plan.baseline_bytes
    jaxpr = traced_alike(decision.program(), step, args)
    batches = [eqn.invars[0].aval.shape[0] for eqn, _ in equations(jaxpr, kind)]
    assert max(batches) < len(args[1]) if split else len(batches) > len(args[0])
    assert_reserves_are_paired(jaxpr)
