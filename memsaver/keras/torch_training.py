"""A Keras model's steps on PyTorch, where the model's call is planned as any module's is."""

import functools
from collections.abc import Callable
from typing import Any

import keras

from memsaver.keras import private
from memsaver.planning import Plan
from memsaver.planning.request import Request
from memsaver.torch import api, modules, pieces
from memsaver.torch.planner import Planner


def check_can_be_planned(model: Any, request: Request) -> None:
    api.checked(request)


def planned_step(model: Any, request: Request) -> Planner:
    # `plan` always has the loss in its graph, and a step with batch norm has not.
    return Planner(request, may_plan_anew=True)


def train_function(model: Any, step: Planner) -> Callable[[Any], Any]:
    def planner() -> Planner:
        step.takes_the_loss_outside = True  # so the first step too has one plan for all
        return step

    return _under(model, planner, "train")


def _under(model: Any, planner: Callable[[], Planner | None], kind: str) -> Callable[[Any], Any]:
    getattr(type(model), f"make_{kind}_function")(model, force=True)
    plain = getattr(model, f"{kind}_function")

    def forward(*args: Any, **kwargs: Any) -> Any:
        return modules.call_module(model, planner(), type(model).forward, args, kwargs)

    def planned(data: Any) -> Any:
        with pieces.replacing(model, "forward", forward):
            return plain(data)

    return planned


def runs_op_by_op(model: Any) -> bool:
    return False


def validation_function(model: Any, kind: str, request: Callable[[], Request]) -> tuple[Any, Any]:
    """Return the function for `evaluate` or `predict`, which goes by the training step's plan."""
    training = model.make_train_function
    return None, _under(model, lambda: training.step, kind)


def plan(model: Any, batch: Any, request: Request, device: str | None) -> Plan:
    def loss(x: Any, y: Any, weights: Any) -> Any:
        predicted = model(x, training=True) if private.takes_training(model) else model(x)
        return model.compute_loss(x, y, predicted, weights)

    parts = keras.utils.unpack_x_y_sample_weight(keras.tree.map_structure(_as_a_tensor, batch))
    if not model.built:
        model(parts[0])
    return api.plan(functools.partial(loss, *parts), (), request, device, root=model)


def _as_a_tensor(x: Any) -> Any:
    if x is None:
        return None
    is_a_spec = not hasattr(x, "__array__")
    return keras.ops.zeros(x.shape, x.dtype) if is_a_spec else keras.ops.convert_to_tensor(x)
