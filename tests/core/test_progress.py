import threading

import pytest

from memsaver.core import progress
from tests.helpers.terminal import impatient_terminal, shown_during


def test_nested_work_shares_a_line_that_is_erased_even_after_an_error():
    threads = threading.active_count()
    with impatient_terminal() as read_until:
        with pytest.raises(KeyError), progress.busy("planning"):
            for item in progress.track("abcd", "searching"):
                if item == "c":
                    assert "memsaver, " in read_until(" s: planning, searching 50%")
                    raise KeyError
        assert read_until("\r" + " " * len("memsaver, 0 s: planning")).endswith(" \r")
    assert threading.active_count() == threads


def test_work_within_the_patience_shows_nothing():
    def work():
        progress.PATIENCE_SECONDS = 1e6
        assert list(progress.track("ab", "searching")) == ["a", "b"]

    assert shown_during(work) == ""


def test_a_pipe_gets_nothing(monkeypatch, capfd):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0.0)
    threads = threading.active_count()
    with progress.busy("planning"):
        assert threading.active_count() == threads
    assert capfd.readouterr() == ("", "")
