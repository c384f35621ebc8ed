"""The registry of frameworks, which every public function asks. It imports none of them.

A framework's parts are named and not imported here, so that using one never loads another.
"""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class KerasModules:
    """The modules of memsaver that serve Keras on one of its backends."""

    training: str  # as `keras/tf_training.py`, which `checkpoint_model` calls
    blocks: str  # has `as_block`, for the method of a layer
    steps: str  # has `ModelSteps`; see `tools.keras_workload.Steps`


@dataclass(frozen=True)
class Framework:
    package: str  # what users import; also the name of its extra, and of Keras' backend for it
    title: str
    entry_points: str  # the module that the public functions call; see `dispatch.choosing`
    cards: str  # the module whose `withheld_bytes` says how much of a GPU it does not hand out

    @property
    def is_imported(self) -> bool:
        return self.package in sys.modules

    @property
    def is_installed(self) -> bool:
        return self.is_imported or importlib.util.find_spec(self.package) is not None


JAX = Framework("jax", "JAX", "memsaver.dispatch.on_jax", "memsaver.jax.devices")
TENSORFLOW = Framework(
    "tensorflow", "TensorFlow", "memsaver.dispatch.on_tensorflow", "memsaver.machine.cards"
)
TORCH = Framework("torch", "PyTorch", "memsaver.dispatch.on_torch", "memsaver.torch.devices")
KERAS_BACKENDS = {
    TENSORFLOW: KerasModules(
        "memsaver.keras.tf_training", "memsaver.tf.api.block", "memsaver.tools.tf_steps"
    ),
    JAX: KerasModules(
        "memsaver.keras.jax_training", "memsaver.keras.jax_blocks", "memsaver.tools.jax_steps"
    ),
    TORCH: KerasModules(
        "memsaver.keras.torch_training", "memsaver.keras.torch_blocks", "memsaver.tools.torch_steps"
    ),
}

# TensorFlow is first because it imports any JAX that is installed: where both are imported, the
# user may never have asked for JAX.
ALL = (TENSORFLOW, JAX, TORCH)
# The modules whose `read_workload` the command asks, in turn. See `tools.workload`.
MODEL_READERS = ("memsaver.tools.torch_source", "memsaver.tools.keras_workload")


def load(module: str) -> Any:
    """Import one of the modules that a `Framework` names."""
    return importlib.import_module(module)


def imported() -> list[Framework]:
    return [framework for framework in ALL if framework.is_imported]


def first_installed(needed_by: str, among: Sequence[Framework] = ALL) -> Framework:
    """Return the first of these that is installed, or raise an `ImportError` with what to run."""
    for framework in among:
        if framework.is_installed:
            return framework
    titles = " or ".join(framework.title for framework in among)
    lines = " or ".join(f'pip install "memsaver[{framework.package}]"' for framework in among)
    raise ImportError(f"{needed_by} needs {titles}, which is not installed. Run {lines}")


def of_keras_backend(backend: str) -> Framework:
    for framework in KERAS_BACKENDS:
        if framework.package == backend:
            return framework
    titles = ", ".join(framework.title for framework in KERAS_BACKENDS)
    settings = " or ".join(f"KERAS_BACKEND={framework.package}" for framework in KERAS_BACKENDS)
    raise RuntimeError(
        f"memsaver works with Keras on {titles}, and Keras is using {backend}. Set {settings} "
        "before importing Keras, or use keras.remat there."
    )
