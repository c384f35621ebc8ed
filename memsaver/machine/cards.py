"""Asks a GPU's driver how much of the card's memory a process can have."""

import ctypes
import shutil
import subprocess

_MIB = 2**20


def withheld_bytes(card_bytes: int) -> int:
    """Return the most memory that CUDA itself may need on a card of this size.

    The figures are what TensorFlow leaves to it: see `MinSystemMemory` in gpu_device.cc.
    """
    return 225 * _MIB if card_bytes < 2**31 else 1800 * _MIB


def pci_bus_id(cuda_index: int | None) -> str | None:
    """Return the PCI address of the card with this CUDA index, or `None` if it is not known.

    CUDA and `nvidia-smi` number cards differently, so the index alone does not identify one.
    """
    if cuda_index is None:
        return None
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    card, text = ctypes.c_int(), ctypes.create_string_buffer(32)
    failed = cuda.cuDeviceGet(ctypes.byref(card), cuda_index) or cuda.cuDeviceGetPCIBusId(
        text, len(text), card
    )
    return None if failed else text.value.decode()


def free_bytes(pci_bus_id: str) -> int | None:
    """Return the card's free memory according to `nvidia-smi`, or `None` if that does not say."""
    if not (program := shutil.which("nvidia-smi")):
        return None
    query = ["--query-gpu=memory.free", "--format=csv,noheader,nounits", f"--id={pci_bus_id}"]
    answer = subprocess.run([program, *query], capture_output=True, text=True).stdout.strip()
    return int(answer) * _MIB if answer.isdigit() else None  # "[N/A]" where memory is shared
