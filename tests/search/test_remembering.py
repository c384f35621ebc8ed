import subprocess
import sys

import pytest

from memsaver.core.graph import Graph, Node, Value
from memsaver.search import remembering

SECOND_PROCESS = """
import sys, keras, memsaver, tensorflow as tf
layers = [keras.layers.Dense(64, "gelu") for _ in range(8)]
model = keras.Sequential([keras.Input((64,)), *layers])
model.compile("adam", "mse")
rows = tf.TensorSpec((2048, 64))
print(memsaver.plan(model, rows, rows).schedule, "memsaver.search.anneal" in sys.modules)
"""


def line(length, size):
    nodes = tuple(Node((i - 1,) if i else (), (i,), 1.0) for i in range(length))
    return Graph(nodes, (Value(size),) * length)


def test_an_answer_outlives_the_process_for_the_same_graph_terms_and_version(monkeypatch):
    def answer(graph, terms, searched):
        remembering.forget()
        return remembering.remembered(graph, terms, lambda: searched)

    assert answer(line(100, 1), ("a",), (1,)) == answer(line(100, 1), ("a",), (2,)) == (1,)
    assert answer(line(100, 2), ("a",), (3,)) == (3,)
    assert answer(line(100, 1), ("b",), (4,)) == (4,)
    monkeypatch.setattr(remembering, "_version", lambda: "next")
    assert answer(line(100, 1), ("a",), (5,)) == (5,)


@pytest.mark.slow
def test_a_second_process_with_the_same_step_does_no_search(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMSAVER_CACHE_DIR", str(tmp_path))
    first, second = (
        subprocess.check_output([sys.executable, "-c", SECOND_PROCESS], text=True) for _ in range(2)
    )
    assert first.endswith("True\n") and second == first.replace("True\n", "False\n")
