"""Planning a model's `evaluate` and `predict`, so that they fit wherever its training does."""

from collections.abc import Callable
from typing import Any

from memsaver import planning
from memsaver.keras import versions
from memsaver.planning.request import Request
from memsaver.search.split import LEAST_PEAK_BYTES

KINDS = ("test", "predict")  # as in the names of Keras' `make_..._function`


class Validation:
    """Replaces one model's `make_test_function` or `make_predict_function`."""

    def __init__(self, training: Any, kind: str) -> None:
        self.training, self.kind = training, kind
        self.step: Any = None  # the planned function, once Keras has asked for one

    def __call__(self, force: bool = False) -> Callable[..., Any]:
        model, name = self.training.model, f"{self.kind}_function"
        if force or getattr(model, name) is None:
            backend = versions.training_module(model)
            if backend.runs_op_by_op(model):
                getattr(type(model), f"make_{name}")(model, force)
            else:
                self.step, vars(model)[name] = backend.validation_function(
                    model, self.kind, self._request
                )
        return getattr(model, name)

    def _request(self) -> Request:
        """Return the request for `evaluate` or `predict`, derived from that for training.

        A training budget in bytes applies here too. Without one, a step that stays within the
        training peak is left unchanged.
        """
        asked, step = self.training.request, self.training.step
        trained = (step and step.latest_plan) or asked.saved
        budget, enough_bytes = asked.budget if asked.has_absolute_budget else None, LEAST_PEAK_BYTES
        if trained:
            budget_bytes = planning.budget_of(trained)
            budget = budget_bytes if asked.has_limit_in_bytes else None
            enough_bytes = max(enough_bytes, budget_bytes or trained.peak_bytes)
        return Request(
            asked.mode,
            budget=budget,
            max_overhead=asked.max_overhead,
            profile=asked.profile,
            enough_bytes=enough_bytes,
        )
