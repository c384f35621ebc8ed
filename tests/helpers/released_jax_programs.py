"""JAX programs whose plans a release has written. They use public names only.

With that release installed, this writes them: python released_jax_programs.py FOLDER
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp

import memsaver

X = jax.random.normal(jax.random.key(0), (2048, 128))
WEIGHT = X[:128] / 12


def _chain(weight, x):
    for _ in range(24):
        x = jnp.tanh(x @ weight)
    return jnp.mean(x**2)


def _logits(weight, x):
    return jnp.mean(jax.nn.logsumexp(jnp.copy(x @ weight) @ jnp.tile(weight, (1, 32)), axis=1))


# Each step, with the options that it was planned with.
STEPS = {
    "jax_chain": (jax.grad(_chain), {"budget": "12MiB"}),
    "jax_split": (jax.grad(_logits), {"checkpoints": "memory"}),
}

if __name__ == "__main__":
    for name, (step, options) in STEPS.items():
        memsaver.plan(step, WEIGHT, X, **options).save(Path(sys.argv[1]) / f"{name}.json")
