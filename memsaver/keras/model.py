"""`checkpoint_model`: Keras' `fit` and `train_on_batch` under a plan.

What depends on Keras' backend is in `tf_training` and `jax_training`, each imported only for a
model that uses it.
"""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from memsaver.core.errors import NothingSavedWarning
from memsaver.keras import private, validation, versions
from memsaver.planning.request import Request, read_request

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
    """Make a Keras model, on TensorFlow or JAX, train under a plan, and return it.

    Call it before or after `compile`. The plan is made on the first batch of `fit` or
    `train_on_batch`, and `plan_of(model)` returns it. `evaluate` and `predict` are planned too if
    they would exceed the budget or the training peak. A saved, pickled or cloned
    model holds nothing of memsaver, while a `copy.deepcopy` keeps these options.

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
    if not versions.is_model(model):
        raise TypeError(
            f"checkpoint_model takes a Keras model, not {model!r:.80}. Use memsaver.checkpointed "
            "for a layer or a block, and memsaver.function for a training step."
        )
    if checkpoints is not None:
        request = read_request(checkpoints, budget, max_overhead, costs, max_shapes, split)
        versions.training_module(model).check_can_be_planned(model, request)
        _check_layers(model, request)
        if training := training_of(model):
            training.remove()
        Training(model, request).install()
    elif budget is not None:
        raise ValueError("checkpoints=None turns memsaver off, so it takes no budget")
    elif training := training_of(model):
        training.remove()
    return model


class Training:
    """Replaces one model's `make_train_function`, so that Keras trains it under a plan.

    It is set on the instance, where it survives a later `compile`.
    """

    def __init__(self, model: Any, request: Request) -> None:
        self.model, self.request = model, request
        self.step: Any = None  # the planned function, once Keras has asked for one
        kinds = validation.KINDS if request.may_split else ()
        self._makers = {"train": self, **{k: validation.Validation(self, k) for k in kinds}}

    def __call__(self, force: bool = False) -> Callable[..., Any]:
        model = self.model
        if force or model.train_function is None:
            backend = versions.training_module(model)
            self.step = backend.planned_step(model, self.request)
            model.train_function = backend.train_function(model, self.step)
        return model.train_function

    def install(self) -> None:
        vars(self.model).update(self._stand_ins(), **dict.fromkeys(self._functions()))

    def remove(self) -> None:
        for name in self._stand_ins():
            del vars(self.model)[name]
        vars(self.model).update(dict.fromkeys(self._functions()))

    def _functions(self) -> list[str]:
        return [f"{kind}_function" for kind in self._makers]

    def _stand_ins(self) -> dict[str, Any]:
        """Return the attributes that `install` sets on the model, by name.

        They include the methods for `copy` and `pickle`, which look those up on the instance.
        """
        return {
            **{f"make_{kind}_function": maker for kind, maker in self._makers.items()},
            "__deepcopy__": self._copy,
            "__reduce_ex__": self._pickle,
        }

    @contextlib.contextmanager
    def _removed(self) -> Iterator[None]:
        traced = {name: getattr(self.model, name) for name in self._functions()}
        self.remove()
        try:
            yield
        finally:
            self.install()
            vars(self.model).update(traced)

    def _copy(self, memo: dict[int, Any]) -> Any:
        with self._removed():
            twin = copy.deepcopy(self.model, memo)
        request = self.request
        if request.chosen:
            places = [id(layer) for layer in private.all_layers(self.model)]
            layers = dict(zip(places, private.all_layers(twin), strict=True))
            request = replace(request, chosen=tuple(layers.get(id(c), c) for c in request.chosen))
        Training(twin, request).install()
        return twin

    def _pickle(self, protocol: int) -> Any:
        """Pickle the model without memsaver, and warn that the copy will train plainly.

        Like a saved model, a pickled one must load where memsaver is not installed.
        """
        warnings.warn(
            f"a pickle or a shallow copy of {self.model.name!r} holds nothing of memsaver, so it "
            "trains in the plain amount of memory. Call memsaver.checkpoint_model on it, or use "
            "copy.deepcopy.",
            NothingSavedWarning,
            stacklevel=2,
        )
        with self._removed():
            return self.model.__reduce_ex__(protocol)


def training_of(model: Any) -> Training | None:
    found = getattr(model, "make_train_function", None)
    return found if isinstance(found, Training) else None


def check_is_compiled(model: Any) -> None:
    if not private.is_compiled(model):
        raise ValueError(f"compile {model.name!r} first: its loss and optimizer are in the plan")


def batch_of(model: Any, args: tuple[Any, ...]) -> Any:
    """Turn the `x`, `y` and sample weights passed to `plan` into the batch for `train_step`.

    Raises `ValueError` if `args` is empty or a dataset, or lacks a `y` that the loss needs.
    """
    if not args or hasattr(args[0], "element_spec"):
        raise ValueError(
            f"planning {model.name!r} needs one batch, as arrays or their specs: "
            "memsaver.plan(model, x, y)"
        )
    if len(args) == 1 and isinstance(args[0], list | tuple):
        inputs = len(getattr(model, "inputs", None) or ())
        if len(args[0]) != inputs or inputs == 1:  # a whole batch, not a list of inputs
            args = tuple(args[0])
    if (len(args) == 1 or args[1] is None) and _needs_targets(model):
        raise ValueError(
            f"{model.name!r} is compiled with a loss, so its step needs targets: "
            "memsaver.plan(model, x, y). A tf.TensorSpec or a jax.ShapeDtypeStruct will do for y."
        )
    return args[0] if len(args) == 1 and not isinstance(args[0], list | tuple) else args


def _needs_targets(model: Any) -> bool:
    """Return whether the batch must include `y`.

    A model with its own `train_step` or `compute_loss` may find its targets in `x`.
    """
    stock = versions.keras_of(model).Model
    methods = ("train_step", "compute_loss")
    return bool(model.loss) and all(getattr(type(model), m) is getattr(stock, m) for m in methods)


def _check_layers(model: Any, request: Request) -> None:
    for item in request.chosen or ():
        if versions.keras_of(item) is None:
            raise TypeError(
                f"checkpoint_model takes layers of {model.name!r} as checkpoints, not {item!r:.80}"
            )
