"""Telling Keras 3 from Keras 2 (`tf_keras`).

This imports neither: a caller that has a layer has imported its Keras already.
"""

import sys
from types import ModuleType
from typing import Any

from memsaver import frameworks

KERAS_3, KERAS_2 = PACKAGES = ("keras", "tf_keras")


def imported() -> list[ModuleType]:
    return [module for name in PACKAGES if (module := sys.modules.get(name))]


def keras_of(layer: Any) -> Any:
    """Return the Keras package that a layer or a model belongs to, or `None` for anything else."""
    return next((keras for keras in imported() if isinstance(layer, keras.layers.Layer)), None)


def is_keras_2(layer: Any) -> bool:
    keras = keras_of(layer)
    return keras is not None and keras.__name__ == KERAS_2


def is_model(model: Any) -> bool:
    return any(isinstance(model, keras.Model) for keras in imported())


def framework_of(layer: Any) -> frameworks.Framework:
    return frameworks.of_keras_backend(keras_of(layer).backend.backend())


def training_module(model: Any) -> Any:
    """Return the module that plans a model's steps on its Keras backend."""
    return frameworks.load(modules_for(model).training)


def modules_for(layer: Any) -> frameworks.KerasModules:
    return frameworks.KERAS_BACKENDS[framework_of(layer)]


def check_backend(layer: Any) -> None:
    """Raise if Keras runs on a framework that memsaver does not support."""
    framework_of(layer)


def is_on_jax() -> bool:
    return KERAS_3 in sys.modules and sys.modules[KERAS_3].backend.backend() == "jax"
