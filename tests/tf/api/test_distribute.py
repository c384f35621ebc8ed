import json
import os
import socket
import subprocess
import sys

import pytest
import tensorflow as tf

import memsaver
from tests.helpers import HELPERS
from tests.helpers.steps import X, assert_close, peak, tape_step

SCRIPT = HELPERS / "distributed_run.py"


def printed_by(commands, environments=({}, {})):
    processes = [
        subprocess.Popen(
            [sys.executable, SCRIPT, *command], stdout=subprocess.PIPE, env=os.environ | own
        )
        for command, own in zip(commands, environments, strict=False)
    ]
    try:
        return [json.loads(process.communicate(timeout=600)[0]) for process in processes]
    finally:
        for process in processes:
            process.kill()


def two_workers():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = [str(server.getsockname()[1]) for server in (a, b)]
    return [["worker", index, *ports] for index in "01"]


@pytest.mark.slow
@pytest.mark.parametrize("commands", [lambda: [["mirrored"]], two_workers])
def test_two_replicas_end_with_the_plain_weights_in_less_memory(commands):
    for results in printed_by(commands()):
        assert set(results) == {"through_run", "through_fit"}
        for result in results.values():
            assert result["less_by"] >= 2.5
            assert result["error"] < 1e-3


@pytest.mark.slow
def test_workers_with_different_memory_and_data_end_with_one_plan():
    common = {"ONLY_AGREEMENT": "1", "TF_ENABLE_ONEDNN_OPTS": "0"}
    limits = [common | {"TF_CPU_BFC_MEM_LIMIT_IN_MB": size} for size in ("1000", "180")]
    first, second = printed_by(two_workers(), limits)
    assert first == second
    budget_bytes, peak_bytes, _ = first
    assert 3 * 4 * 2**20 < peak_bytes <= budget_bytes < 180 * 2**20


def test_a_step_that_is_handed_to_strategy_run_is_planned():
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    step, plain = (wrap(tape_step, autograph=False) for wrap in (memsaver.function, tf.function))
    assert_close(strategy.run(step, (X, 16)), plain(X, 16))
    assert peak(strategy.run, step, (X, 16)) < 0.7 * peak(plain, X, 16)
    assert memsaver.plan_of(step).overhead > 0
