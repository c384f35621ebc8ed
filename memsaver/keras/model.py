"""Keras' `fit` and `train_on_batch` under a plan.

What depends on Keras' backend is in `tf_training` and `jax_training`, each imported only for a
model that uses it.
"""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from memsaver.core.errors import NothingSavedWarning
from memsaver.keras import private, validation, versions
from memsaver.planning.request import Request


def set_request(model: Any, request: Request | None) -> None:
    """Have the model train under a plan for this request, or with `None` plainly again."""
    if request is not None:
        versions.training_module(model).check_can_be_planned(model, request)
        _check_layers(model, request)
    if training := training_of(model):
        training.remove()
    if request is not None:
        Training(model, request).install()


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
