"""The options that memsaver passes to XLA, and the memory that XLA reports for a compiled step."""

import os
import warnings
from typing import Any

import jax

from memsaver.core.errors import NothingSavedWarning

_DISABLED = "xla_disable_hlo_passes"
_EXPANDER = "cse_barrier_expander"
# Before JAX 0.12, XLA's cpu_compiler.cc removes optimization barriers ahead of its last common
# subexpression elimination, which then undoes recomputation. A GPU's compiler removes them last.
BARRIERS_HOLD_ON_CPU = jax.__version_info__ >= (0, 12)


def options_for(device: str, given: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return the user's `compiler_options`, plus any option that XLA needs to honor barriers."""
    if BARRIERS_HOLD_ON_CPU or not device.startswith("CPU"):
        return given
    given = given or {}
    return given | {_DISABLED: ",".join(filter(None, [given.get(_DISABLED), _EXPANDER]))}


def options_for_a_check(device: str) -> dict[str, Any] | None:
    """Return the options for a compilation that only reads the peak, and never runs.

    On a CPU the optimization level is LLVM's, which takes a third of the time and comes after
    buffers are assigned (`CodeGenOptLevel` in cpu_compiler.cc). A GPU's autotuner runs the code.
    """
    unoptimized = {"xla_backend_optimization_level": 0} if device.startswith("CPU") else None
    return options_for(device, unoptimized)


def drops_barriers(device: str) -> bool:
    """Return whether XLA ignores optimization barriers here, in a `jit` with no compiler options.

    It does on a CPU before JAX 0.12, unless `XLA_FLAGS` turns off the pass that removes them.
    """
    return bool(options_for(device, None)) and _EXPANDER not in os.environ.get("XLA_FLAGS", "")


def warn_of_dropped_barriers() -> None:
    warnings.warn(
        "memsaver may save little or nothing: before JAX 0.12, XLA on a CPU merges recomputed ops "
        "with their originals. Make the outermost jit a memsaver.jax.jit (in Keras, call "
        f"checkpoint_model), upgrade JAX, or set XLA_FLAGS=--{_DISABLED}={_EXPANDER}.",
        NothingSavedWarning,
        stacklevel=2,
    )


def peak_bytes(compiled: Any) -> int:
    """Return XLA's peak per device: temporaries, plus results that reuse no donated argument."""
    memory = compiled.memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes


def peak_if_it_compiles(lowered: Any) -> int | None:
    """Compile a lowered function and return its peak, or `None` if XLA runs out of memory.

    A TPU's compiler and a GPU's autotuner can both run out of memory while compiling.
    """
    try:
        return peak_bytes(lowered.compile())
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None


def name_of(platform: str) -> str:
    """Return the name that a plan uses for the first device of a JAX platform, such as "GPU:0"."""
    return "GPU:0" if platform in ("cuda", "rocm") else f"{platform.upper()}:0"
