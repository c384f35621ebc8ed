import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs_of(notebook):
    return [output for cell in notebook["cells"] for output in cell.get("outputs", [])]


def count_pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs_of(notebook))


@each_notebook
def test_a_notebook_is_stored_with_its_pictures_and_without_logs_or_paths(path):
    notebook = json.loads(path.read_bytes())
    assert count_pictures(notebook)
    for output in outputs_of(notebook):
        assert output["output_type"] != "error"
        assert output.get("name") != "stderr"
        text = "".join(output.get("text") or output["data"]["text/plain"])
        assert not re.search(r"(^|[\s\"'(])/\w+/", text)


@pytest.mark.slow
@each_notebook
def test_a_notebook_runs_and_draws_its_pictures(path, tmp_path, monkeypatch):
    python = sys.executable
    if "keras_hub" in path.read_text(encoding="utf-8"):
        python = os.environ.get("MEMSAVER_FINETUNE_PYTHON") or pytest.skip("needs KerasHub")
    if "import trl" in path.read_text(encoding="utf-8"):
        python = os.environ.get("MEMSAVER_TORCH_PYTHON") or pytest.skip("needs TRL")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    copy = shutil.copy(path, tmp_path)
    subprocess.run([Path(python).with_name("jupyter-execute"), "--inplace", copy], check=True)
    stored, run = (json.loads(Path(file).read_bytes()) for file in (path, copy))
    assert count_pictures(run) == count_pictures(stored)
