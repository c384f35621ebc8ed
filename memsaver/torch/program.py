"""`Program`: ATen ops over numbered values, with no side effects, and the `Builder` that makes one.

An op that writes a tensor in place reads the old value and makes a new one. It runs on a copy,
unless nothing needs the old value afterwards.
"""

import functools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from memsaver.core.graph import Reason, check_size
from memsaver.machine.arrays import NOTHING_GIVEN, Given
from memsaver.machine.costs import Cost
from memsaver.machine.step import Place
from memsaver.torch.inference import Results, infer
from memsaver.torch.templates import FIRST, SECOND, Template
from memsaver.torch.tensor_types import TensorType

aten = torch.ops.aten
NOWHERE = Place()


# The functions of ops that only mark a place in a schedule.
def pause() -> None:
    """Ends the forward pass. It reads the outputs, and makes the gradients that they get."""


def unpack(group: int) -> None:
    """Stands for a node of PyTorch's own backward pass, which reads these saved tensors."""


def hand_out(tensor: torch.Tensor, factor: torch.Tensor | None = None) -> torch.Tensor:
    """Counts as a write, so that what the user gets shares its memory with nothing in a program."""
    return tensor if factor is None else tensor.mul_(factor.reshape(()))


@dataclass(eq=False, slots=True)
class Op:
    template: Template
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    made_at: tuple[int, ...] = ()  # see `Results`
    written: tuple[int, ...] = ()  # the inputs that it writes, by index; they lead the outputs
    backward: bool = False
    place: Place = NOWHERE
    blocks: tuple[int, ...] = ()
    kept_because: Reason | None = None
    redraws: bool = False  # its last input is the state of the generator that it draws from
    is_modelled_only: bool = False  # PyTorch's own engine runs it, and the program does not
    cost: Cost | None = None  # if `None`, it is estimated from the kind

    @property
    def kind(self) -> str:
        return self.template.facts.kind

    @property
    def is_view(self) -> bool:
        return self.template.facts.is_view

    @property
    def key(self) -> Hashable:
        flags = self.blocks, self.kept_because, self.is_modelled_only
        return self.template.key, self.inputs, self.outputs, flags


@dataclass(frozen=True, eq=False)
class Program:
    """Ops in their plain order. Its inputs are the first values."""

    ops: Sequence[Op]
    types: Sequence[TensorType]
    input_count: int
    results: tuple[int, ...]
    allocated: frozenset[int] = frozenset()  # the inputs that the step itself has allocated
    transient_bytes: int = 0  # what the step has held beside those while it was recorded
    drawn_elements: int = 0  # the random numbers that were drawn while it was recorded
    may_split: bool = True
    accumulates: bool = False  # its results are added to existing gradients, and then freed
    given: Given = NOTHING_GIVEN  # for the report

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for programs that compute the same."""
        inputs = tuple(self.types[: self.input_count])
        return (
            tuple(op.key for op in self.ops),
            inputs,
            self.results,
            self.may_split,
            self.accumulates,
        )

    @functools.cached_property
    def structure(self) -> Hashable:
        """Equal for programs that differ only in sizes and in numbers, such as a dropout's rate."""
        ops = tuple((op.template.fn, op.inputs, *op.key[2:]) for op in self.ops)  # type: ignore[index]
        types = tuple((len(kind.shape), kind.dtype, kind.device) for kind in self.types)
        return ops, types, self.results, self.may_split, self.accumulates

    def resumed(self, results: Sequence[int]) -> "Program":
        """Return a program for some results, whose inputs include the outputs of the pause."""
        builder = Builder()
        builder.ops, builder.types = list(self.ops), list(self.types)
        builder.producer = {value: at for at, op in enumerate(self.ops) for value in op.outputs}
        known = [
            *range(self.input_count),
            *(v for op in self.ops if op.kind == "pause" for v in op.outputs),
        ]
        found, _ = builder.program(results, known, inputs=known)
        return replace(found, allocated=self.allocated, may_split=self.may_split)

    def shape(self, value: int) -> tuple[int, ...]:
        return self.types[value].shape


