"""Checkpointing a Keras layer in place. Importing this imports neither Keras nor TensorFlow."""

import functools
from collections.abc import Callable
from typing import Any

from memsaver import frameworks
from memsaver.core.subclass import derive_in_place, inherited, is_derived, set_class, subclass
from memsaver.keras import import_hook, saved_layers, versions

# The methods to wrap. `__call__` would not do: `TimeDistributed` and `stateless_call` bypass it.
_FORWARD_METHODS = ("call", "quantized_call")


def checkpoint_layer(layer: Any) -> Any:
    versions.check_backend(layer)
    if not is_derived(layer):
        derive_in_place(layer, _checkpointed_class)
        for name in _FORWARD_METHODS:
            if forward := vars(layer).get(name):  # a method on the instance hides that of the class
                vars(layer)[name] = _as_block(versions.keras_of(layer), forward, like=forward)
        # Older Keras sets a wrapper of `quantize` on each instance.
        if quantize := vars(layer).get("quantize"):
            unbound = _under_its_own_class(lambda _, *args, **kwargs: quantize(*args, **kwargs))
            vars(layer)["quantize"] = functools.partial(unbound, layer)
    saved_layers.register(versions.keras_of(layer), checkpoint_layer, type(layer))
    return layer


def let_keras_load_them() -> None:
    """Register the loader of checkpointed layers with each Keras, as soon as that is imported.

    Keras does not import other packages while it loads a file, so the name must be registered
    first.
    """
    for package in versions.PACKAGES:
        import_hook.when_imported(package, _register_loader)


def _register_loader(keras: Any) -> None:
    if hasattr(keras, "saving") and hasattr(keras, "layers"):  # or Keras is still importing
        saved_layers.register(keras, checkpoint_layer)


def _as_block(keras: Any, fn: Callable[..., Any], *, like: Callable[..., Any]) -> Any:
    framework = frameworks.of_keras_backend(keras.backend.backend())
    return frameworks.load(frameworks.KERAS_BACKENDS[framework].blocks).as_block(fn, like=like)


def _under_its_own_class(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method to run with the layer's original class. Keras won't quantize a subclass."""

    @functools.wraps(method)
    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        cls = type(layer)
        set_class(layer, cls.__base__)
        try:
            return method(layer, *args, **kwargs)
        finally:
            set_class(layer, cls)

    return call


@functools.cache
def _checkpointed_class(base: Any) -> type:
    keras = next(keras for keras in versions.imported() if issubclass(base, keras.layers.Layer))

    @functools.wraps(base.get_config)  # copies the flag by which Keras knows a default config
    def get_config(self: Any) -> dict[str, Any]:
        return saved_layers.marked(base.get_config(self), keras, base)

    def from_config(_: type, config: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return checkpoint_layer(base.from_config(saved_layers.unmarked(config), *args, **kwargs))

    namespace: dict[str, Any] = {"get_config": get_config, "from_config": classmethod(from_config)}
    for name in _FORWARD_METHODS:
        if forward := getattr(base, name, None):
            method = inherited(base, _checkpointed_class, name)
            namespace[name] = _as_block(keras, method, like=forward)
    # In Keras 2 the subclass keeps the base's `__module__`, because Keras 2 decides by it whether
    # AutoGraph converts `call`.
    if keras.__name__ == versions.KERAS_3:
        namespace |= {"__module__": "memsaver", "quantize": _under_its_own_class(base.quantize)}
    return subclass(base, _checkpointed_class, namespace)
