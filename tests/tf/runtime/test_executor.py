import json
import random
import subprocess
import sys

import pytest

from memsaver.core.graph import Borrowed, Graph, Node, Value
from memsaver.core.simulator import simulate
from memsaver.machine.runtime import Simulated
from memsaver.tf.runtime.bfc import Heap, Refused
from memsaver.tf.runtime.executor import Executor

MIB = 2**20

REAL_ALLOCATOR = """
import json, os, sys
os.environ |= {"TF_ENABLE_ONEDNN_OPTS": "0", "TF_CPU_ALLOCATOR_USE_BFC": "true"}
import tensorflow as tf
held, found = {}, []
for key, size in json.loads(sys.argv[1]):
    if size:
        held[key] = tf.raw_ops.Empty(shape=[size], dtype=tf.uint8)
    else:
        del held[key]
    found.append(tf.config.experimental.get_memory_info("CPU:0")["current"])
print(json.dumps(found))
"""


def test_a_chunk_is_split_only_if_the_rest_is_as_large():
    heap = Heap(8 * MIB)
    assert heap.allocate(3 * MIB)[0] == 3 * MIB
    assert heap.allocate(3 * MIB)[0] == 5 * MIB
    assert heap.in_use_bytes == 8 * MIB


def test_free_neighbours_merge_but_regions_do_not():
    heap = Heap()
    halves = [heap.allocate(MIB), heap.allocate(MIB)]
    whole = heap.allocate(4 * MIB)
    for chunk in (*halves, whole):
        heap.free(chunk)
    assert heap.allocate(2 * MIB) == (2 * MIB, 0)
    assert heap.allocate(5 * MIB)[1] > whole[1]


@pytest.mark.slow
def test_the_heap_counts_as_tensorflows_allocator_does():
    draw, heap, held, events, expected = random.Random(0), Heap(), {}, [], []
    for key in range(200):
        if len(held) > 12:
            heap.free(held.pop(old := draw.choice(sorted(held))))
            events.append((old, 0))
        else:
            held[key] = heap.allocate(size := draw.randrange(3 * MIB, 12 * MIB))
            events.append((key, size))
        expected.append(heap.in_use_bytes)
    output = subprocess.check_output([sys.executable, "-c", REAL_ALLOCATOR, json.dumps(events)])
    assert json.loads(output) == pytest.approx(expected, abs=2**16)


def test_the_replay_wastes_something_and_less_than_it_holds():
    sizes = [(1 + index % 3) * MIB for index in range(30)]
    nodes = tuple(Node(tuple(range(max(i - 5, 0), i)), (i,), 1.0) for i in range(30))
    graph = Graph(nodes, tuple(map(Value, sizes)))
    timeline = simulate(graph, graph.plain)
    assert (
        1 < Executor().peak_bytes(Simulated(graph, graph.plain, timeline)) / timeline.peak_bytes < 2
    )


def test_a_write_before_the_last_use_of_a_read_holds_a_copy():
    read, use, write = Node((), (0,), 0), Node((0,), (1,), 0), Node((), (), 0)
    graph = Graph((read, use, write), (Value(0), Value(10)), borrowed=(Borrowed((0,), 100, 2),))
    assert simulate(graph, (0, 1, 2)).peak_bytes == 10
    assert simulate(graph, (0, 1, 2, 1)).peak_bytes == 110


def test_a_limit_refuses_what_no_region_can_hold_though_enough_is_free():
    heap = Heap(8 * MIB, limit_bytes=15 * MIB)
    for _ in range(2):
        heap.allocate(3 * MIB)
    heap.allocate(3 * MIB)
    with pytest.raises(Refused):
        heap.allocate(5 * MIB)
    assert heap.in_use_bytes == 11 * MIB


def test_the_least_limit_allows_for_holes_where_tensors_are_large():
    def over_what_is_held(count):
        nodes = (*(Node((), (i,), 1) for i in range(count)), Node(tuple(range(count)), (), 1))
        graph = Graph(nodes, (Value(330 * MIB // count),) * count)
        timeline = simulate(graph, graph.plain)
        return Executor().least_limit(Simulated(graph, graph.plain, timeline), 60 * MIB) / (
            390 * MIB
        )

    assert 1 <= over_what_is_held(500) < 1.05 < 1.15 < over_what_is_held(5) < 2


def test_a_loop_over_chunks_needs_holes_for_its_largest_tensors():
    graph = Graph((Node((), (), 1, scratch_bytes=330 * MIB),), ())
    timeline = simulate(graph, graph.plain)

    def limit(largest_bytes):
        executor = Executor(chunked={0: largest_bytes})
        return executor.least_limit(Simulated(graph, graph.plain, timeline), 60 * MIB)

    assert limit(66 * MIB) > 1.1 * limit(MIB)