class Builder:
    """Collects ops. One that equals an earlier op gives that op's values, and is not added."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.types: list[TensorType] = []
        self.producer: dict[int, int] = {}  # the index of the op that makes each value
        self.context: dict[str, Any] = {}  # the fields that each new op gets
        self._seen: dict[Hashable, tuple[int, ...]] = {}

    def new(self, kind: TensorType) -> int:
        self.types.append(kind)
        return len(self.types) - 1

    def add(self, template: Template, *inputs: int, **fields: Any) -> tuple[int, ...]:
        """Add an op, and return its outputs. `fields` are those of `Op`."""
        types = [self.types[value] for value in inputs]
        found = infer(template, types[:-1] if fields.get("redraws") else types)
        if found is None:
            raise NotImplementedError(f"the results of {template.facts.kind} cannot be foreseen")
        return self.add_known(template, inputs, found, **fields)

    def one(self, fn: Any, value: int, *args: Any, **kwargs: Any) -> int:
        """Add an op on one tensor, its first argument, and return its result."""
        return self.add(Template(fn, FIRST, *args, **kwargs), value)[0]

    def add_known(
        self, template: Template, inputs: Sequence[int], found: Results, **fields: Any
    ) -> tuple[int, ...]:
        key = template.key, (inputs := tuple(inputs))
        if fields or key not in self._seen:
            check_size(len(self.ops) + 1)
            outputs = tuple(map(self.new, found.types))
            self.producer.update(dict.fromkeys(outputs, len(self.ops)))
            own = {"written": template.written(), **self.context, **fields}
            self.ops.append(Op(template, inputs, outputs, found.made_at, **own))
            if fields:
                return outputs
            self._seen[key] = outputs
        return self._seen[key]

    def add_marker(
        self,
        template: Template,
        inputs: Sequence[int],
        types: Sequence[TensorType] = (),
        **fields: Any,
    ) -> tuple[int, ...]:
        """Add an op that runs once and in order, and whose results have the given types."""
        found = Results(tuple(types), None, tuple(range(len(types))))
        return self.add_known(template, inputs, found, **{"kept_because": Reason.RESULT, **fields})

    def handed_out(self, value: int, factor: int | None = None) -> int:
        """Return a value for the user to have, multiplied by `factor` if there is one."""
        inputs = [value] if factor is None else [value, factor]
        template = Template(hand_out, *(FIRST, SECOND)[: len(inputs)])
        found = Results((self.types[value].densely(),), FIRST, ())
        fields = {"written": (0,), "kept_because": Reason.RESULT, "place": self._place_of(value)}
        return self.add_known(template, inputs, found, **fields)[0]

    def _place_of(self, value: int) -> Place:
        while value in self.producer and self.ops[self.producer[value]].is_view:
            value = self.ops[self.producer[value]].inputs[0]
        return self.ops[self.producer[value]].place if value in self.producer else NOWHERE

    def reshaped(self, value: int, shape: Sequence[int]) -> int:
        """Return a value in another shape, copied first if its strides allow no such view."""
        kind, shape = self.types[value], tuple(shape)
        if kind.shape == shape:
            return value
        if infer(view := Template(aten.view.default, FIRST, shape), [kind]) is None:
            value = self.one(aten.clone.default, value, memory_format=torch.contiguous_format)
        found = infer(view, [self.types[value]])
        assert found
        # A real kernel may choose other strides than foreseen, so it runs as a `reshape`.
        return self.add_known(Template(aten.reshape.default, FIRST, shape), [value], found)[0]

    def sliced(self, value: int, axis: int, start: int, length: int, step: int = 1) -> int:
        if length == self.types[value].shape[axis]:
            return value
        return self.one(aten.slice.Tensor, value, axis, start, start + length * step, step)

    def with_slice(self, whole: int, part: int, axis: int, start: int, step: int) -> int:
        end = start + self.types[part].shape[axis] * step
        template = Template(aten.slice_scatter.default, FIRST, SECOND, axis, start, end, step)
        return self.add(template, whole, part)[0]

    def filled(self, kind: TensorType, number: Any) -> int:
        """Return a value of this shape that holds a number throughout, or with `None` anything."""
        options = {"dtype": kind.dtype, "device": kind.device}
        if number is None:
            return self.add(Template(aten.empty.memory_format, kind.shape, **options))[0]
        return self.add(Template(aten.full.default, kind.shape, number, **options))[0]

    def move_last_op_to(self, index: int) -> None:
        self.ops.insert(index, self.ops.pop())
        self.producer.update(
            (v, at) for at in range(index, len(self.ops)) for v in self.ops[at].outputs
        )

    def forget_ops_from(self, index: int) -> None:
        """Make sure that no later op is taken to equal one from this index on."""
        self._seen = {
            key: made for key, made in self._seen.items() if self.producer[made[0]] < index
        }

    def needed_for(
        self, values: Iterable[int], known: Collection[int], ops: Iterable[int] = ()
    ) -> list[int]:
        """Return the indices of these ops, and of all that they and the values depend on."""
        found = set(ops)
        pending = [*values, *(value for index in found for value in self.ops[index].inputs)]
        for value in pending:
            if value not in known and (index := self.producer[value]) not in found:
                found.add(index)
                pending += self.ops[index].inputs
        return sorted(found)

    def program(
        self,
        results: Sequence[int],
        known: Collection[int],
        ops: Iterable[int] = (),
        inputs: Sequence[int] = (),
    ) -> tuple[Program, list[int]]:
        """Return the program that makes these results from known values, and those that it takes.

        It also runs the ops of these indices, and takes `inputs` first, even if it reads none of
        them. Its values are numbered anew.
        """
        needed = [self.ops[index] for index in self.needed_for(results, known, ops)]
        read = dict.fromkeys((*inputs, *(value for op in needed for value in op.inputs), *results))
        given = [value for value in read if value in known]
        made = [value for op in needed for value in op.outputs]
        written = {value: at for at, value in enumerate(made, start=len(given))}
        number: Mapping[int, int] = written | {value: at for at, value in enumerate(given)}
        renumbered = [
            replace(
                op,
                inputs=tuple([number[value] for value in op.inputs]),
                outputs=tuple([written[value] for value in op.outputs]),
            )
            for op in needed
        ]
        types = [self.types[value] for value in (*given, *made)]
        return Program(renumbered, types, len(given), tuple(number[v] for v in results)), given
