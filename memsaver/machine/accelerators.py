"""The data-sheet speeds of common GPUs and TPUs, and the number formats that they multiply in."""

import enum
import re
from dataclasses import dataclass


class Precision(enum.Enum):
    """The format in which a product or a convolution multiplies."""

    FLOAT64 = enum.auto()
    FLOAT32 = enum.auto()
    FAST_FLOAT32 = enum.auto()  # float32 rounded first: to TF32 on a GPU, to bfloat16 on a TPU
    FLOAT16 = enum.auto()
    BFLOAT16 = enum.auto()
    INT8 = enum.auto()
    FLOAT8 = enum.auto()


# The format that a device falls back to when it lacks one.
_WIDER = {
    Precision.FLOAT64: Precision.FLOAT32,  # a TPU emulates it, at a rate that is not published
    Precision.FAST_FLOAT32: Precision.FLOAT32,
    Precision.FLOAT16: Precision.FAST_FLOAT32,
    Precision.BFLOAT16: Precision.FAST_FLOAT32,
    Precision.INT8: Precision.FLOAT16,
    Precision.FLOAT8: Precision.FLOAT16,
}


def precision_of(dtype_name: str, item_bytes: int, may_round: bool) -> Precision:
    """Return the format in which operands of this dtype are multiplied.

    `may_round` says whether float32 may be rounded first, as to TF32.
    """
    if dtype_name in ("float32", "complex64"):
        return Precision.FAST_FLOAT32 if may_round else Precision.FLOAT32
    if dtype_name in ("float16", "bfloat16"):
        return Precision[dtype_name.upper()]
    if item_bytes == 1:
        return Precision.FLOAT8 if "float" in dtype_name else Precision.INT8
    return Precision.FLOAT32 if item_bytes <= 4 else Precision.FLOAT64


@dataclass(frozen=True)
class Accelerator:
    """The peak rates of one device."""

    name: str
    gigabytes_per_second: float
    teraflops: tuple[float, ...]  # in the order of `Precision`; 0 for a format that it lacks

    def flops(self, precision: Precision) -> float:
        while not (rate := self.teraflops[precision.value - 1]):
            precision = _WIDER[precision]
        return 1e12 * rate


def _tpu(
    name: str, gigabytes_per_second: float, bfloat16: float, int8: float = 0, float8: float = 0
) -> Accelerator:
    """Describe a TPU. It multiplies in bfloat16, and takes six passes for a float32 product."""
    rates = (0, bfloat16 / 6, bfloat16, 0, bfloat16, int8, float8)
    return Accelerator(name, gigabytes_per_second, rates)


A100 = Accelerator("A100", 2039, (19.5, 19.5, 156, 312, 312, 624, 0))
H100 = Accelerator("H100", 3350, (67, 67, 494.5, 989, 989, 1979, 1979))

# A GPU's figures are its maker's for dense matrices that are summed in float32, on the SXM board
# where there is one. A TPU's are those in JAX's `tpu_info.py`. Each is for what a framework calls
# one device: half of an MI250X, a TPU v3 or a TPU7x. The first pattern that is found in a device's
# name decides. Plans depend mostly on the ratios of the rates, so one card stands for its family.
_BY_PATTERN = {
    r"\bL40|\bAda\b": Accelerator("L40S", 864, (1.4, 91.6, 183, 362, 362, 733, 733)),
    r"RTX 20\d0|(Quadro|TITAN) RTX|\bT4G?\b": Accelerator("T4", 320, (0.25, 8.1, 0, 65, 0, 130, 0)),
    r"RTX 30\d0": Accelerator("RTX 3090", 936, (0.56, 35.6, 35.6, 71, 71, 284, 0)),
    r"RTX 40\d0": Accelerator("RTX 4090", 1008, (1.3, 82.6, 82.6, 165, 165, 661, 330)),
    r"RTX 50\d0": Accelerator("RTX 5090", 1792, (1.6, 105, 105, 210, 210, 838, 419)),
    r"\bP100\b|GTX": Accelerator("P100", 732, (4.7, 9.3, 0, 18.7, 0, 0, 0)),
    r"V100|TITAN V": Accelerator("V100", 900, (7.8, 15.7, 0, 125, 0, 0, 0)),
    r"RTX A\d|\bA(10G?|40)\b": Accelerator("A10", 600, (1, 31.2, 62.5, 125, 125, 250, 0)),
    r"\bA[18]00\b": A100,
    r"\bL4\b": Accelerator("L4", 300, (0.5, 30.3, 60, 121, 121, 242, 242)),
    r"H[18]00 PCIe": Accelerator("H100 PCIe", 2000, (51, 51, 378, 756, 756, 1513, 1513)),
    r"H[18]00": H100,
    r"H200": Accelerator("H200", 4800, H100.teraflops),
    r"B[23]00\b": Accelerator("B200", 7700, (37, 75, 1100, 2250, 2250, 4500, 4500)),
    r"MI2\d\d": Accelerator("MI250X", 1600, (47.9, 47.9, 0, 191.5, 191.5, 191.5, 0)),
    r"MI3\d\d": Accelerator("MI300X", 5300, (163, 163, 654, 1307, 1307, 2615, 2615)),
    r"TPU v[23]": _tpu("TPU v3", 412, 70),
    r"TPU v4": _tpu("TPU v4", 1230, 275),
    r"TPU v5(e| lite)": _tpu("TPU v5e", 820, 197, int8=394),
    r"TPU v5": _tpu("TPU v5p", 2460, 459, int8=918),
    r"TPU v6": _tpu("TPU v6e", 1640, 920, int8=1840),
    r"TPU": _tpu("TPU7x", 3700, 1155, float8=2300),
}


def accelerator_named(name: str | None) -> Accelerator:
    """Return the rates for the name that a framework reports, such as "NVIDIA A100-SXM4-80GB".

    `None` stands for a device that is not on this machine, which counts as an H100. A name that is
    not in the table counts as an A100, whose ratio of arithmetic to bandwidth is mid-range.
    """
    if name is None:
        return H100
    return next((found for pattern, found in _BY_PATTERN.items() if re.search(pattern, name)), A100)
