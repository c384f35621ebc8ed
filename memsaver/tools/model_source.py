"""Loading the Keras model that the user named: a file, an application or `module:function`."""

import contextlib
import importlib
import json
import os
import re
import runpy
import sys
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras

from memsaver.keras import versions
from memsaver.tools.options import Options, find_name

_FORMS = "a .keras file, a keras.applications name or module:function"
# The input shape for a `keras.applications` model that leaves its image size open.
_USUAL_IMAGE = (224, 224, 3)
_AFTER_THE_CAUSE = re.compile(r"^\s*(?:Call a|A)rguments received", re.MULTILINE)


def load_model(source: str | os.PathLike[str], options: Options) -> tuple[Any, Any]:
    """Load or build the named model, and return it with its batch. Nothing is downloaded.

    The batch is `None` unless `source` is a function that returns one.
    """
    text = os.fspath(source).strip()
    if text.lower().endswith(".keras") or os.path.isfile(text):
        return _from_file(Path(text).expanduser(), options.precision), None
    if ":" in text and text.rpartition(":")[2].removesuffix("()").isidentifier():
        return _from_function(text.removesuffix("()"), options.precision)
    if any(mark in text for mark in "./\\:") or not text:
        raise FileNotFoundError(f"there is no model file {text!r}: give {_FORMS}")
    return _from_applications(text, options), None


def cause_of(error: BaseException) -> str:
    """Return an error's root cause on one line, without the pages of context that Keras adds."""
    while error.__cause__ or (error.__context__ and not error.__suppress_context__):
        error = error.__cause__ or error.__context__  # type: ignore[assignment]
    text = str(error).replace("\x1b[1m", "").replace("\x1b[0m", "")
    lines = [line.strip() for line in _AFTER_THE_CAUSE.split(text)[0].splitlines()]
    if text.startswith("in user code"):  # AutoGraph puts the stack first
        del lines[: max((at for at, line in enumerate(lines) if "Error: " in line), default=0)]
    said = " ".join(line for line in lines if line and not line.startswith("Exception encountered"))
    name = type(error).__name__
    return said if said.startswith(name) else f"{name}: {said}"


@contextlib.contextmanager
def precision_of_new_layers(precision: str | None) -> Iterator[None]:
    with contextlib.ExitStack() as restoring:
        for package in versions.imported() if precision else ():
            policies = package.mixed_precision
            restoring.callback(policies.set_global_policy, policies.global_policy())
            policies.set_global_policy(precision)
        yield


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


def _from_function(source: str, precision: str | None) -> tuple[Any, Any]:
    where, _, name = source.rpartition(":")
    is_file = where.endswith(".py")
    if is_file and not os.path.isfile(where):
        raise FileNotFoundError(f"there is no file {where!r}")
    folder = os.path.dirname(os.path.abspath(where)) if is_file else os.getcwd()
    sys.path.insert(0, folder)  # as `python` would, for the script or for `-m`
    arguments, sys.argv = sys.argv, [where]  # a script may parse them as it is imported
    try:
        try:
            names = runpy.run_path(where) if is_file else vars(importlib.import_module(where))
        except (Exception, SystemExit) as error:
            raise ValueError(f"cannot import {where!r} ({cause_of(error)})") from error
        if name not in names:
            raise ValueError(f"{where!r} has no function {name!r}")
        if versions.is_model(names[name]) or not callable(names[name]):
            raise ValueError(f"{source} is not a function: name one that returns the model")
        try:
            built = _built(names[name], precision)
        except (Exception, SystemExit) as error:
            raise ValueError(f"{source}() failed ({cause_of(error)})") from error
    finally:
        sys.path.remove(folder)
        sys.argv = arguments
    model, batch = built if isinstance(built, tuple) and len(built) == 2 else (built, None)
    if not versions.is_model(model):
        raise ValueError(
            f"{source}() returned a {type(model).__name__}: return a Keras model, or a model and "
            "one batch, as in `return model, (x, y)`"
        )
    return model, batch


def _built(build: Callable[[], Any], precision: str | None) -> Any:
    before = versions.imported()
    with precision_of_new_layers(precision):
        model = build()
    # If `build` imported Keras 2, that still had the default policy, so build again.
    if precision and versions.imported() != before:
        return _built(build, precision)
    return model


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
