"""Run by .ci/full in a fresh environment: the installed package trains in less memory."""

import importlib.util
import os

os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"

import keras
import numpy as np

import memsaver

assert "site-packages" in memsaver.__file__
frameworks = [name for name in ("tensorflow", "jax") if importlib.util.find_spec(name)]
assert frameworks == [keras.backend.backend()], "an extra brings its own framework, and no other"
x = np.random.default_rng(0).normal(size=(4096, 64)).astype("float32")
model = keras.Sequential([keras.layers.Dense(64, "tanh") for _ in range(30)])
model.compile("sgd", "mse")
plain = memsaver.measure(model.train_on_batch, x, x)
planned = memsaver.measure(memsaver.checkpoint_model(model).train_on_batch, x, x)
assert planned.peak_bytes < plain.peak_bytes / 2, (plain, planned)
print(memsaver.plan_of(model).report())
