"""The shapes and dtypes of a model's training batch, worked out from the model and its loss."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import tree

from memsaver.keras.versions import imported, is_keras_2, keras_of
from memsaver.tools.dimensions import SIDE, Dimension
from memsaver.tools.functions import OR_A_BATCH, cause_of
from memsaver.tools.options import InputShape

# The batch size at which a model is traced for its output shapes, unless it fixes its own.
_SOME_BATCH = 2
_DTYPE_ALIASES = {"half": "float16", "float": "float32", "double": "float64"}


@dataclass(frozen=True)
class Spec:
    """The shape and dtype of a tensor of any framework. An unknown size is `None`."""

    shape: tuple[Any, ...]
    dtype: str

    @classmethod
    def of(cls, tensor: Any) -> "Spec":
        return cls(tuple(tensor.shape), keras.backend.standardize_dtype(tensor.dtype))


def input_specs(model: Any, given: Sequence[InputShape], varied: Dimension | None) -> Any:
    """Return the model's inputs as a nest of `Spec`s, with any `given` shapes filled in.

    The batch size is `None`, unless the model fixes it. The `varied` size gets a stand-in. Raises
    `ValueError` if any other size stays unknown, or if `given` does not match the inputs.
    """
    declared = _declared_inputs(model)
    if declared is None:
        if not given:
            raise ValueError(
                f"the input shape of {model.name!r} is unknown: "
                'give it without the batch, as in input_shape="224x224x3"'
            )
        specs = [_spec(None, shape, keras_of(model).backend.floatx()) for shape in given]
        return specs[0] if len(specs) == 1 else specs
    inputs = tree.flatten(declared)
    if given and len(given) != len(inputs):
        raise ValueError(
            f"{model.name!r} has {len(inputs)} input(s), and {len(given)} shape(s) were given: "
            f"it takes {', '.join(str(spec.shape) for spec in inputs)}"
        )
    specs = []
    inputs = [_filled(spec, varied) for spec in inputs] if varied and not given else inputs
    for spec, shape in itertools.zip_longest(inputs, given):
        if shape is None and None in spec.shape[1:]:
            raise ValueError(
                f"the input shape of {model.name!r} is partly unknown, {spec.shape}: give all "
                "sizes but the batch, as in "
                f'input_shape="{"x".join(str(size or 128) for size in spec.shape[1:])}"'
            )
        if shape and not _suits(shape.sizes, spec.shape[1:]):
            raise ValueError(
                f"the input shape {shape.sizes} does not suit {model.name!r}, which takes "
                f"{spec.shape[1:]} after the batch axis"
            )
        specs.append(_spec(spec.shape[0], shape, spec.dtype) if shape else spec)
    return tree.pack_sequence_as(declared, specs)


def check_takes(model: Any, inputs: Any, dimension: Dimension) -> None:
    """Raise `ValueError` if the model's `Input` fixes a size at another value than `inputs`."""
    for own, spec in zip(tree.flatten(_declared_inputs(model)), tree.flatten(inputs), strict=False):
        if own and not _suits(spec.shape[1:], own.shape[1:]):
            raise ValueError(
                f"{model.name!r} fixes the shape of its input at {own.shape[1:]}. Write None for "
                f"that size, or name a function that takes `{dimension.name}` and builds the model."
            )


def specs_of(batch: Any) -> Any:
    """Return the `Spec`s of the user's own batch, as `fit` would hand it to `train_step`.

    Raises `ValueError` unless the batch is a nest of arrays whose first axes have the same size.
    """
    leaves = tree.flatten(batch)
    sizes = {tuple(getattr(leaf, "shape", ()))[:1] for leaf in leaves}
    if len(sizes) != 1 or not all(sizes):
        found = (f"{type(leaf).__name__} {getattr(leaf, 'shape', '')}".strip() for leaf in leaves)
        raise ValueError(
            "a batch must be arrays with the same first size, such as (x, y), but it holds "
            f"{', '.join(found) or 'nothing'}. Of a dataset, return next(iter(dataset))."
        )

    def spec(leaf: Any) -> Spec:
        is_cast = isinstance(leaf, np.ndarray) and leaf.dtype == np.float64
        return Spec(leaf.shape, keras.backend.floatx()) if is_cast else Spec.of(leaf)

    return tree.map_structure(spec, tuple(batch) if isinstance(batch, list) else batch)


def output_specs(model: Any, inputs: Any) -> Any:
    """Return the `Spec`s of the model's outputs. This may build the model, but does not run it."""
    try:
        outputs = _symbolic_outputs(model, inputs)
    except Exception as error:
        raise ValueError(
            f"{model.name!r} does not accept the input {describe(with_batch(inputs, None))} "
            f"({cause_of(error)}). {OR_A_BATCH}"
        ) from error
    return with_batch(tree.map_structure(Spec.of, outputs), None)


