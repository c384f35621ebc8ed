"""A Keras model's steps on JAX."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras

from memsaver.jax import api, measuring
from memsaver.jax.whole import PlannedJit
from memsaver.keras import private
from memsaver.machine.devices import Measurement
from memsaver.planning import Plan
from memsaver.planning.request import Request

# The variables that each kind of step takes and returns.
_STATE = {
    "train": ("trainable", "non_trainable", "optimizer", "metrics"),
    "test": ("trainable", "non_trainable", "metrics"),
    "predict": ("trainable", "non_trainable"),
}


def check_can_be_planned(model: Any, request: Request) -> None:
    api.checked(request)
    if model.compiled and runs_op_by_op(model):
        raise ValueError(
            f"{model.name!r} trains without jax.jit, so there is no step to plan. Compile it with "
            "jit_compile=True and without run_eagerly; every layer must support that."
        )


def planned_step(model: Any, request: Request) -> PlannedJit:
    check_can_be_planned(model, request)
    return one_step(model, request)


def one_step(model: Any, request: Request, kind: str = "train") -> PlannedJit:
    """Return the planned step of this kind, jitted with the options that Keras would use.

    The step takes the state and one batch, and returns the logs or the outputs, and the new state.
    """
    keywords: dict[str, Any] = {"donate_argnums": 0}
    if keras.distribution.distribution() is not None:
        shardings = tuple([value.sharding for value in part] for part in state_of(model, kind))
        keywords["out_shardings"] = None, shardings

    def step(state: Any, data: Any) -> Any:
        found, after = getattr(model, f"{kind}_step")(state, data)
        return found, (state[0], after) if kind == "predict" else after

    step.__name__ = f"{kind}_step"
    return PlannedJit(step, request, keywords)


def train_function(model: Any, step: Any, kind: str = "train") -> Callable[[Any, Iterator], Any]:
    def one_batch(state: Any, data: Any) -> Any:
        try:
            return step(state, data)
        except BaseException:
            # Keras has emptied the model's variables, and refills them only after a step that
            # succeeds. So they are restored here, unless the step has consumed the donated state.
            if not any(value.is_deleted() for value in jax.tree.leaves(state)):
                private.give_state_back(model, _STATE[kind], state)
            raise

    return private.over_batches(model, one_batch, concatenates=kind == "predict")


def runs_op_by_op(model: Any) -> bool:
    return model.run_eagerly or not model.jit_compile


def validation_function(model: Any, kind: str, request: Callable[[], Request]) -> tuple[Any, Any]:
    """Return the planned step of `evaluate` or `predict`, and the function that Keras calls there.

    Each trace is planned with whatever `request()` returns at that time.
    """
    planned = one_step(model, request(), kind)

    def with_the_latest_request(state: Any, data: Any) -> Any:
        planned.request = request()
        return planned(state, data)

    return planned, train_function(model, with_the_latest_request, kind)


def plan(model: Any, batch: Any, request: Request, device: str | None) -> Plan:
    args = arguments_for(model, batch)
    return planned_step(model, request).plan(args, request, device)


def measure_train_on_batch(
    model: Any, training: Any, args: tuple[Any, ...], runs: int
) -> Measurement:
    """Measure `model.train_on_batch(*args)`. `training` is the model's `Training`, or `None`."""
    seconds = measuring.median_seconds(lambda: functools.partial(model.train_on_batch, *args), runs)
    jitted = training.step if training else plain_step(model)
    peak_bytes = measuring.peak_bytes(jitted, arguments_for(model, (*args, None, None)[:3]))
    return Measurement(peak_bytes, seconds)


def plain_step(model: Any) -> Any:
    step = one_step(model, Request())
    return jax.jit(step.fn, **step.keywords)


def arguments_for(model: Any, batch: Any) -> tuple[Any, Any]:
    """Return the step's arguments: the model's state, and the batch as `ShapeDtypeStruct`s.

    This also builds the model, as `fit` would.
    """
    data = keras.tree.map_structure(lambda x: x if x is None else _as_keras_feeds_it(x), batch)
    private.build_for(model, data)
    return state_of(model), data


def state_of(model: Any, kind: str = "train") -> tuple[list[Any], ...]:
    parts = (
        model.optimizer.variables if part == "optimizer" else getattr(model, f"{part}_variables")
        for part in _STATE[kind]
    )
    return tuple([variable.value for variable in part] for part in parts)


def _as_keras_feeds_it(x: Any) -> jax.ShapeDtypeStruct:
    shape = tuple(x.shape)
    if None in shape:
        raise ValueError(f"JAX plans for known sizes: give the whole shape in place of {shape}")
    dtype = jax.dtypes.canonicalize_dtype(keras.backend.standardize_dtype(x.dtype))
    distribution = keras.distribution.distribution()
    layout = distribution and distribution.get_data_layout(shape)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=layout and layout.backend_layout)
