"""Writes the graph before and after each pass for TensorBoard, if `MEMSAVER_DUMP_GRAPHS=dir`."""

import itertools
import os
import re

import tensorflow as tf

from memsaver.tf.private import eager

_PLANS = itertools.count(1)


class Dumper:
    """Writes the graph as it is now, and again on each `dump`."""

    def __init__(self, graph: tf.Graph) -> None:
        self._graph, self._passes = graph, itertools.count()
        self._folder = os.environ.get("MEMSAVER_DUMP_GRAPHS")
        if self._folder:
            name = re.sub(r"\W", "_", getattr(graph, "name", "graph"))
            self._folder = os.path.join(self._folder, f"{os.getpid()}-{next(_PLANS)}-{name}")
        self._write("before")

    def dump(self, finished_pass: str) -> None:
        self._write(f"after_{finished_pass}")

    def _write(self, label: str) -> None:
        if not self._folder:
            return
        graph_def = self._graph.as_graph_def(add_shapes=True)
        with eager.eager_mode():
            run = os.path.join(self._folder, f"{next(self._passes)}-{label}")
            writer = tf.summary.create_file_writer(run)
            with writer.as_default(), tf.summary.record_if(True):
                tf.summary.graph(graph_def)
            writer.close()
