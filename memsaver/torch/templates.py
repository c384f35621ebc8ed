"""`Template`: a call of an op with holes in place of its tensors, and what the op's schema says."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from memsaver.torch import private

# These write their running statistics, though their schemas do not say so.
_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
# Autograd takes their results for new tensors, but they share the input's memory.
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")


def kinds(names: str) -> frozenset[str]:
    return frozenset(names.split())


class Slot:
    """Stands for an op's input of this index, or for its output in a description of results."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index

    def __repr__(self) -> str:
        return f"%{self.index}"


@dataclass(frozen=True)
class Facts:
    """What a function is, whatever its arguments."""

    kind: str  # its name; one outside ATen has its namespace in front
    names: tuple[str, ...] = ()  # of its arguments
    defaults: Mapping[str, Any] | None = None
    writes: tuple[str, ...] = ()  # the arguments that it changes in place
    is_view: bool = False
    tags: frozenset[torch.Tag] = frozenset()

    @property
    def is_aten(self) -> bool:
        return "::" not in self.kind


@functools.cache
def facts_of(fn: Any) -> Facts:
    if not isinstance(fn, private.OpOverload):
        return Facts(fn.__name__, is_view=getattr(fn, "is_view", False))
    schema = private.schema_of(fn)
    kind, arguments = schema.name.removeprefix("aten::"), schema.arguments
    aliases = [result.alias_info for result in schema.returns if result.alias_info]
    return Facts(
        kind,
        tuple(each.name for each in arguments),
        {each.name: each.default_value for each in arguments if each.has_default_value()},
        tuple(each.name for each in arguments if each.alias_info and each.alias_info.is_write),
        kind in _UNDECLARED_VIEWS or any(not alias.is_write for alias in aliases),
        frozenset(fn.tags),
    )


class Template:
    """Equal calls have equal keys. Unlike `==`, a key tells 1 from 1.0, and 0.0 from -0.0."""

    __slots__ = ("args", "facts", "fn", "key", "kwargs")

    def __init__(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.fn, self.args, self.kwargs, self.facts = fn, args, kwargs, facts_of(fn)
        self.key: Hashable = fn, repr((args, kwargs))

    @classmethod
    def of_call(
        cls, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple["Template", list[torch.Tensor]]:
        """Return the template of a call, and the tensors that its slots stand for."""
        tensors: list[torch.Tensor] = []
        holes = with_holes(args, tensors)
        return cls(fn, *holes, **{k: with_holes(v, tensors) for k, v in kwargs.items()}), tensors

    def get(self, name: str, default: Any = None) -> Any:
        """Return an argument by its name in the schema."""
        names = self.facts.names
        if name not in names:
            return default
        if (position := names.index(name)) < len(self.args):
            return self.args[position]
        return self.kwargs.get(name, (self.facts.defaults or {}).get(name, default))

    def changed(self, **changes: Any) -> "Template":
        args, kwargs = list(self.args), dict(self.kwargs)
        for name, value in changes.items():
            if (position := self.facts.names.index(name)) < len(args):
                args[position] = value
            else:
                kwargs[name] = value
        return Template(self.fn, *args, **kwargs)

    def slots(self, name: str) -> list[int]:
        """Return the indices of the inputs that an argument holds."""
        found = self.get(name)
        items = found if isinstance(found, tuple) else (found,)
        return [item.index for item in items if isinstance(item, Slot)]

    def written(self) -> tuple[int, ...]:
        """Return the indices of the inputs that the call changes in place."""
        names = self.facts.writes
        if self.facts.kind in _BATCH_NORMS and self.get("training"):
            names = ("running_mean", "running_var")
        return tuple(slot for name in names for slot in self.slots(name))

    def __call__(self, inputs: Sequence[Any]) -> Any:
        kwargs = {name: filled(value, inputs) for name, value in self.kwargs.items()}
        return self.fn(*filled(self.args, inputs), **kwargs)

    def prepared(self) -> Callable[[Sequence[Any]], Any]:
        """Return an equivalent of this call that is faster, if only plain arguments are tensors."""
        nested = [*self.kwargs.values(), *(x for a in self.args if type(a) is tuple for x in a)]
        if any(type(each) is Slot for each in nested):
            return self
        fn, args, kwargs = self.fn, list(self.args), self.kwargs
        holes = [(at, each.index) for at, each in enumerate(args) if type(each) is Slot]

        def call(inputs: Sequence[Any]) -> Any:
            given = args.copy()
            for position, index in holes:
                given[position] = inputs[index]
            return fn(*given, **kwargs)

        return call


def with_holes(argument: Any, tensors: list[torch.Tensor]) -> Any:
    """Return the argument with a `Slot` for each tensor, which is added to `tensors`."""
    if isinstance(argument, torch.Tensor):
        tensors.append(argument)
        return Slot(len(tensors) - 1)
    if isinstance(argument, list | tuple) and not hasattr(argument, "_fields"):
        return tuple([with_holes(item, tensors) for item in argument])
    return argument


def filled(argument: Any, inputs: Sequence[Any]) -> Any:
    if type(argument) is Slot:
        return inputs[argument.index]
    if type(argument) is tuple:
        return tuple([filled(item, inputs) for item in argument])
    return argument


FIRST, SECOND, THIRD = map(Slot, range(3))
