"""`checkpoint_model`: one call that makes a Keras model or a PyTorch module train under a plan."""

from typing import Any, TypeVar

from memsaver import frameworks
from memsaver.keras import model as keras_model
from memsaver.keras import versions
from memsaver.planning.request import read_request

Model = TypeVar("Model")


def checkpoint_model(
    model: Model,
    *,
    checkpoints: Any = "auto",
    budget: int | float | str | None = None,
    max_overhead: float | None = None,
    costs: str = "model",
    max_shapes: Any = None,
    split: bool = True,
) -> Model:
    """Make a Keras model or a PyTorch module train under a plan, in place, and return it.

    A PyTorch module plans each call that takes gradients. For Keras, on TensorFlow or JAX, call it
    before or after `compile`. The plan is made on the first batch of `fit` or `train_on_batch`,
    and `plan_of(model)` returns it. `evaluate` and `predict` are planned too if they would exceed
    the budget or the training peak.

    A saved, pickled or cloned model holds nothing of memsaver, while a `copy.deepcopy` keeps these
    options.

    Args:
        checkpoints: `"auto"` for the fastest schedule within the budget or, with none, the lowest
            peak for about a third more time; `"memory"` for the lowest peak at up to twice the
            time; `"speed"` to recompute only cheap ops; a list of layers whose outputs to keep;
            a `Plan` to apply; or `None` to train plainly again.
        budget: What the step may allocate above the weights, the optimizer's state and the batch:
            bytes, a size such as `"2GiB"`, a share of the plain peak such as `0.25`, or `"device"`.
            If nothing fits, the first batch raises `BudgetError` before it runs.
        max_overhead: The most extra time: `0.2` is 20%.
        costs: `"model"` estimates each op's time, and `"profile"` measures it once.
        max_shapes: The largest shapes of the batch's tensors, in their order. Without it, a batch
            that outgrows a budget in bytes is planned again.
        split: Whether large tensors may be computed in chunks, so that they never exist whole.

    >>> hidden = [keras.layers.Dense(64, "tanh") for _ in range(16)]
    >>> model = keras.Sequential([keras.Input((64,)), *hidden])
    >>> memsaver.checkpoint_model(model, budget="60%").compile("sgd", "mse")
    >>> x = np.ones((2048, 64), "float32")
    >>> history = model.fit(x, x, batch_size=2048, verbose=0)
    >>> plan = memsaver.plan_of(model)
    >>> plan.peak_bytes <= 0.6 * plan.baseline_bytes
    True
    """
    is_keras, torch = versions.is_model(model), frameworks.TORCH
    if not (
        is_keras or (torch.is_imported and frameworks.load(torch.entry_points).is_module(model))
    ):
        raise TypeError(
            f"checkpoint_model takes a Keras model or a PyTorch module, not {model!r:.80}. Use "
            "memsaver.checkpointed for a layer or a block, and memsaver.function, memsaver.jax.jit "
            "or memsaver.torch.compile for a training step."
        )
    if checkpoints is None and budget is not None:
        raise ValueError("checkpoints=None turns memsaver off, so it takes no budget")
    request = None
    if checkpoints is not None:
        request = read_request(checkpoints, budget, max_overhead, costs, max_shapes, split)
    if is_keras:
        keras_model.set_request(model, request)
    else:
        frameworks.load("memsaver.torch.api").checkpoint_model(model, request)
    return model
