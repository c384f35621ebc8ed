"""The CPU time of the first `train_on_batch` of a deep transformer: plain, and with memsaver.

    python -m benchmarks tf-first-call 25 100

Each figure is from a process of its own. memsaver runs twice: with an empty cache, and then with
what that run has left there.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import multiprocessing
import time

from benchmarks.common import options, processes
from benchmarks.models.tf_sizes import SIZES


def first_call_seconds(depth: int, is_planned: bool) -> float:
    import keras

    import memsaver
    from benchmarks.models import tf_workloads

    sizes = SIZES["gpt"]["medium"] | {"depth": depth, "batch": 4, "length": 128}
    work = tf_workloads.build("gpt", sizes)
    model = keras.Sequential([keras.Input(work.x.shape[1:], dtype="int32"), work.stem])
    model = keras.Sequential([model, *work.blocks, work.head])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    began = time.process_time()
    if is_planned:
        memsaver.checkpoint_model(model)
    model.train_on_batch(work.x, work.y)
    return time.process_time() - began


def main(argv: list[str] | None = None) -> None:
    parser = options.new_parser(__name__, __doc__)
    parser.add_argument("depths", nargs="+", type=options.positive)
    depths = parser.parse_args(argv).depths
    print("layers     plain  memsaver     again  (seconds of CPU)")
    with processes.empty_cache():
        for depth in depths:
            with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
                found = [pool.apply(first_call_seconds, (depth, p)) for p in (False, True, True)]
            print(f"{depth:6}" + "".join(f"{seconds:10.1f}" for seconds in found), flush=True)
