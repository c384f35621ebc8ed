"""Tiny models for the command to load as `cli_models:function`."""

import keras
import numpy as np
from keras import layers


def classifier():
    print("a model may print while it is built")
    return quiet_classifier()


def quiet_classifier():
    hidden = [layers.Dense(32, activation="tanh") for _ in range(10)]
    return keras.Sequential([keras.Input((16,)), *hidden, layers.Dense(4, activation="softmax")])


def small():
    return keras.Sequential([keras.Input((4, 4, 3)), layers.Flatten(), layers.Dense(2)])


def any_length():
    tokens = keras.Input((None,), dtype="int32")
    return keras.Model(tokens, layers.Dense(50)(layers.Embedding(50, 8)(tokens)))


def two_heads():
    inputs = {"b": keras.Input((3,), name="b"), "a": keras.Input((5,), name="a")}
    joined = layers.Concatenate()([inputs["a"], inputs["b"]])
    kind = layers.Dense(4, activation="softmax", name="kind")(joined)
    return keras.Model(inputs, [kind, layers.Dense(1, activation="sigmoid", name="flag")(joined)])


def recurrent():
    return keras.Sequential([keras.Input((64, 4)), layers.SimpleRNN(16), layers.Dense(1)])


def fixed_batch():
    return keras.Sequential([keras.Input((3, 4), batch_size=8), layers.GRU(2, stateful=True)])


def built_by_its_first_batch():
    model = keras.Sequential([layers.Dense(2)])
    model(keras.ops.ones((64, 4)))
    return model


class Warmup(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 1e-3


def unserializable():
    def spread(wanted, found):
        return keras.ops.std(found, axis=-1)

    model = small()
    model.compile(keras.optimizers.Adam(Warmup()), "mse", metrics=[spread])
    return model


class BuildsLate(keras.Model):
    def build(self, shape):
        self.dense = layers.Dense(8)

    def call(self, x):
        return self.dense(x)


def gated():
    return keras.Sequential([keras.Input((3, 4)), layers.GRU(2)])


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(8)

    def call(self, x):
        return self.dense(x) / float(x.shape[0])  # needs a number for the batch size


def broken():
    raise KeyError("no such setting")


def wordy():
    raise ValueError("the sizes differ:\n  one is 3,\n  the other is 4")


def weighted():
    model = small()
    model.compile("sgd", "mse", weighted_metrics=[keras.metrics.CosineSimilarity()])
    return model


class OwnStep(keras.Model):
    """It has no `call`, and takes its batch as a dict."""

    def __init__(self):
        super().__init__()
        self.inner, self.spread = quiet_classifier(), keras.metrics.Mean(name="spread")
        self.built = True

    def train_step(self, *args):
        if keras.backend.backend() == "jax":
            import jax

            (weights, frozen, slots, metrics), data = args
            found = jax.grad(lambda w: self.inner.stateless_call(w, [], data["x"])[0].std())(
                weights
            )
            weights, slots = self.optimizer.stateless_apply(slots, found, weights)
            return {}, (weights, frozen, slots, metrics)
        import tensorflow as tf

        with tf.GradientTape() as tape:
            spread = keras.ops.std(self.inner(args[0]["x"]))
        self.optimizer.apply(tape.gradient(spread, self.trainable_weights), self.trainable_weights)
        return {"spread": self.spread(spread)}


def own_step():
    return OwnStep(), {"x": np.random.default_rng(0).normal(size=(2048, 16))}


def with_a_batch():
    return quiet_classifier(), (np.zeros((7, 16)), np.zeros(7, "int32"))


def with_a_ragged_batch():
    return small(), (np.zeros((2, 4, 4, 3)), np.zeros(3))


def of_length(length):
    """Its `Input` fixes the length, so only this function can change that."""
    tokens = keras.Input((length,), dtype="int32")
    hidden = keras.layers.Embedding(2048, 8)(tokens)
    return keras.Model(tokens, keras.layers.Dense(2048)(hidden))


def any_image():
    convolutions = [keras.layers.Conv2D(8, 3, padding="same", activation="tanh") for _ in range(6)]
    halving = keras.layers.Conv2D(1, 2, strides=2)
    return keras.Sequential([keras.Input((None, None, 3)), *convolutions, halving])