def default_loss(model: Any, inputs: Any, outputs: Any) -> Any:
    """Return a loss for each output, guessed from the output's last activation.

    A softmax or a sigmoid gets its cross-entropy. With integer inputs, any other output of rank 3
    is taken for a language model's logits. The rest get the mean squared error.
    """
    takes_tokens = all(keras.backend.is_int_dtype(spec.dtype) for spec in tree.flatten(inputs))
    specs = tree.flatten(outputs)
    names = getattr(model, "output_names", None) or ()
    by_name = {layer.name: layer for layer in model.layers}
    layers = [by_name.get(name) for name in names] if len(names) == len(specs) else [model]
    losses = []
    for index, spec in enumerate(specs):
        activation = _last_activation(layers[index] if len(layers) == len(specs) else None)
        if activation == "softmax":
            losses.append("sparse_categorical_crossentropy")
        elif activation == "sigmoid":
            losses.append("binary_crossentropy")
        elif takes_tokens and len(spec.shape) == 3:  # the logits of a language model
            losses.append(keras_of(model).losses.SparseCategoricalCrossentropy(from_logits=True))
        else:
            losses.append("mean_squared_error")
    return tree.pack_sequence_as(outputs, losses)


def target_specs(model: Any, outputs: Any) -> Any:
    """Return the `Spec`s of the targets, or `None` if the model has no loss.

    A sparse loss takes class indices, and any other loss takes targets shaped like the output.
    """
    if not model.loss:
        return None
    specs, losses = tree.flatten(outputs), tree.flatten(model.loss)
    if isinstance(model.loss, dict):
        names = sorted(outputs) if isinstance(outputs, dict) else getattr(model, "output_names", ())
        losses = [model.loss.get(name) for name in names]
    if len(losses) != len(specs):
        losses = tree.flatten(model.loss)[:1] * len(specs)
    targets = []
    for spec, loss in zip(specs, losses, strict=True):
        name = name_of(loss).lower()
        # Keras picks the variant by the target's shape.
        if name == "crossentropy":
            name = "sparse" if spec.shape[-1] > 1 else name
        if name == "scce" or "sparse" in name.replace("sparsemax", ""):
            targets.append(Spec(spec.shape[:-1], "int64"))
        else:
            targets.append(Spec(spec.shape, keras_of(model).backend.floatx()))
    return tree.pack_sequence_as(outputs, targets)


def with_batch(specs: Any, batch: int | None) -> Any:
    return tree.map_structure(lambda s: Spec((batch, *s.shape[1:]), s.dtype), specs)


def made_up(specs: Any) -> Any:
    """Return made-up arrays to measure with. Integers are zero, a valid token and class."""

    def array(spec: Spec) -> np.ndarray:
        if keras.backend.is_float_dtype(spec.dtype):
            return np.random.default_rng(0).random(spec.shape, "float32").astype(spec.dtype)
        if spec.dtype == "string":
            return np.full(spec.shape, b"", object)
        return np.zeros(spec.shape, spec.dtype)

    return tree.map_structure(array, specs)


def describe(specs: Any) -> str:
    return " and ".join(f"{s.dtype} {s.shape}" for s in tree.flatten(specs))


def name_of(item: Any) -> str:
    """Return the name of a loss or a metric, given in any of the forms that `compile` takes."""
    if item is None or isinstance(item, str):
        return item or "none"
    if any(isinstance(item, each.losses.Loss | each.metrics.Metric) for each in imported()):
        logits = "(from_logits=True)" if getattr(item, "from_logits", False) else ""
        return type(item).__name__ + logits
    return getattr(item, "__name__", None) or getattr(item, "name", type(item).__name__)


def _symbolic_outputs(model: Any, inputs: Any) -> Any:
    sized = with_batch(inputs, tree.flatten(inputs)[0].shape[0] or _SOME_BATCH)
    if is_keras_2(model):
        import tensorflow as tf

        specs = tree.map_structure(lambda s: tf.TensorSpec(s.shape, s.dtype), sized)
        return tf.function(lambda x: model(x)).get_concrete_function(specs).structured_outputs
    symbolic = tree.map_structure(lambda s: keras.KerasTensor(s.shape, s.dtype), sized)
    return model.compute_output_spec(symbolic) if model.built else model(symbolic)


def _declared_inputs(model: Any) -> Any:
    if inputs := getattr(model, "inputs", None):
        nest = getattr(model, "input", inputs) if len(inputs) > 1 or _is_named(model) else inputs[0]
        return tree.map_structure(Spec.of, nest)
    return None


def _filled(spec: Spec, varied: Dimension) -> Spec:
    last = len(spec.shape) if varied is SIDE else 1
    sizes = (size or varied.first for size in spec.shape[1 : last + 1])
    return Spec((spec.shape[0], *sizes, *spec.shape[last + 1 :]), spec.dtype)


def _is_named(model: Any) -> bool:
    return isinstance(getattr(model, "input", None), dict)


def _suits(sizes: Sequence[int], declared: Sequence[int | None]) -> bool:
    pairs = zip(sizes, declared, strict=False)
    return len(sizes) == len(declared) and all(own in (None, size) for size, own in pairs)


def _spec(batch: int | None, shape: InputShape, dtype: str) -> Spec:
    dtype = _DTYPE_ALIASES.get(shape.dtype or "", shape.dtype or dtype)
    try:
        return Spec((batch, *shape.sizes), keras.backend.standardize_dtype(dtype))
    except ValueError:
        raise ValueError(f"unknown dtype {shape.dtype!r}: use one such as int32") from None


def _last_activation(layer: Any) -> str:
    while getattr(layer, "layers", None):
        layer = layer.layers[-1]
    if (own := keras_of(layer)) and isinstance(layer, own.layers.Softmax):
        return "softmax"
    return getattr(getattr(layer, "activation", None), "__name__", "")
