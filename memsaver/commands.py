"""The commands as Python functions. None runs the model, unless asked to measure.

Options are parsed before a framework is imported, so that a mistake is reported at once.
"""

from typing import Any

from memsaver.planning import Plan
from memsaver.planning.request import read_request
from memsaver.tools import largest
from memsaver.tools import sweep as _sweep
from memsaver.tools.dimensions import LENGTH, SIDE, Dimension
from memsaver.tools.options import read_count, read_memory, read_options, read_overhead
from memsaver.tools.workload import read_resizable, read_workload

__all__ = ["max_batch", "max_image", "max_length", "plan", "sweep"]


def plan(
    model: Any,
    *,
    batch: int | None = None,
    budget: int | float | str | None = None,
    checkpoints: str = "auto",
    max_overhead: float | str | None = None,
    **options: Any,
) -> Plan:
    """Plan the model's training step. `checkpoint_model` accepts the result at that batch size.

    Args:
        model: A Transformers folder or name; a PyTorch module, alone or in a pair with a batch; a
            compiled Keras model, a `.keras` file or a `keras.applications` name; or
            `"module:function"` for a function that returns the model, the model and a batch, or
            a step of any framework and its arguments.
        batch: The batch size. By default the batch's own, or else 32 for Keras and 8 for PyTorch.
        budget: What the step may allocate above the weights, the optimizer's state and the batch:
            bytes, a size such as `"8GiB"`, a share of the plain peak such as `"25%"`, or
            `"device"`. If nothing fits, `BudgetError` is raised.
        checkpoints: Without a budget: `"auto"`, `"memory"` or `"speed"`, as in `checkpoint_model`.
        max_overhead: The most extra time, as `0.2` or `"20%"`.
        **options: `input_shape` without the batch, as in `"224x224x3"` or `"128:int32"`; `device`,
            `"cpu"` or `"gpu"`, which this machine need not have; `xla`, whether to compile;
            `split`, whether ops may run in chunks; and, unless `model` is a model object, names for
            `loss`, `optimizer`, `metrics` and `precision`. For Transformers, `length` in tokens,
            and `lora`, which is `True` or a rank.

    >>> hidden = [keras.layers.Dense(64, "tanh") for _ in range(12)]
    >>> model = keras.Sequential([keras.Input((64,)), *hidden])
    >>> model.compile("sgd", "mse")
    >>> plan = memsaver.commands.plan(model, batch=4096, budget="10MiB")
    >>> plan.peak_bytes <= 10 * 2**20 < plan.baseline_bytes
    True
    """
    batch = _read_batch(batch)
    request = read_request(checkpoints, budget, read_overhead(max_overhead))
    workload = read_workload(model, read_options(**options))
    return workload.plan(batch or workload.usual_batch, request)


def sweep(
    model: Any, *, batch: int | None = None, points: int = 5, measure: bool = False, **options: Any
) -> _sweep.Sweep:
    """Compare memory and time for the plain step and up to `points` plans, from one trace.

    Args:
        model: As in `plan`, and so are `batch` and `options`.
        points: How many plans to try, for 5% to 100% more time. One that saves no more than a
            faster one is left out.
        measure: Also train each on made-up data, the plain step included, and then put the weights
            back.

    Returns:
        `points`, each with `peak_bytes`, `overhead` and `plan`; `report()`; and `plot()`.

    >>> hidden = [keras.layers.Dense(64, "tanh") for _ in range(12)]
    >>> model = keras.Sequential([keras.Input((64,)), *hidden])
    >>> model.compile("sgd", "mse")
    >>> plain, planned = memsaver.commands.sweep(model, batch=4096, points=1).points
    >>> planned.peak_bytes < plain.peak_bytes
    True
    """
    batch, points = _read_batch(batch), read_count(points, "the number of points")
    workload = read_workload(model, read_options(**options))
    return _sweep.sweep(workload, batch or workload.usual_batch, points, measure)


def max_batch(
    model: Any, *, memory: int | str, max_overhead: float | str = 0.5, **options: Any
) -> largest.LargestBatch:
    """Find the largest batch that fits in `memory`, weights and optimizer state included.

    Args:
        model: As in `plan`, and so are `options`.
        memory: Bytes, or a size such as `"16GiB"`, of which 5% is left spare. If not even one
            example fits, `BudgetError` is raised.
        max_overhead: The most extra time, as `0.5` or `"50%"`.

    Returns:
        `batch`, with the `budget_bytes` and the `plan` to train it with; `plain_batch`, the largest
        without memsaver; and `report()`.

    >>> hidden = [keras.layers.Dense(64, "tanh") for _ in range(12)]
    >>> model = keras.Sequential([keras.Input((64,)), *hidden])
    >>> model.compile("sgd", "mse")
    >>> found = memsaver.commands.max_batch(model, memory="64MiB")
    >>> found.batch > found.plain_batch
    True
    """
    limits = _read_limits(memory, max_overhead)
    return largest.largest_batch(read_workload(model, read_options(**options)), *limits)


def max_length(
    model: Any,
    *,
    memory: int | str,
    batch: int = 1,
    max_overhead: float | str = 0.5,
    **options: Any,
) -> largest.Largest:
    """Find the longest sequence that fits in `memory` at this batch size, as `max_batch` would.

    Returns `size`, a multiple of 32, with its `budget_bytes` and `plan`; `plain_size`; `report()`.

    >>> model = keras.Sequential([keras.Input((None, 2)), keras.layers.Dense(64, "tanh")])
    >>> model.compile("sgd", "mse")
    >>> found = memsaver.commands.max_length(model, memory="2MiB")
    >>> found.size >= found.plain_size > 0
    True
    """
    return _largest(LENGTH, model, batch, _read_limits(memory, max_overhead), options)


def max_image(
    model: Any,
    *,
    memory: int | str,
    batch: int = 1,
    max_overhead: float | str = 0.5,
    **options: Any,
) -> largest.Largest:
    """Find the largest square image that fits in `memory` at this batch size, as `max_batch` would.

    Returns its side as `size`, and the rest as `max_length` does.

    >>> model = keras.Sequential([keras.Input((None, None, 3)), keras.layers.Conv2D(8, 1)])
    >>> model.compile("sgd", "mse")
    >>> memsaver.commands.max_image(model, memory="4MiB").size % 32
    0
    """
    return _largest(SIDE, model, batch, _read_limits(memory, max_overhead), options)


def _largest(
    dimension: Dimension, model: Any, batch: int, limits: tuple[int, float], options: dict[str, Any]
) -> largest.Largest:
    batch = read_count(batch, "the batch size")
    if dimension is LENGTH and options.get("length") is not None:
        raise ValueError("the length is what this finds: leave it out")
    workload_at = read_resizable(model, read_options(**options), dimension)
    return largest.largest(lambda size: (workload_at(size), batch), dimension, *limits)


def _read_limits(memory: int | str, max_overhead: float | str) -> tuple[int, float]:
    memory_bytes = read_memory(memory)
    overhead = read_request(max_overhead=read_overhead(max_overhead)).max_overhead
    if overhead is None:
        raise TypeError("max_overhead must be a number: 0.2 is 20% more time")
    return memory_bytes, overhead


def _read_batch(batch: int | None) -> int | None:
    return None if batch is None else read_count(batch, "the batch size")
