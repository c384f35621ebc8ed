"""Programs whose plans a release has written. They use public names only.

With that release installed, this writes them: python released_programs.py FOLDER
"""

import sys
from pathlib import Path

import keras
import networkx as nx
import tensorflow as tf

import memsaver

X = tf.random.stateless_normal((2048, 128), (1, 2))
WEIGHT = tf.Variable(X[:128] / 12)


def model():
    keras.utils.set_random_seed(0)
    kinds = (lambda: keras.layers.Dense(128, "tanh"), lambda: keras.layers.Dropout(0.1))
    found = keras.Sequential([keras.Input((128,)), *(kind() for _ in range(10) for kind in kinds)])
    found.compile("adam", "mse", jit_compile=False)
    return found


def digraph():
    graph = nx.path_graph(40, nx.DiGraph)
    graph.add_edges_from((node, 39 - node) for node in range(20))
    nx.set_node_attributes(graph, 100, "bytes")
    nx.set_node_attributes(graph, 1.0, "seconds")
    return graph


def _step(forward):
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(forward(x) ** 2)
        return tape.gradient(loss, WEIGHT)

    return step


def _chain(h, length=24):
    for _ in range(length):
        h = tf.tanh(h @ WEIGHT)
    return h


def _loop(x):
    body = lambda i, h: (i + 1, _chain(h, 1))  # noqa: E731
    return tf.while_loop(lambda i, _: i < 150, body, (0, x[:512]), maximum_iterations=150)[1]


def _branch(x):
    h = _chain(x * tf.random.uniform(X.shape, 1, 1), 12)
    return _chain(tf.cond(h[0, 0] > 0, lambda: _chain(h, 2), lambda: h), 12)


def _logits(x):
    return tf.reduce_logsumexp(_chain(x, 2) @ tf.tile(WEIGHT, (1, 32)), axis=1)


# Each step, with the options that it was planned with.
STEPS = {
    "chain": (_step(_chain), {"budget": "12MiB"}),
    "compiled": (_step(_chain), {"jit_compile": True}),
    "loop": (_step(_loop), {"budget": "6MiB"}),
    "branch": (_step(_branch), {}),
    "split": (_step(_logits), {}),
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    memsaver.plan(model(), X, X).save(folder / "model.json")
    memsaver.plan(digraph(), budget=700).save(folder / "digraph.json")
    for name, (step, options) in STEPS.items():
        memsaver.plan(step, X, **options).save(folder / f"{name}.json")
