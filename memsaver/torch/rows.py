"""Picks rows before the product that widens them, and not after it.

`logits[mask]`, or a Python loop over parts of the logits, needs them whole, and makes a whole
gradient of mostly zeros. Here each part is computed from the same rows of the hidden states, and
its gradient goes back the same way. Each part can then be split.

A *row* is a vector along a tensor's last axis. `rows` is a value that lists some by their numbers.
"""

import math
from collections import defaultdict
from dataclasses import replace

import torch

from memsaver.torch.buffers import LEAST_LAZY_BYTES
from memsaver.torch.program import Builder, Op, Program, aten
from memsaver.torch.templates import FIRST, SECOND, THIRD, Template

_LEAST_WIDENING = 4  # of a product's rows, for their selection to move before it
_MOST_PARTS = 256  # of one tensor
_MOST_REPEATS = 3  # times that each of its rows is computed, on average
_SOFTMAXES = ("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data")
# A row of zeros in the first input of these gives a row of zeros.
_LINEAR = ("_to_copy", "clone", "mul", "div", "neg", "tanh_backward", *_SOFTMAXES[2:])
_WHOLE_NUMBERS = (torch.int32, torch.int64)
_FIXED = ("pause", "python_backward")

Parts = list[tuple[int, int]]  # matrices, each with the rows of a tensor of zeros that it adds to


def picked_early(program: Program) -> Program:
    """Return the program with such selections moved, or itself if it has none."""
    is_for_the_engine = any(op.is_modelled_only or op.kind == "unpack" for op in program.ops)
    if is_for_the_engine or not program.may_split:
        return program
    rewriter = _Rewriter(program)
    if not rewriter.selections:
        return program
    try:
        for op in program.ops:
            rewriter.append(op)
    except RecursionError:  # a gradient that is a sum of very many parts
        return program
    fixed = [at for at, op in enumerate(rewriter.ops) if op.kind in _FIXED]
    results, inputs = list(map(rewriter.latest, program.results)), range(program.input_count)
    found, _ = rewriter.program(results, inputs, fixed, inputs)
    return replace(program, ops=found.ops, types=found.types, results=found.results)


