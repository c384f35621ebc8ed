"""Loading the Keras model that the user named: a file or an application."""

import contextlib
import json
import os
import warnings
import zipfile
from pathlib import Path
from typing import Any

import keras

from memsaver.tools.functions import cause_of
from memsaver.tools.options import Options, find_name

_FORMS = (
    "a .keras file, a keras.applications name, a Transformers folder or name, or module:function"
)
# The input shape for a `keras.applications` model that leaves its image size open.
_USUAL_IMAGE = (224, 224, 3)


def is_an_application(source: Any) -> bool:
    """Return whether `source` is a name to look up in `keras.applications`, and not a file."""
    text = os.fspath(source).strip() if isinstance(source, str | os.PathLike) else None
    return text is not None and not (text.lower().endswith(".keras") or os.path.isfile(text))


def load_model(source: str | os.PathLike[str], options: Options) -> keras.Model:
    """Load or build the named model. Nothing is downloaded."""
    text = os.fspath(source).strip()
    if not is_an_application(source):
        return _from_file(Path(text).expanduser(), options.precision)
    if any(mark in text for mark in "./\\:") or not text:
        raise FileNotFoundError(f"there is no model file {text!r}: give {_FORMS}")
    return _from_applications(text, options)


def _from_file(path: Path, precision: str | None) -> keras.Model:
    if not path.is_file():
        raise FileNotFoundError(f"there is no model file {str(path)!r}")
    if path.suffix != ".keras":  # safe mode does not cover the older formats
        raise ValueError(f"{str(path)!r} is not named *.keras: give {_FORMS}")
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{str(path)!r} is damaged or cut off: a .keras file is a zip archive")
    try:
        with warnings.catch_warnings():  # a model saved before training has no optimizer state
            warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
            model = keras.saving.load_model(path, safe_mode=True)
    except Exception as error:  # Keras, zipfile and h5py each raise their own types
        cause = cause_of(error)
        if _is_of_keras_2(path):
            reason = "is a Keras 2 file, whose own loader may run code that the file names"
        elif "safe_mode" in str(error) or "unsafe_deserialization" in str(error):
            reason = "holds Python code, such as a Lambda layer, which safe mode does not run"
        elif "Could not locate" in cause:
            reason = f"needs code that is not imported ({cause.partition('. ')[0]})"
        else:
            raise ValueError(f"{str(path)!r} is damaged or unreadable ({cause})") from error
        raise ValueError(
            f"{str(path)!r} {reason}. Write a function that returns the model, "
            "and name it as module:function."
        ) from error
    if not isinstance(model, keras.Model):
        raise ValueError(f"{str(path)!r} holds a {type(model).__name__}, not a model")
    if precision:
        # The layers were saved with their own dtype policies, so the model is rebuilt from its
        # config. That loses the weights, which a plan does not need.
        config = _with_policy(keras.saving.serialize_keras_object(model), precision)
        model = keras.saving.deserialize_keras_object(config, safe_mode=True)
    return model


def _is_of_keras_2(path: Path) -> bool:
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:  # it may be damaged
        return json.loads(archive.read("metadata.json"))["keras_version"].startswith("2.")
    return False


def _with_policy(config: Any, precision: str) -> Any:
    if isinstance(config, list | tuple):
        return type(config)(_with_policy(part, precision) for part in config)
    if not isinstance(config, dict):
        return config
    if config.get("class_name") in ("DTypePolicy", "FloatDTypePolicy"):
        return config | {"config": {"name": precision}}
    return {key: _with_policy(value, precision) for key, value in config.items()}


def _from_applications(typed: str, options: Options) -> keras.Model:
    names = [name for name in dir(keras.applications) if name[0].isupper()]
    name = find_name(typed, names, "keras.applications model")
    build = getattr(keras.applications, name)
    sizes = options.input_shapes[0].sizes if options.input_shapes else None
    try:
        model = build(weights=None, input_shape=sizes)
    except ValueError as error:
        raise ValueError(f"cannot build {name} ({cause_of(error)})") from error
    if None in model.input_shape[1:]:
        model = build(weights=None, input_shape=_USUAL_IMAGE)
    return model
