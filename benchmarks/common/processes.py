"""Worker processes, and the environment that a job runs in."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_CHECKOUT = Path(__file__).parents[2]


def run_worker(
    module: str, *arguments: str | Path, env: dict[str, str], **options: Any
) -> subprocess.CompletedProcess:
    """Run a module of this package in a new process, which finds it from any working folder."""
    path = os.pathsep.join(filter(None, (env.get("PYTHONPATH"), str(_CHECKOUT))))
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.run(command, env=env | {"PYTHONPATH": path}, **options)


@contextlib.contextmanager
def empty_cache() -> Iterator[None]:
    """Hide memsaver's earlier plans and op times from this process and from those it starts."""
    earlier = os.environ.get("MEMSAVER_CACHE_DIR")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MEMSAVER_CACHE_DIR"] = folder
        try:
            yield
        finally:
            del os.environ["MEMSAVER_CACHE_DIR"]
            os.environ.update({} if earlier is None else {"MEMSAVER_CACHE_DIR": earlier})
