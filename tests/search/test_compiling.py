import os
import runpy

import numba
import pytest

SOURCE = """
from memsaver.search.compiling import cached

@cached()
def double(x):
    return 2 * x
"""


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """Makes the function as a new process would, with no cache folder but the one beside it."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("HOME", os.devnull)
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    (tmp_path / "module.py").write_text(SOURCE)
    return lambda: runpy.run_path(str(tmp_path / "module.py"), run_name=__name__)["double"]


def is_cached(function):
    assert function(21) == 42
    return bool(function.dispatcher.stats.cache_hits)


@pytest.mark.parametrize("damaged", ["*.nbi", "*.nbc"])
def test_a_damaged_cache_is_replaced(fresh, tmp_path, damaged):
    assert [is_cached(fresh()), is_cached(fresh())] == [False, True]
    (path,) = tmp_path.rglob(damaged)
    path.write_bytes(path.read_bytes()[:40])
    assert [is_cached(fresh()), is_cached(fresh())] == [False, True]


def test_code_compiles_where_nothing_can_be_written(fresh, tmp_path):
    (tmp_path / "__pycache__").touch()  # root ignores modes
    assert [is_cached(fresh()), is_cached(fresh())] == [False, False]
