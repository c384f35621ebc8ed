"""Builds a model of Transformers from its config alone, and makes up a batch for it."""

import importlib
import inspect
import os
import warnings
from typing import Any

import torch

from memsaver.tools.functions import cause_of
from memsaver.tools.options import Options

_USUAL_LENGTH = 2048
_OR_A_FUNCTION = (
    "Write a function that ends in `return model, batch`, and name it as file.py:function."
)


def _imported(package: str, needed_by: str) -> Any:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError:
        raise ImportError(f"{needed_by} needs {package}. Run pip install {package}") from None


def from_config(source: str) -> torch.nn.Module:
    """Return the model on the meta device. No weight is read, and no remote code runs."""
    transformers = _imported("transformers", f"the model {source!r}")
    if os.path.isdir(source) and not os.path.isfile(os.path.join(source, "config.json")):
        raise FileNotFoundError(
            f"the folder {source!r} has no config.json, so it is no model of Transformers"
        )
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        if "trust_remote_code" in str(error):
            raise ValueError(
                f"{source!r} has code of its own, which memsaver does not run. {_OR_A_FUNCTION}"
            ) from error
        if not os.path.exists(source):
            raise FileNotFoundError(
                f"there is no model file or folder {source!r}, and the Hub gives no config for "
                f"that name ({cause_of(error)})"
            ) from error
        raise ValueError(f"cannot read the config of {source!r} ({cause_of(error)})") from error
    text = config.get_text_config()
    text.use_cache, text.pad_token_id = False, getattr(text, "pad_token_id", None) or 0
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    kind = next((each for each in named if _is_a_model(each, transformers)), None)
    with torch.device("meta"):
        model = kind(config) if kind else transformers.AutoModelForCausalLM.from_config(config)
    return model.to(config.dtype or torch.float32).train()


def _is_a_model(kind: Any, transformers: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)


def with_lora(model: torch.nn.Module, rank: int) -> torch.nn.Module:
    peft = _imported("peft", "LoRA")
    with torch.device(next(model.parameters()).device), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # which PEFT then sets by itself
        return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))


def check_length(model: Any, length: int) -> None:
    """Raise `ValueError` if the model has a table of positions that is shorter than `length`."""
    most = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not most or length <= most:
        return
    tables = (part for part in model.modules() if isinstance(part, torch.nn.Embedding))
    words = model.get_input_embeddings()
    if any(table.num_embeddings - most in (0, 2) and table is not words for table in tables):
        raise ValueError(
            f"this model has learned {most} positions, and cannot take a length of {length}"
        )


def batch_for(model: Any, options: Options) -> dict[str, torch.Tensor]:
    """Return one example, with labels if the model takes some, as its keywords."""
    config, name = model.config, model.main_input_name
    if name == "input_ids" and not options.input_shapes:
        most = getattr(config.get_text_config(), "max_position_embeddings", None)
        # Some models count two more positions than they take.
        length = options.length or min(_USUAL_LENGTH, most // 8 * 8 if most else _USUAL_LENGTH)
        check_length(model, length)
        given = torch.ones(1, length, dtype=torch.long)
    elif options.input_shapes:
        dtype = torch.long if name == "input_ids" else model.dtype
        given = torch.ones(1, *options.input_shapes[0].sizes, dtype=dtype)
    elif isinstance(size := getattr(config, "image_size", None), int):
        given = torch.ones(1, getattr(config, "num_channels", 3), size, size, dtype=model.dtype)
    else:
        raise ValueError(
            f"the shape of {name} is unknown: give it without the batch, "
            'as in input_shape="3x224x224"'
        )
    task = type(model).__name__
    if "labels" not in inspect.signature(model.forward).parameters:
        return {name: given}
    if task.endswith("Classification") and not task.endswith("TokenClassification"):
        return {name: given, "labels": torch.zeros(1, dtype=torch.long)}
    length = given.shape[1] if name == "input_ids" else options.length
    if not length:
        raise ValueError(
            f"the labels of a {task} are unknown. Give their length, or else name a function "
            "that ends in `return model, batch`."
        )
    return {name: given, "labels": torch.ones(1, length, dtype=torch.long)}
