"""Run by .ci/full in a fresh environment: the installed package runs its first example.

That is the README's on PyTorch, and a Keras model with the README's line on the other two.
"""

import importlib.util
import os
import re
from pathlib import Path

import memsaver

os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"

assert "site-packages" in memsaver.__file__
frameworks = [name for name in ("torch", "tensorflow", "jax") if importlib.util.find_spec(name)]
assert frameworks == [os.environ["KERAS_BACKEND"]], "an extra brings its own framework alone"

if frameworks == ["torch"]:
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    exec(re.search(r"^```python\n(.*?)^```", readme, re.S | re.M)[1], example := {})
    plan = memsaver.plan_of(example["model"])
    assert plan.peak_bytes < plan.baseline_bytes / 2
else:
    import keras
    import numpy as np

    x = np.random.default_rng(0).normal(size=(4096, 64)).astype("float32")
    model = keras.Sequential([keras.layers.Dense(64, "tanh") for _ in range(30)])
    model.compile("sgd", "mse")
    plain = memsaver.measure(model.train_on_batch, x, x)
    planned = memsaver.measure(memsaver.checkpoint_model(model).train_on_batch, x, x)
    assert planned.peak_bytes < plain.peak_bytes / 2, (plain, planned)
    print(memsaver.plan_of(model).report())
