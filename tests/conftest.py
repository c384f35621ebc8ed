import gc
import os
import sys
import tempfile

import pytest

from tests.helpers import ROOT

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")  # keeps statistics without oneDNN
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")  # the measured figures in the tests are a CPU's
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads spin, and starve on a busy machine
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
_CACHE = tempfile.TemporaryDirectory()  # the user's own is neither read nor filled
os.environ["MEMSAVER_CACHE_DIR"] = _CACHE.name
os.environ["PYTHONPATH"] = str(ROOT)  # the processes that tests start import this checkout


# Imported when first used, so that tests of the planner start without TensorFlow.
@pytest.fixture
def x():
    from tests.helpers.blocks import ROWS, WIDTH, normal

    return normal(ROWS, WIDTH)


@pytest.fixture
def weights():
    from tests.helpers.blocks import make_weights

    return make_weights(10)


@pytest.fixture(autouse=True)
def heap_without_holes():
    """Earlier tests leave holes in the heap, and the allocator counts a hole that it uses whole.

    It uses the smallest that fits, so these tensors take them all.
    """
    gc.collect()
    gc.freeze()  # or every collection, as in `measure`, walks all that earlier tests have left
    tf, sizes = sys.modules.get("tensorflow"), [2**20, 2**18, 2**16] * 64
    yield tf and [tf.raw_ops.Empty(shape=[size], dtype=tf.uint8) for size in sizes]
