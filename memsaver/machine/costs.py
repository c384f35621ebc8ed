"""Estimates an op's time and scratch memory from its arithmetic and the bytes that it moves."""

import enum
from dataclasses import dataclass

from memsaver.machine.accelerators import H100, Accelerator, Precision


class Kind(enum.Enum):
    """A class of ops that a device runs at about the same rate."""

    COPY = enum.auto()
    ELEMENTWISE = enum.auto()
    BROADCAST = enum.auto()
    SELECT = enum.auto()
    SQUASHING = enum.auto()
    TRANSCENDENTAL = enum.auto()
    SOFTMAX = enum.auto()
    REDUCTION = enum.auto()
    SHUFFLE = enum.auto()
    POOL_GRADIENT = enum.auto()
    RANDOM = enum.auto()
    PRODUCT = enum.auto()
    BATCHED_PRODUCT = enum.auto()
    CONVOLUTION = enum.auto()
    INPUT_GRADIENT = enum.auto()
    FILTER_GRADIENT = enum.auto()
    OTHER = enum.auto()


CONVOLUTIONS = frozenset({Kind.CONVOLUTION, Kind.INPUT_GRADIENT, Kind.FILTER_GRADIENT})
CONTRACTIONS = CONVOLUTIONS | {Kind.PRODUCT, Kind.BATCHED_PRODUCT}


@dataclass(frozen=True, slots=True)
class Work:
    kind: Kind
    moved_bytes: int
    amount: int  # floating-point operations for a product or a convolution, and elements otherwise
    precision: Precision = Precision.FAST_FLOAT32  # what an accelerator multiplies in
    passes: int = 1  # how often a product is repeated, to get more digits than its format has


@dataclass(frozen=True, slots=True)
class Cost:
    seconds: float
    scratch_bytes: int = 0


@dataclass(frozen=True)
class Target:
    """The device and the runtime that a step runs on."""

    is_gpu: bool = False  # also true for any other accelerator
    onednn: bool = False
    compiled: bool = False  # XLA compiles the whole step
    clustered: bool = False  # XLA compiles the parts that TensorFlow's auto-clustering picks
    accelerator: Accelerator = H100
    issue_seconds: float = 0.0  # the host's time for each op, where Python calls them one by one


# Only the ratios between these rates matter. The CPU's are fitted to a transformer, a ResNet and a
# U-Net, and `python -m benchmarks tf-refit rates` fits them again.
_CPU_LAUNCH_SECONDS, _CPU_BYTES_PER_SECOND = 1.5e-5, 4e10
_CPU_NANOSECONDS = {  # for each unit of `Work.amount`, on top of the time to move the bytes
    Kind.COPY: 0.25,
    Kind.ELEMENTWISE: 0.0,
    Kind.BROADCAST: 0.2,
    Kind.SELECT: 0.33,
    Kind.SQUASHING: 0.12,
    Kind.TRANSCENDENTAL: 0.4,
    Kind.SOFTMAX: 0.8,
    Kind.REDUCTION: 0.17,
    Kind.SHUFFLE: 1.3,
    Kind.POOL_GRADIENT: 3.1,
    Kind.RANDOM: 3.2,
    Kind.PRODUCT: 0.009,
    Kind.BATCHED_PRODUCT: 0.022,
    Kind.CONVOLUTION: 0.008,
    Kind.INPUT_GRADIENT: 0.013,
    Kind.FILTER_GRADIENT: 0.016,
    Kind.OTHER: 0.5,
}
_ONEDNN_NANOSECONDS = _CPU_NANOSECONDS | {
    Kind.SHUFFLE: 0.6,
    Kind.BATCHED_PRODUCT: 0.010,
    Kind.INPUT_GRADIENT: 0.008,
    Kind.FILTER_GRADIENT: 0.013,
}
_GPU_LAUNCH_SECONDS = 4e-6  # the fixed cost of each kernel
# The shares of its data sheet that an accelerator is taken to reach. They are not measured: they
# give an H100 2 TB/s, and 500 TFLOP/s in 16 bits.
_BANDWIDTH_SHARE = 2000 / H100.gigabytes_per_second
_ARITHMETIC_SHARE = 5e14 / H100.flops(Precision.BFLOAT16)
_BYTES_PER_DRAW = 10  # drawing one random number takes as long as moving this many bytes


def estimate(work: Work, target: Target) -> Cost:
    return _on_gpu(work, target) if target.is_gpu else _on_cpu(work, target)


def _on_gpu(work: Work, target: Target) -> Cost:
    accelerator = target.accelerator
    bytes_per_second = 1e9 * _BANDWIDTH_SHARE * accelerator.gigabytes_per_second
    seconds = work.moved_bytes / bytes_per_second
    if work.kind in CONTRACTIONS:
        flops = _ARITHMETIC_SHARE * accelerator.flops(work.precision)
        seconds = max(seconds, work.passes * work.amount / flops)
    elif work.kind is Kind.RANDOM:
        seconds = max(seconds, _BYTES_PER_DRAW * work.amount / bytes_per_second)
    # Allow a convolution as much scratch as the bytes that it moves. Before Ampere, float32
    # operands are copied to NCHW. With tensor cores only the filter is (`ComputeInNhwcEnabled`),
    # and the rest of the allowance is for cuDNN's workspace.
    scratch_bytes = work.moved_bytes if work.kind in CONVOLUTIONS else 0
    # The host issues the next op while this one runs.
    return Cost(max(_GPU_LAUNCH_SECONDS + seconds, target.issue_seconds), scratch_bytes)


def _on_cpu(work: Work, target: Target) -> Cost:
    onednn = target.onednn and not target.compiled  # `xla_cpu_use_onednn` is off by default
    rate = (_ONEDNN_NANOSECONDS if onednn else _CPU_NANOSECONDS)[work.kind]
    seconds = work.moved_bytes / _CPU_BYTES_PER_SECOND + 1e-9 * rate * work.amount
    if work.kind in CONVOLUTIONS:
        seconds += 2 * work.moved_bytes / _CPU_BYTES_PER_SECOND  # gathering patches
    seconds += _CPU_LAUNCH_SECONDS * min(work.moved_bytes / 2**16 + 0.05, 1)
    return Cost(seconds + target.issue_seconds)
