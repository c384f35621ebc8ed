"""Each op, cut along each axis that its rule allows, against the same op whole."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

from memsaver.machine.cuts import Cut
from memsaver.search.chunk_loop import Loop
from memsaver.search.split import Chunking, Split
from memsaver.search.split_loops import Layout
from memsaver.tf.private import op_facts
from memsaver.tf.splitting.signatures import SIGNATURES
from tests.helpers.axis_splits import axis_splits_of, extent_of
from tests.helpers.passes import normal
from tests.helpers.splits import assert_same, forced, signature

raw = tf.raw_ops


def whole(x):
    return tf.cast(tf.abs(x) * 10, tf.int32) % 4


def unit(x):
    return tf.sigmoid(x)


def images(x):
    return tf.repeat(x[..., None] * [1.0, -2.0], 2, -1)


def volumes(x):
    return tf.stack([images(x), images(x * x)], 1)


def with_gradients(function, *operands):
    with tf.GradientTape() as tape:
        tape.watch(operands)
        result = function(*operands)
        loss = tf.sin(result)
    return [result, *map(tf.convert_to_tensor, tape.gradient(loss, operands))]


def draw(x, dtype, low=None):
    key, counter = raw.StatelessRandomGetKeyCounter(seed=[3, 4])
    if low is not None:
        counter = tf.constant([low, 7], tf.uint64)
    shape = tf.shape(x)
    return raw.StatelessRandomUniformV2(shape=shape, key=key, counter=counter, alg=3, dtype=dtype)


def strided_gradient(x):
    return with_gradients(lambda a: a[:, None, ..., 1:4], x)


def frozen_norm(version, x):
    scale, offset, mean, variance = tf.unstack(unit(normal(4, 4)))
    normed = getattr(raw, f"FusedBatchNorm{version}").__wrapped__
    gradient = getattr(raw, f"FusedBatchNormGrad{version}").__wrapped__
    reserves = [mean, variance, mean][: 2 + (version == "V3")]
    return [
        normed(x, scale, offset, mean, variance, is_training=False)[0],
        gradient(x * x, x, scale, *reserves, is_training=False)[:3],
    ]


UNARY = (
    "Identity StopGradient PreventGradient Snapshot ZerosLike OnesLike Abs Neg Square Sign Floor "
    "Ceil Round Rint Reciprocal Inv Sqrt Rsqrt Exp Expm1 Log Log1p Sin Cos Tan Asin Acos Atan Sinh "
    "Cosh Tanh Asinh Acosh Atanh Erf Erfc Erfinv Ndtri Lgamma Digamma Sigmoid Relu Relu6 LeakyRelu "
    "Elu Selu Softplus Softsign IsFinite IsNan IsInf"
)
SAME_SHAPE = (
    "ReluGrad Relu6Grad LeakyReluGrad EluGrad SeluGrad SoftplusGrad SoftsignGrad TanhGrad "
    "SigmoidGrad SqrtGrad RsqrtGrad ReciprocalGrad InvGrad"
)
BROADCASTING = (
    "Add AddV2 Sub Mul MulNoNan Div RealDiv DivNoNan FloorDiv FloorMod Pow Atan2 Xlogy Xlog1py "
    "Xdivy Maximum Minimum SquaredDifference Greater GreaterEqual Less LessEqual Equal NotEqual"
)


def each(names, *operands):
    return [getattr(raw, name).__wrapped__(*operands) for name in names.split()]


def reductions(x):
    return [
        getattr(raw, name)(input=x > 1 if name in ("Any", "All") else x, axis=axis, keep_dims=keep)
        for name in ("Sum", "Mean", "Max", "Min", "Prod", "Any", "All")
        for axis, keep in (([0, -1], False), (1, True))
    ]


# Each takes a tensor of the shape (3, 4, 5).
CASES = {
    "unary": lambda x: each(UNARY, unit(x)),
    "binary": lambda x: [
        each(SAME_SHAPE, x, x * x),
        each(BROADCASTING, unit(x), unit(x[0, :, :1])),
    ],
    "logic": lambda x: [
        each("LogicalAnd LogicalOr", x > 0, x[:1] < 1),
        each("BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift", whole(x), whole(x[0])),
        [~(x > 0), raw.Invert(x=whole(x)), tf.bitcast(x, tf.int32), tf.add_n([x, x, x * x])],
        [tf.where(x[0] > 0, x, 1.0), raw.Select(condition=x[:, 0, 0] > 0, x=x, y=-x)],
        [raw.ClipByValue(t=x, clip_value_min=0.0, clip_value_max=1.0), tf.nn.silu(x)],
    ],
    "complex": lambda x: [
        part(tf.complex(x, x * x))
        for part in (tf.math.real, tf.math.imag, tf.math.conj, tf.math.angle, tf.abs)
    ],
    "reductions": lambda x: [
        reductions(x),
        [tf.argmax(x, 1), tf.argmin(x, -1), tf.nn.l2_loss(x), tf.reduce_mean(whole(x), 0)],
        [tf.reduce_max(whole(x) - 9), tf.reduce_min(whole(x) + 9)],
    ],
    "losses": lambda x: [
        [tf.nn.softmax(x), tf.nn.log_softmax(x), tf.math.top_k(x, 2)],
        raw.SparseSoftmaxCrossEntropyWithLogits(features=x[:, 0], labels=whole(x[:, 1, 1])),
        raw.SoftmaxCrossEntropyWithLogits(features=x[:, 0], labels=unit(x[:, 1])),
        raw.InTopKV2(predictions=x[:, 0], targets=whole(x[:, 1, 1]), k=2),
    ],
    "products": lambda x: [
        with_gradients(tf.nn.bias_add, x, x[0, 0]),
        with_gradients(lambda a, b: tf.nn.bias_add(a, b, "NCW"), x, x[0, :, 0]),
        with_gradients(lambda a, b: tf.matmul(a, b, True), x[:, 0], x[:, :, 0]),
        with_gradients(lambda a, b: tf.matmul(a, b, False, True), x, x[:1]),
        raw.BatchMatMul(x=x, y=x, adj_x=True),
        raw.BatchMatMulV3(x=x, y=x[0], Tout=tf.float32, adj_y=True),
        with_gradients(lambda a, b: tf.einsum("...ab,...cb->...ca", a, b), x, x[0]),
        with_gradients(lambda a, b: tf.einsum("ech,bch->cbe", a, b), x, x * x),
        [tf.einsum("abc->ca", x), tf.einsum("abc,dbc->ad", x, x), tf.einsum("abb->ab", x[..., :4])],
    ],
    "layouts": lambda x: [
        [tf.transpose(x, [2, 0, 1]), tf.reshape(x, [-1, 5]), tf.reshape(x, [-1, 2, 10])],
        [tf.squeeze(tf.expand_dims(x, -2), 2), tf.tile(x[:, :1], [1, 3, 2]), tf.reverse(x, [1])],
        [tf.broadcast_to(x[0, :, :1], tf.shape(x)), tf.fill(tf.shape(x), 2.0)],
        with_gradients(lambda a, b: tf.concat([a, b], 1), x, x[:, :2]),
        [tf.split(x, 2, 1), tf.split(x, [2, -1], -1), tf.stack([x, -x], 1), tf.unstack(x, axis=1)],
    ],
    "slices": lambda x: [
        [tf.pad(x, [[0, 0], [1, 0], [0, 0]], mode) for mode in ("CONSTANT", "REFLECT")],
        tf.pad(x, [[0, 0], [0, 0], [1, 2]], constant_values=3.0),
        with_gradients(lambda a: tf.slice(a, [0, 1, 0], [-1, 2, 5]), x),
        [strided_gradient(x), x[:, ::-1], x[..., -1], x[:, 1::2, None, :], x[:, :4]],
        with_gradients(lambda a: tf.gather(a[0], whole(x)), x),
        [tf.gather(x, whole(x[:, :2]), axis=2, batch_dims=1), tf.gather(x, [2, 0], axis=1)],
        [tf.one_hot(whole(x), 4), tf.one_hot(whole(x), 4, axis=1)],
    ],
    "coordinates": lambda x: [
        with_gradients(lambda a: tf.gather_nd(tf.tile(a, [1, 1, 4]), [[0, 1, 7], [0, 3, 19]]), x),
        with_gradients(lambda a: tf.gather_nd(a, whole(x[:, :2, :2]) % 1 + [0, 2]), x),
        [tf.roll(x, [1, -2], [1, -1]), tf.math.cumprod(x, 1), tf.math.cumulative_logsumexp(x, 2)],
    ],
    "norms": lambda x: [frozen_norm(version, images(x)) for version in ("", "V2", "V3")],
    "masks": lambda x: [
        [tf.linalg.band_part(x, -1, 0), tf.linalg.band_part(x > 0, 1, 2), tf.cumsum(x, 1)],
        [tf.cumsum(tf.ones_like(x), 0), tf.cumsum(tf.ones(tf.shape(x), tf.int32), -1, True)],
        tf.cumsum(tf.ones_like(x), 1, reverse=True),
    ],
    "draws": lambda x: [
        [draw(x, dtype) for dtype in (tf.float32, tf.float64, tf.float16, tf.bfloat16)],
        [draw(x[..., :4], tf.float32), draw(x, tf.float32, low=2**64 - 6)],
    ],
    "images": lambda x: [
        with_gradients(lambda a, w: tf.nn.conv2d(a, w, 2, "SAME"), images(x), normal(2, 2, 4, 3)),
        with_gradients(
            lambda a, w: tf.nn.depthwise_conv2d(a, w, [1] * 4, "VALID"),
            *(images(x), normal(2, 2, 4, 2)),
        ),
        with_gradients(
            lambda a, w: tf.nn.conv3d(a, w, [1] * 5, "SAME"), volumes(x), normal(2, 2, 2, 4, 2)
        ),
        [
            with_gradients(lambda a, pool=pool: pool(a, 2, 2, "SAME"), made(x))
            for pool in (tf.nn.max_pool, tf.nn.avg_pool)
            for made in (images, volumes)
        ],
        [
            with_gradients(lambda a, how=how: tf.image.resize(a, (8, 10), how), images(x))
            for how in ("bilinear", "bicubic", "nearest")
        ],
        with_gradients(
            lambda a, w: tf.nn.atrous_conv2d(a, w, 2, "SAME"), images(x), normal(2, 2, 4, 3)
        ),
        tf.nn.space_to_depth(tf.nn.depth_to_space(images(x), 2), 2),
    ],
}


def each_op_alone(turn, cut_types, counts):
    """Puts each op in a loop of its own, in the `turn`th of its ways."""

    def choose(splittable, extracted):
        loops, awaited = [], {before for node in splittable.graph.nodes for before in node.after}
        for index in splittable.rules:
            op = extracted.ops[index]
            if (
                op.type == "StridedSlice"
                and op.inputs[0].dtype == tf.int32
                and op.inputs[0].shape.rank == 1
            ):
                continue  # a part of a shape, which XLA needs as a constant and no search would cut
            if axis_splits := axis_splits_of(splittable, index):
                axis_split, outputs = (
                    axis_splits[(turn + index) % len(axis_splits)],
                    splittable.graph.nodes[index].outputs,
                )
                made = tuple(v for v, part in zip(outputs, axis_split.outputs, strict=True) if part)
                loops.append(
                    Loop(
                        splittable,
                        extent_of(axis_split),
                        {index: axis_split},
                        made,
                        (*awaited & {index},),
                    )
                )
                cut_types.add(extracted.ops[index].type)
                counts.append(len(axis_splits))
        splittable.layouts[0, (), ()] = Layout(
            loops, frozenset(i for loop in loops for i in loop.axis_splits)
        )
        return Split(
            0, (), tuple(Chunking(1 + (splittable.planned(lp.extent) > 2)) for lp in loops)
        )

    return choose


def check(case, turns, *, xla=False, unknown=()):
    """Returns the types of the ops that were cut."""
    x, cut_types, counts = normal(3, 4, 5), set(), [1]
    batches = [x, normal(5, 4, 5, seed=1), x[:1]] if unknown and not xla else [x]
    plain = tf.function(CASES[case], signature([x], unknown), autograph=False, jit_compile=xla)
    turn = 0
    while turn < (turns or max(counts)):
        choose = each_op_alone(turn, cut_types, counts)
        split = forced(CASES[case], choose, [x], xla=xla, unknown=unknown)
        for batch in batches:
            tolerance = 0 if case in ("draws", "masks") else 1e-5
            assert_same(split(batch), plain(batch), tolerance, f"turn {turn}")
        turn += 1
    return cut_types


@pytest.mark.parametrize("case", ["masks", "draws"])
def test_a_chunk_knows_its_position(case):
    assert check(case, turns=2) & {"MatrixBandPart", "StatelessRandomUniformV2"}


@pytest.mark.slow
def test_every_rule_in_every_way_gives_the_whole_result():
    cut_types = set().union(*(check(case, turns=None) for case in CASES))
    assert set(SIGNATURES) - cut_types == set()


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_rules_hold_for_a_batch_of_unknown_size(case):
    assert check(case, turns=2, unknown=[0])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["masks", "draws", "reductions", "products", "layouts", "slices"])
@pytest.mark.parametrize("unknown", [(), (0,)])
def test_rules_hold_under_xla(case, unknown):
    assert check(case, turns=5 if case == "draws" else 1, xla=True, unknown=unknown)


def test_partial_sums_of_halves_are_added_in_float32():
    x = tf.ones((4100, 2), tf.float16)  # in float16, 2048 + 1 is 2048

    def by_rows(splittable, extracted):
        (index,) = [i for i in splittable.rules if extracted.ops[i].type == "Sum"]
        axis_split = splittable.split_reading(index, 0, Cut(0))
        loop = Loop(
            splittable,
            axis_split.extent,
            {index: axis_split},
            splittable.graph.nodes[index].outputs,
            (),
        )
        splittable.layouts[0, (), ()] = Layout([loop], frozenset([index]))
        return Split(0, (), (Chunking(1),))

    np.testing.assert_array_equal(forced(lambda x: tf.reduce_sum(x, 0), by_rows, [x])(x), 4100)


def test_a_loop_makes_small_constants_itself_and_tells_them_apart():
    def step(x):
        one, rate = tf.constant(1.0), tf.constant(0.25)
        factors = [one - rate, rate - one, one + rate, *tf.unstack(tf.constant([2.0, 3.0]))]
        return [x * factor for factor in factors] + [x / zero for zero in (0.0, -0.0)]

    def in_one_loop(splittable, extracted):
        axis_splits = {
            index: splittable.split_reading(index, 0, Cut(0)) for index in splittable.rules
        }
        axis_splits = {
            i: axis_split
            for i, axis_split in axis_splits.items()
            if extracted.ops[i].outputs[0].shape == x.shape
        }
        made = tuple(v for index in axis_splits for v in splittable.graph.nodes[index].outputs)
        splittable.layouts[0, (), ()] = Layout(
            [Loop(splittable, 3, axis_splits, made, ())], frozenset(axis_splits)
        )
        return Split(0, (), (Chunking(1),))

    x = normal(3, 4)
    split = forced(step, in_one_loop, [x])
    np.testing.assert_allclose(split(x), tf.function(step)(x), rtol=1e-6)
    ops = split.function.get_concrete_function().graph.get_operations()
    assert [len(op.inputs) for op in ops if op.type == "PartitionedCall"] == [1]


def host_arguments(node):
    """The arguments that a GPU's kernel for this node keeps on the host. `None` if it has none."""
    for kernel in kernels.get_registered_kernels_for_op(node.op).kernel:
        types = ((node.attr[c.name].type, c.allowed_values.list.type) for c in kernel.constraint)
        if kernel.device_type in ("GPU", "DEFAULT") and all(t in allowed for t, allowed in types):
            return set(kernel.host_memory_arg)
    return None


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="needs the registry of GPU kernels")
def test_a_gpu_would_copy_nothing_back_to_the_host_for_a_chunk_of_a_draw():
    def step(x):
        return x * tf.random.stateless_uniform(tf.shape(x, tf.int64), (1, 2))

    def by_columns(splittable, extracted):
        (index,) = [i for i in splittable.rules if "Random" in extracted.ops[i].type]
        outputs = splittable.graph.nodes[index].outputs
        axis_split = splittable.split_making(outputs[0], Cut(1))
        loop = Loop(splittable, axis_split.extent, {index: axis_split}, outputs, ())
        splittable.layouts[0, (), ()] = Layout([loop], frozenset([index]))
        return Split(0, (), (Chunking(2),))

    x = normal(3, 5, 7)
    split = forced(step, by_columns, [x], unknown=[1])
    np.testing.assert_array_equal(split(x), step(x))
    library = split.function.get_concrete_function().graph.as_graph_def().library
    (body,) = [function for function in library.function if "split_body" in function.signature.name]
    on_host = {node.name: host_arguments(node) for node in body.node_def}
    for node in body.node_def:
        names = [
            argument.name
            for argument in op_facts.op_definition(node.op).input_arg
            for _ in range(node.attr[argument.number_attr].i if argument.number_attr else 1)
        ]
        for name, source in zip(names, node.input, strict=False):
            if name in (on_host[node.name] or ()) and ":" in source:
                producer, output, _ = source.split(":")
                is_constant = "Const" in (n.op for n in body.node_def if n.name == producer)
                assert is_constant or output in on_host[producer], f"{node.name} reads {producer}"