class _Rewriter(Builder):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.types = list(program.types)
        self._makers = {value: op for op in program.ops for value in op.outputs}
        self._replaced: dict[int, int] = {}
        self._picks: dict[tuple[int, int], int] = {}
        products = {
            op: self._product_behind(op.inputs[0]) for op in program.ops if self._selects(op)
        }
        by_product: dict[Op | None, list[Op]] = defaultdict(list)
        for op in self._last_of({op for op, product in products.items() if product}, program):
            by_product[products[op]].append(op)
        largest = max((kind.elements for kind in program.types), default=0)
        self.selections = {
            op
            for product, own in by_product.items()
            if product and self._is_worth_moving(own, product, largest)
            for op in own
        }
        self._widths = {self._width(op.outputs[0]) for op in self.selections}

    def _is_worth_moving(self, selections: list[Op], product: Op, largest_elements: int) -> bool:
        elements = self.types[product.outputs[0]].elements
        picked = sum(self.types[op.outputs[0]].elements for op in selections)
        # A loop over chunks follows one range of rows by itself, but not several.
        is_in_the_way = len(selections) > 1 or selections[0].kind != "slice"
        is_cheap = len(selections) <= _MOST_PARTS and picked <= _MOST_REPEATS * elements
        return is_in_the_way and is_cheap and 2 * elements > largest_elements

    def _last_of(self, selections: set[Op], program: Program) -> list[Op]:
        """Return the selections whose rows are used, and not only selected from again."""
        used = set(program.results)
        for op in reversed(program.ops):
            passes_on = self._keeps_rows(op) or (self._works_by_rows(op) and not op.backward)
            if op not in selections and not (passes_on and used.isdisjoint(op.outputs)):
                used.update(op.inputs)
        return [op for op in selections if op.outputs[0] in used]

    def latest(self, value: int) -> int:
        return self._replaced.get(value, value)

    def _width(self, value: int) -> int:
        return (self.types[value].shape or (1,))[-1]

    def _count(self, value: int) -> int:
        return math.prod(self.types[value].shape[:-1])

    def _is_on_the_last_axis(self, op: Op, value: int) -> bool:
        rank = len(self.types[value].shape)
        return not rank or op.template.get("dim") % rank == rank - 1

    def _selects(self, op: Op) -> bool:
        """Return whether the op takes whole rows of a large tensor."""
        if op.kind not in ("slice", "index", "index_select") or op.kept_because:
            return False
        source = self.types[op.inputs[0]]
        if source.elements * source.dtype.itemsize <= LEAST_LAZY_BYTES:
            return False
        if op.kind == "index":
            are_numbers = all(self.types[v].dtype in _WHOLE_NUMBERS for v in op.inputs[1:])
            return are_numbers and len(op.template.get("indices")) < len(source.shape)
        return not self._is_on_the_last_axis(op, op.inputs[0])

    def _works_by_rows(self, op: Op) -> bool:
        """Return whether each row of the result needs only that row of each large input."""
        if op.kept_because or op.redraws or len(op.outputs) != 1:
            return False
        shape, shapes = self.types[op.outputs[0]].shape, (self.types[v].shape for v in op.inputs)
        is_pointwise = torch.Tag.pointwise in op.template.facts.tags or op.kind == "_to_copy"
        is_known = is_pointwise or (
            op.kind in _SOFTMAXES and self._is_on_the_last_axis(op, op.inputs[0])
        )
        is_alike = bool(op.inputs) and self.types[op.inputs[0]].shape == shape
        return is_known and is_alike and all(each == shape or len(each) < 2 for each in shapes)

    def _keeps_rows(self, op: Op) -> bool:
        return op.kind == "reshape" and self._width(op.inputs[0]) == self._width(op.outputs[0])

    def _product_behind(self, value: int) -> Op | None:
        while op := self._makers.get(value):
            if op.kind in ("mm", "addmm") and not op.kept_because:
                is_bias_a_row = op.kind == "mm" or len(self.types[op.inputs[0]].shape) < 2
                widens = self._width(value) >= _LEAST_WIDENING * self._width(op.inputs[-2])
                return op if widens and is_bias_a_row and not op.backward else None
            if not (self._keeps_rows(op) or self._selects(op) or self._works_by_rows(op)):
                return None
            value = op.inputs[0]
        return None

    def append(self, op: Op) -> None:
        self.context = {"backward": op.backward, "place": op.place, "blocks": op.blocks}
        found = None
        if op in self.selections:
            found = self._picked(op.outputs[0], self._all_rows(op.outputs[0]))
        elif op.backward and op.kind in ("mm", "sum") and not op.kept_because:
            found = self._from_parts(op)
        if found is None:
            self.producer.update(dict.fromkeys(op.outputs, len(self.ops)))
            self.ops.append(replace(op, inputs=tuple(map(self.latest, op.inputs))))
        else:
            self._replaced[op.outputs[0]] = self.reshaped(found, self.types[op.outputs[0]].shape)

    def _all_rows(self, value: int) -> int:
        options = {"dtype": torch.int64, "device": self.types[value].device}
        return self.add(Template(aten.arange.default, self._count(value), **options))[0]

    def _numbered(self, value: int) -> int:
        """Return a tensor like the value, with each row's number in place of that row."""
        return self.reshaped(self._all_rows(value), (*self.types[value].shape[:-1], 1))

    def _taken(self, matrix: int, rows: int) -> int:
        return self.add(Template(aten.index_select.default, FIRST, 0, SECOND), matrix, rows)[0]

    def _among(self, numbered: int, rows: int) -> int:
        return self._taken(self.reshaped(numbered, (self.types[numbered].elements,)), rows)

    def _matrix(self, value: int) -> int:
        return self.reshaped(self.latest(value), (self._count(value), self._width(value)))

    def _picked(self, value: int, rows: int) -> int:
        """Return these rows of a value, as a matrix."""
        if (value, rows) not in self._picks:
            self._picks[value, rows] = self._newly_picked(value, rows)
        return self._picks[value, rows]

    def _newly_picked(self, value: int, rows: int) -> int:
        op = self._makers.get(value)
        if op is None or not self._product_behind(value):
            return self._taken(self._matrix(value), rows)
        if self._keeps_rows(op):
            return self._picked(op.inputs[0], rows)
        if self._selects(op):
            indices = map(self.latest, op.inputs[1:])
            (numbered,) = self.add(op.template, self._numbered(op.inputs[0]), *indices)
            return self._picked(op.inputs[0], self._among(numbered, rows))
        if op.kind not in ("mm", "addmm"):
            return self._by_rows(op, self._picked(op.inputs[0], rows), rows)
        inputs = list(map(self.latest, op.inputs))
        inputs[-2] = self._taken(inputs[-2], rows)
        return self.add(op.template, *inputs)[0]

    def _by_rows(self, op: Op, first: int, rows: int) -> int:
        """Run an op that works by rows on these, of which its first input has only those."""
        others = (
            self._picked(value, rows) if len(self.types[value].shape) > 1 else self.latest(value)
            for value in op.inputs[1:]
        )
        template = op.template.changed(dim=1) if op.kind in _SOFTMAXES else op.template
        if template.get("memory_format"):
            template = template.changed(memory_format=None)
        return self.add(template, first, *others)[0]

    def _parts_of(self, value: int) -> Parts:
        """Return a gradient as a sum of parts. One that is not made of any is its only part."""
        op = self._makers.get(value)
        kind = "" if op is None or op.kept_because else op.kind.removesuffix("_")
        if op and kind == "full" and op.template.get("fill_value") == 0:
            return []
        if op and kind and self._keeps_rows(op):
            return self._parts_of(op.inputs[0])
        if op and kind in _LINEAR and self._works_by_rows(op) and self._is_finite_factor(op):
            return [
                (self._by_rows(op, part, rows), rows) for part, rows in self._parts_of(op.inputs[0])
            ]
        if (
            op
            and kind == "add"
            and op.template.get("alpha") == 1
            and [self.types[v][::2] for v in op.inputs] == [self.types[value][::2]] * 2
        ):
            return [*self._parts_of(op.inputs[0]), *self._parts_of(op.inputs[1])]
        if op and (placed := self._placed(op, kind)) is not None:
            return [
                (part, self._among(numbered, rows))
                for piece, numbered in placed
                for part, rows in self._parts_of(piece)
            ]
        return [(self._matrix(value), self._all_rows(value))]

    def _is_finite_factor(self, op: Op) -> bool:
        """A tensor that zeros are multiplied by may hold an infinity, which has to give NaN."""
        return op.kind not in ("mul", "div") or all(not self.types[v].shape for v in op.inputs[1:])

    def _placed(self, op: Op, kind: str) -> list[tuple[int, int]] | None:
        """Return the inputs that an op places among zeros or side by side, each with its rows."""
        value, get = op.outputs[0], op.template.get
        if kind == "constant_pad_nd":
            if any(get("pad")[:2]) or get("value") or min(get("pad")) < 0:
                return None
            cropped = op.template.changed(pad=tuple(-margin for margin in get("pad")))
            return [(op.inputs[0], self.add(cropped, self._numbered(value))[0])]
        if kind in ("cat", "stack"):
            return None if self._is_on_the_last_axis(op, value) else self._side_by_side(op)
        puts = kind in ("index_put", "_index_put_impl") and get("accumulate")
        adds = puts or (kind == "index_add" and get("alpha") == 1)
        if not adds or self._parts_of(op.inputs[0]):
            return None
        part = op.inputs[-1]
        numbered = self._rows_added_to(op) if self._width(part) == self._width(value) else None
        is_whole = numbered is not None and self.types[numbered].elements == self._count(part)
        return [(part, numbered)] if numbered is not None and is_whole else None

    def _side_by_side(self, op: Op) -> list[tuple[int, int]] | None:
        value, found, start = op.outputs[0], [], 0
        whole = self.types[value]
        axis = op.template.get("dim") % len(whole.shape)
        for piece in (each for each in op.inputs if self.types[each].elements):
            if self.types[piece].dtype != whole.dtype:
                return None
            length = self.types[piece].elements * whole.shape[axis] // whole.elements
            found.append((piece, self.sliced(self._numbered(value), axis, start, length)))
            start += length
        return found

    def _rows_added_to(self, op: Op) -> int | None:
        """Return the numbers of the rows to which an op adds its last input."""
        numbered, indices = self._numbered(op.outputs[0]), list(map(self.latest, op.inputs[1:-1]))
        if op.kind.startswith("index_add"):
            selection = Template(aten.index_select.default, FIRST, op.template.get("dim"), SECOND)
            is_of_rows = not self._is_on_the_last_axis(op, numbered)
            return self.add(selection, numbered, *indices)[0] if is_of_rows else None
        slots, first = op.template.get("indices"), self.types[indices[0]]
        rank = len(self.types[numbered].shape)
        if len(slots) < rank and all(self.types[v].dtype in _WHOLE_NUMBERS for v in indices):
            return self.add(Template(aten.index.Tensor, FIRST, slots), numbered, *indices)[0]
        if len(slots) > 1 or first.dtype != torch.bool or len(first.shape) >= rank:
            return None
        groups = self.reshaped(numbered, (first.elements, self._count(numbered) // first.elements))
        count, rest = divmod(self._count(op.inputs[-1]), self.types[groups].shape[1])
        if rest or len(self.types[op.inputs[-1]].shape) != rank - len(first.shape) + 1 or count < 2:
            return None  # the input may be broadcast, and then does not tell how many are true
        mask = self.reshaped(indices[0], (first.elements,))
        chosen = self.one(aten.nonzero_static.default, mask, size=count)
        return self._taken(groups, self.reshaped(chosen, (count,)))

    def _from_parts(self, op: Op) -> int | None:
        """Return the gradient of a product's operand or bias, from the parts of its result's."""
        for slot, value in enumerate(op.inputs):
            maker = self._makers.get(value)
            is_transposed = bool(
                maker and maker.kind == "permute" and maker.template.get("dims") == (1, 0)
            )
            gradient = maker.inputs[0] if maker and is_transposed else value
            if self._width(gradient) not in self._widths or len(self.types[gradient].shape) != 2:
                continue
            parts = self._parts_of(gradient)
            if not parts or [rows for _, rows in parts] == [self._all_rows(gradient)]:
                continue
            if (found := self._summed(op, slot, is_transposed, parts)) is not None:
                return found
        return None

    def _summed(self, op: Op, slot: int, is_transposed: bool, parts: Parts) -> int | None:
        if op.kind == "sum":
            is_over_rows = not is_transposed and op.template.get("dim") == (0,)
            return (
                self._total([self.add(op.template, part)[0] for part, _ in parts])
                if is_over_rows
                else None
            )
        other = self.latest(op.inputs[1 - slot])
        if slot == 0 and not is_transposed:  # the gradient of the hidden states
            total = self.filled(self.types[op.outputs[0]], 0)
            for part, rows in parts:
                product = self.add(op.template, part, other)[0]
                adding = Template(aten.index_add.default, FIRST, 0, SECOND, THIRD)
                total = self.add(adding, total, rows, product)[0]
            return total
        if slot == 1 and is_transposed:
            return None
        products: list[int] = []  # the gradient of the weights, or of their transpose
        for part, rows in parts:
            if slot == 0:
                operands = self._flipped(part), self._taken(other, rows)
            else:
                operands = self._flipped(self._taken(self._flipped(other), rows)), part
            products += self.add(op.template, *operands)
        return self._total(products)

    def _flipped(self, matrix: int) -> int:
        return self.one(aten.permute.default, matrix, (1, 0))

    def _total(self, values: list[int]) -> int:
        """Add up in float32 at least, as one product over all rows would."""
        dtype = self.types[values[0]].dtype
        if len(values) == 1:
            return values[0]
        total = self.one(
            aten._to_copy.default, values[0], dtype=torch.promote_types(dtype, torch.float32)
        )
        for value in values[1:]:
            (total,) = self.add(Template(aten.add.Tensor, FIRST, SECOND), total, value)
        return (
            total
            if self.types[total].dtype == dtype
            else self.one(aten._to_copy.default, total, dtype=dtype)
        )
