"""One training run of tf-gpu, in a process that may die. Takes a `Trial` as JSON."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import json
import sys
from dataclasses import asdict

import keras
import tensorflow as tf

import memsaver
from benchmarks.common import tf_measuring
from benchmarks.common.results import OUT_OF_MEMORY, Row
from benchmarks.methods import tf_steps
from benchmarks.models import tf_workloads
from benchmarks.runners.tf_gpu import NO_GPU, Trial


def train(trial: Trial) -> Row:
    row = Row(trial.method)
    keras.mixed_precision.set_global_policy(trial.precision)
    try:
        work = tf_workloads.build(trial.workload, trial.sizes)
        optimizer = keras.optimizers.Adam(1e-4)
        optimizer.build(work.trainable)
        step = tf_steps.make_step(work, trial.method, trial.xla, optimizer)
        variant = tf_measuring.Variant(work, step, trial.xla)
        for _ in range(1 + trial.rounds):
            variant.run()
        variant.fill(row, plain=None)
        row.resident_bytes = variant.meter.resident_bytes
    except (tf_steps.NotApplicable, memsaver.BudgetError) as error:
        row.failure = tf_steps.refusal(error)
    except tf.errors.ResourceExhaustedError:
        row.failure = OUT_OF_MEMORY
    return row


def main() -> None:
    trial = Trial(**json.loads(sys.argv[1]))
    gpus = tf.config.list_physical_devices("GPU")
    if not gpus and not trial.cpu:
        sys.exit(NO_GPU)
    if gpus and trial.memory_limit_mib:
        limit = tf.config.LogicalDeviceConfiguration(memory_limit=trial.memory_limit_mib)
        tf.config.set_logical_device_configuration(gpus[0], [limit])
    # First, so that even a run that is killed says what it ran on.
    print(json.dumps({"route": tf_measuring.route(trial.xla), "machine": tf_measuring.machine()}))
    sys.stdout.flush()
    print(json.dumps({"row": asdict(train(trial))}))


if __name__ == "__main__":
    main()
