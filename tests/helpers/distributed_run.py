"""Trains a deep model on two replicas, plain and planned, and prints what differs as JSON.

python distributed_run.py mirrored
python distributed_run.py worker INDEX PORT PORT
"""

import json
import os
import sys

import tensorflow as tf

if sys.argv[1] == "mirrored":
    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
else:
    workers = [f"127.0.0.1:{port}" for port in sys.argv[3:]]
    task = {"type": "worker", "index": int(sys.argv[2])}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
    strategy = tf.distribute.MultiWorkerMirroredStrategy()

import keras
import numpy as np

import memsaver
from memsaver import planning
from tests.helpers.steps import tape_step

INPUTS = np.random.default_rng(0).normal(size=(8192, 64)).astype("float32")


class Model(keras.Sequential):
    def train_step(self, data):  # over workers, Keras 3.16 reduces each metric along an axis
        return {name: value[None] for name, value in super().train_step(data).items()}


def build():
    keras.utils.set_random_seed(0)
    with strategy.scope():
        layers = [keras.layers.Dense(64, "tanh") for _ in range(32)]
        layers.insert(16, keras.layers.BatchNormalization(synchronized=True))
        model = Model([keras.Input((64,)), *layers])
        model.compile(keras.optimizers.SGD(0.05), "mse")
        model.optimizer.build(model.trainable_variables)
    return model


def through_run(planned):
    model = build()

    def replica_step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - x) ** 2) / 2
        model.optimizer.apply(tape.gradient(loss, model.trainable_variables))

    step = (memsaver.function if planned else tf.function)(
        lambda batch: strategy.run(replica_step, args=(batch,))
    )
    batch = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(INPUTS[context.replica_id_in_sync_group :: 2])
    )
    return memsaver.measure(step, batch, runs=1).peak_bytes, model.get_weights()


def through_fit(planned):
    model = memsaver.checkpoint_model(build()) if planned else build()
    batches = tf.data.Dataset.from_tensor_slices((INPUTS, INPUTS)).batch(len(INPUTS), True)
    model.make_train_function()
    if sys.argv[1] == "mirrored":
        used = memsaver.measure(lambda: model.fit(batches, verbose=0, shuffle=False), runs=1)
    else:  # Keras' own `fit` cannot build a model from a batch that is spread over workers
        spread = iter(strategy.experimental_distribute_dataset(batches.repeat()))
        used = memsaver.measure(model.train_function, spread, runs=1)
    return used.peak_bytes, model.get_weights()


def agreement():
    """The second worker has less memory, and runs a step whose size only the data shows."""
    index = int(sys.argv[2])

    def replica_step(counts):
        rows = tf.gather(INPUTS, tf.repeat(tf.range(128), counts))
        loss = tf.reduce_sum(tape_step(rows, 20))
        return tf.distribute.get_replica_context().all_reduce("SUM", loss)

    step = memsaver.function(lambda c: strategy.run(replica_step, args=(c,)), budget="device")
    for _ in range(5):
        step(tf.fill([128], 128 if index else 32))  # too many values to work the size out from
    plan = memsaver.plan_of(step)
    return [planning.budget_of(plan), plan.peak_bytes, len(plan.schedule)]


if os.environ.get("ONLY_AGREEMENT"):
    print(json.dumps(agreement()))
    sys.exit()
found = {}
for train in (through_run, through_fit):
    (plain_peak, plain), (peak, weights) = train(False), train(True)
    moved = max(np.abs(a - b).max() for a, b in zip(plain, build().get_weights(), strict=True))
    error = max(np.abs(a - b).max() for a, b in zip(plain, weights, strict=True))
    found[train.__name__] = {"less_by": plain_peak / peak, "error": float(error / moved)}
print(json.dumps(found))
