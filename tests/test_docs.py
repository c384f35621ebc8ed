import doctest
import inspect
import re
import runpy
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import memsaver

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def in_its_tier(page):
    is_quick = page.name in ("README.md", "jax.md", "pytorch.md")
    return pytest.param(page, id=page.name, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize("page", [in_its_tier(page) for page in PAGES if examples(page)])
def test_examples_run_and_save_memory(page, tmp_path, monkeypatch):
    """A step that saves nothing warns, which is an error here."""
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "examples.py"  # AutoGraph needs the source in a file
    script.write_text("\n".join(examples(page)), encoding="utf-8")
    assert "memsaver" in runpy.run_path(str(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


PUBLIC = [getattr(memsaver, name) for name in memsaver.__all__]
FUNCTIONS = [item for item in PUBLIC if inspect.isfunction(item)]
FUNCTIONS += [getattr(memsaver.commands, name) for name in memsaver.commands.__all__]


@pytest.mark.filterwarnings("ignore::memsaver.NothingSavedWarning")
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: f"{f.__module__}.{f.__name__}")
def test_a_public_function_has_an_example_that_runs(function):
    names = {"tf": tf, "keras": keras, "np": np, "memsaver": memsaver, function.__name__: function}
    test = doctest.DocTestParser().get_doctest(function.__doc__, names, function.__name__, "", 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed
