"""Every use of a private name of Keras 3 or Keras 2."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from memsaver.keras.versions import KERAS_2, is_keras_2, keras_of


def is_compiled(model: Any) -> bool:
    """Return whether the model is compiled with an optimizer, so that it can train."""
    compiled = model._is_compiled if is_keras_2(model) else model.compiled
    return compiled and model.optimizer is not None


def compile_arguments(model: Any) -> dict[str, Any]:
    """Return what was passed to `compile`. Unlike `get_compile_config`, this serializes nothing."""
    config = getattr(model, "_compile_config", None)
    return dict(config.config) if config else {}


def has_call(model: Any) -> bool:
    """Return whether the model defines `call`. One with its own `train_step` need not."""
    return "call" in vars(model) or type(model).call is not keras_of(model).Model.call


def takes_training(model: Any) -> bool:
    """Return whether the model's `call` has the argument `training`."""
    return model._call_has_training_arg


def optimizer_variables(model: Any) -> list[Any]:
    if not is_keras_2(model):
        return model.optimizer.variables
    # In Keras 2, `optimizer.variables()` leaves out the state of a loss scale.
    tracked = model.optimizer._trackable_children().get("loss_scale")
    return [*model.optimizer.variables(), *(tracked._weights.values() if tracked else ())]


def runs_eagerly(model: Any) -> bool:
    """Return whether the model itself is set to run eagerly.

    Keras 2's `run_eagerly` will not do, because it also follows `tf.config.run_functions_eagerly`.
    """
    if is_keras_2(model):
        return bool(model._run_eagerly or model.dynamic)
    return getattr(model, "run_eagerly", False)


def has_strategy(model: Any) -> bool:
    """Return whether the model was made in the scope of a `tf.distribute` strategy."""
    name = "_distribution_strategy" if is_keras_2(model) else "_distribute_strategy"
    return getattr(model, name) is not None


def supports_xla(model: Any) -> bool:
    """Return whether Keras 3 would allow XLA, given the model's layers and op determinism."""
    from keras.src.trainers.trainer import model_supports_jit

    return model_supports_jit(model)


def may_use_cudnn(layer: Any) -> bool:
    return bool(getattr(layer, "_could_use_gpu_kernel" if is_keras_2(layer) else "use_cudnn", None))


def all_layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())


def bare_function(model: Any, kind: str) -> Any:
    """Return Keras' own function for one step, without its `tf.function`.

    `kind` is "train", "test" or "predict".
    """
    settings = {"_run_eagerly": True, (name := f"{kind}_function"): None}
    if is_keras_2(model):
        settings["_steps_per_execution"] = None
    with _holding(model, settings):
        getattr(type(model), f"make_{name}")(model, force=True)
        return getattr(model, name)


def without_optionals(model: Any, batch: Any) -> Any:
    """Replace each `tf.experimental.Optional` in the batch by `None`, if this Keras does so.

    A dataset cannot hold `None`, so an `Optional` stands for it. Keras converts these outside its
    compiled step, because XLA refuses them.
    """
    converting = getattr(model, "_autoconvert_optionals", None)
    return converting(lambda converted: converted)(batch) if converting else batch


def concatenated(model: Any, tensors: list[Any]) -> Any:
    """Concatenate the outputs of several batches, as `predict` does within one execution."""
    if is_keras_2(model):
        from tf_keras.src.engine.training import concat
    else:
        from keras.src.backend.tensorflow.trainer import concat

    return concat(tensors)


def compiling_each_replica(model: Any, jit_compile: bool) -> contextlib.AbstractContextManager:
    """Return a context that sets whether Keras 2 compiles each replica's step with XLA.

    Keras 2 reads this setting while its step is traced.
    """
    return _holding(model, {"_jit_compile": jit_compile})


def over_batches(model: Any, step: Callable[[Any, Any], Any], *, concatenates: bool) -> Any:
    """Return Keras' own JAX function that feeds `step` from an iterator, without adding a `jit`.

    The function takes the state and the iterator.
    """
    with _holding(model, {"_jit_compile": False}):
        return model._make_function(step, concatenate_outputs=concatenates)


def build_for(model: Any, batch: Any) -> None:
    """Create the variables that the model, its loss, its metrics and its optimizer still lack."""
    model._symbolic_build(data_batch=batch)


def given_metrics(model: Any) -> list[Any]:
    """Return the metrics that `compile` got, and for one that wraps a function, that function."""
    import keras

    own = model._compile_metrics
    found = keras.tree.flatten([own._user_metrics, own._user_weighted_metrics] if own else [])
    return [getattr(metric, "_fn", metric) for metric in found if metric is not None]


def give_state_back(model: Any, parts: Sequence[str], state: Any) -> None:
    """Write `state` back into the model's variables, which `fit` empties on JAX."""
    model._jax_state = {f"{name}_variables": part for name, part in zip(parts, state, strict=True)}
    model._jax_state_synced = False
    model.jax_state_sync()


def stateless_scope() -> Any:
    from keras.src.backend.common.stateless_scope import get_stateless_scope

    return get_stateless_scope()


def is_finding_shapes() -> bool:
    from keras.src.backend.common.symbolic_scope import in_symbolic_scope

    return in_symbolic_scope()


def mask_of(x: Any) -> Any:
    from keras.src.backend.common.masking import get_keras_mask

    return get_keras_mask(x)


def set_mask(x: Any, mask: Any) -> None:
    from keras.src.backend.common.masking import set_keras_mask

    set_keras_mask(x, mask)


def replace_loss(scope: Any, index: int, loss: Any) -> None:
    """Replace one of a `StatelessScope`'s losses, and update the layer that added it.

    A layer knows its losses by their `id`. A loss whose layer is not found is left as it is.
    """
    from keras.src.backend.common.global_state import get_global_attribute

    context, old = get_global_attribute("current_call_ctx"), id(scope.losses[index])
    for layer in all_layers(context.entry_layer) if context else ():
        if old in layer._loss_ids:
            layer._loss_ids.remove(old)
            layer._loss_ids.add(id(loss))
            scope.losses[index] = loss


def class_entry(keras: Any, cls: type) -> dict[str, str | None]:
    """Return the entries by which a saved Keras config names this class."""
    if keras.__name__ == KERAS_2:
        from tf_keras.src.saving import serialization_lib
    else:
        from keras.src.saving import serialization_lib

    entry = serialization_lib.serialize_with_public_class(cls)
    module = None if entry["module"] == "__main__" else entry["module"]
    return {"module": module, **{key: entry[key] for key in ("class_name", "registered_name")}}


def layer_from_entry(keras: Any, entry: dict[str, Any]) -> Any:
    if keras.__name__ == KERAS_2:
        from tf_keras.src.saving.legacy.saved_model.utils import in_tf_saved_model_scope

        if in_tf_saved_model_scope():  # a SavedModel finds a class by `class_name` alone
            name = entry["registered_name"] or entry["class_name"]
            return keras.layers.deserialize({**entry, "class_name": name}, use_legacy_format=True)
    return keras.saving.deserialize_keras_object(entry)


@contextlib.contextmanager
def _holding(model: Any, settings: dict[str, Any]) -> Iterator[None]:
    """Set attributes of the model for the length of a `with` block.

    This bypasses Keras' setters, which track variables and drop the model's traces.
    """
    before = {name: getattr(model, name, None) for name in settings}
    vars(model).update(settings)
    try:
        yield
    finally:
        vars(model).update(before)
