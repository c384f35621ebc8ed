"""Every op on a large tensor of a dozen real models has a split rule, or is listed here."""

import keras
import pytest
import tensorflow as tf
from keras import applications, layers

from memsaver.core.graph import Reason
from memsaver.tf.analysis import kernels
from memsaver.tf.graph import functions, rules
from memsaver.tf.splitting.signatures import SIGNATURES

# Each key says why these ops are never split.
NOT_SPLIT = {
    "They pass the steps of a recurrent layer to its loop, which is checkpointed instead.": (
        "TensorListFromTensor TensorListStack"
    ),
}


def image_model(name, **options):
    build = getattr(applications, name)
    return lambda: (build(weights=None, input_shape=(96, 96, 3), **options), (4, 96, 96, 3))


def sequence_model(*make_layers):
    return lambda: (keras.Sequential([make() for make in make_layers]), (4, 64, 16))


class Attends(layers.Layer):
    def __init__(self, attention):
        super().__init__()
        self.attention, self.norm = attention, layers.LayerNormalization()

    def call(self, x, training=None):
        return x + self.attention(h := self.norm(x), h, use_causal_mask=True, training=training)


MODELS = {
    **{
        name: image_model(name)
        for name in (
            *("ConvNeXtTiny", "DenseNet121", "EfficientNetV2B0", "InceptionV3"),
            *("MobileNetV3Small", "ResNet50V2", "VGG16", "Xception"),
        )
    },
    "attention": sequence_model(lambda: Attends(layers.MultiHeadAttention(2, 8, dropout=0.1))),
    "grouped_queries": sequence_model(lambda: Attends(layers.GroupQueryAttention(8, 4, 2))),
    "speech": sequence_model(
        lambda: layers.Conv1D(16, 3, padding="causal", dilation_rate=2, activation="mish"),
        lambda: layers.GroupNormalization(4),
        lambda: layers.Conv1DTranspose(16, 4, 2),
        layers.PReLU,
        lambda: layers.Bidirectional(layers.GRU(8, return_sequences=True)),
    ),
    "decoder": lambda: (
        keras.Sequential(
            [
                *(
                    layers.UpSampling2D(interpolation=how)
                    for how in ("nearest", "bilinear", "bicubic")
                ),
                layers.SeparableConv2D(8, 3),
                layers.SpatialDropout2D(0.1),
                layers.Conv2DTranspose(4, 2, 2, activation="elu"),
                layers.Cropping2D(1),
            ]
        ),
        (4, 8, 8, 4),
    ),
}


@pytest.mark.parametrize(
    "name",
    [
        name if name == "attention" else pytest.param(name, marks=pytest.mark.slow)
        for name in MODELS
    ],
)
def test_each_op_is_classified_and_has_a_rule_or_a_reason(name):
    model, shape = MODELS[name]()
    model(tf.zeros(shape))

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x, training=True) ** 2)
        return tape.gradient(loss, model.trainable_variables)

    graph = tf.function(step, autograph=False).get_concrete_function(tf.TensorSpec(shape)).graph
    ops = functions.whole(graph).ops
    unknown = (Reason.UNKNOWN, Reason.UNCLASSED)
    assert {op.type for op in ops if rules.reason_for_type(op.type) in unknown} == set()
    large = {
        op.type
        for op in ops
        if rules.reason_for_type(op.type) is None and not kernels.reads_only_shapes(op)
        if any(t.shape.rank and t.shape.rank > 2 for t in (*op.inputs, *op.outputs))
    }
    excluded = {name for names in NOT_SPLIT.values() for name in names.split()}
    assert large - SIGNATURES.keys() - excluded == set()
