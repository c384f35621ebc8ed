"""Tells whether the user has named a model for PyTorch, without importing that."""

import os
import re
from pathlib import Path
from typing import Any

from memsaver import frameworks
from memsaver.tools.dimensions import LENGTH
from memsaver.tools.functions import Built
from memsaver.tools.options import Options


def read_workload(source: Any, options: Options) -> Any:
    if isinstance(source, str | os.PathLike):
        source = os.path.expanduser(os.fspath(source).strip())
        if not _is_for_transformers(source, options):
            return None
    else:
        source = Built("", *source) if isinstance(source, tuple) and len(source) == 2 else source
        source = source if isinstance(source, Built) else Built("", source, None)
        torch = frameworks.TORCH
        if not (torch.is_imported and frameworks.load(torch.entry_points).is_module(source.model)):
            return None
    frameworks.first_installed("a model of Transformers", [frameworks.TORCH])
    return frameworks.load("memsaver.tools.torch_workload").TorchWorkload(source, options)


def _is_for_transformers(text: str, options: Options) -> bool:
    path = Path(text)
    if path.is_dir() or (path.is_file() and path.name == "config.json"):
        return True
    # A name with no owner is taken for one of keras.applications, unless an option says otherwise.
    is_a_name = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", text)
    has_an_owner = "/" in text and not path.parent.is_dir()
    is_a_file = path.exists() or path.suffix.lower() in (".keras", ".h5", ".py")
    has_tokens = options.length or options.varied is LENGTH
    return bool(is_a_name and not is_a_file and (has_an_owner or has_tokens or options.lora))
