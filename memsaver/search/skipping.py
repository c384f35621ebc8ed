"""Lowers a loop's instructions so that each attention runs only on the keys that a chunk sees."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol

from memsaver.search.chunk_loop import Accumulate, Emitter, Part, Run, Slice, Store, T
from memsaver.search.key_ranges import Attention, Operand


class KeyRange(Protocol[T]):
    """The keys that one attention sees in one chunk. A backend finds them with `hidden_keys`."""

    def run(self, instruction: Run, inputs: Sequence[T | None]) -> T:
        """Return the output of one of the attention's nodes, at the keys of the range.

        `inputs` has those that other such nodes have made, and `None` for the rest.
        """

    def padded(self, instruction: Run, output: T) -> T:
        """Return that output at all keys, with zeros outside the range."""


@dataclass
class Skipping(Generic[T]):
    """An `Emitter` that passes an attention's ops to its `KeyRange`, and all else to `emitter`.

    The instructions must be in the order of `with_checks_first`.
    """

    emitter: Emitter[T]
    attentions: Sequence[Attention]
    whole: Callable[[int], T]  # returns the body's tensor for a value that is not cut
    # Its second argument returns the chunk's tensor for an operand, at all keys.
    find_range: Callable[[Attention, Callable[[Operand], T]], KeyRange[T]]
    _ranges: dict[int, KeyRange[T]] = field(default_factory=dict)  # by softmax
    _on_range: dict[int | None, T] = field(default_factory=dict)  # by node
    _parts: dict[Part, T] = field(default_factory=dict)

    def slice(self, instruction: Slice) -> T:
        if (part := instruction[1:]) not in self._parts:  # a check may have asked for it early
            self._parts[part] = self.emitter.slice(instruction)
        return self._parts[part]

    def run(self, instruction: Run, inputs: Sequence[T | None]) -> Sequence[T]:
        attention = next((a for a in self.attentions if instruction.node in a.key_splits), None)
        if attention:
            made: Sequence[T] = [self._run_on_range(attention, instruction)]
        else:
            made = self.emitter.run(instruction, inputs)
        self._parts.update(zip(instruction.makes, made, strict=True))
        return made

    def store(self, instruction: Store, total: T, part: T) -> T:
        return self.emitter.store(instruction, total, part)

    def accumulate(self, instruction: Accumulate, total: T, term: T) -> T:
        return self.emitter.accumulate(instruction, total, term)

    def _run_on_range(self, attention: Attention, instruction: Run) -> T:
        def read(operand: Operand) -> T:
            value, cut = operand.value, operand.cut
            return self.slice(Slice(attention.softmax, value, cut)) if cut else self.whole(value)

        if attention.softmax not in self._ranges:
            self._ranges[attention.softmax] = self.find_range(attention, read)
        keys, node = self._ranges[attention.softmax], instruction.node
        inputs = [self._on_range.get(attention.maker(each)) for each in attention.reads[node]]
        self._on_range[node] = output = keys.run(instruction, inputs)
        return keys.padded(instruction, output) if node in attention.padded else output
