"""How a checkpointed layer is saved, and how Keras loads it as a checkpointed layer again.

The stored format, which every release must open, is the layer's own entry with two changes:
its `registered_name` is "memsaver>Checkpointed", and its config has one more key,

    "checkpointed": {"module": "keras.layers", "class_name": "Dense", "registered_name": null}

Keras goes by the registered name, so the entry's own `module` plays no part.
"""

import functools
from collections.abc import Callable
from typing import Any

from memsaver.keras import private

_CLASS_KEY = "checkpointed"
_PACKAGE, _NAME = "memsaver", "Checkpointed"


def marked(config: dict[str, Any], keras: Any, cls: type) -> dict[str, Any]:
    return {**config, _CLASS_KEY: private.class_entry(keras, cls)}


def unmarked(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key != _CLASS_KEY}


def register(keras: Any, checkpoint: Callable[[Any], Any], *classes: type) -> None:
    """Make Keras save `classes` as "memsaver>Checkpointed", and load layers saved by that name.

    Keras rebuilds such a layer with its original class, and then passes it to `checkpoint`.
    """
    # Keras loads with the class that was registered last under a name.
    for cls in (*classes, _loader(keras, checkpoint)):
        keras.saving.register_keras_serializable(_PACKAGE, _NAME)(cls)


@functools.cache
def _loader(keras: Any, checkpoint: Callable[[Any], Any]) -> type:
    # The loader is a `Layer` because only then does Keras build what `from_config` returns.
    class Checkpointed(keras.layers.Layer):
        @classmethod
        def from_config(cls, config: dict[str, Any]) -> Any:
            entry = {**config[_CLASS_KEY], "config": unmarked(config)}
            # Keras finds the class as it does any other, safe mode and custom objects included.
            return checkpoint(private.layer_from_entry(keras, entry))

    return Checkpointed
