"""Works out the types of an op's results without running it, on tensors that have no data."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from memsaver.machine.signatures import Shape
from memsaver.torch import private
from memsaver.torch.templates import Slot, Template
from memsaver.torch.tensor_types import TensorType

_MOST_REMEMBERED = 50_000


class Results(NamedTuple):
    """What an op gives. Its outputs are its written inputs, and then the tensors that it makes."""

    types: tuple[TensorType, ...]  # of the outputs
    returned: Any  # the return value, with a `Slot` for each output in it
    made_at: tuple[int, ...]  # where in the returned sequence each tensor that it makes is


_remembered: dict[Hashable, Results | None] = {}
_lock = threading.RLock()  # all threads share one mode for fake tensors


def infer(template: Template, types: Sequence[TensorType]) -> Results | None:
    """Return the op's results for inputs of these types, or `None` if only running it can tell.

    That is so if a shape depends on the data, and also if the call is wrong, so that the real
    kernel raises the error.
    """
    key = template.key, tuple(types), torch.get_default_dtype()
    if key not in _remembered:
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.clear()
        with _lock:
            _remembered[key] = _on_fake_tensors(template, types)
    return _remembered.get(key)


def _on_fake_tensors(template: Template, types: Sequence[TensorType]) -> Results | None:
    if shapes_of := _OWN_SHAPES.get(template.fn):
        first, shapes = types[0], shapes_of(template, [kind.shape for kind in types])
        dtype, slots = (
            template.get("out_dtype") or first.dtype,
            tuple(map(Slot, range(len(shapes)))),
        )
        made = tuple(TensorType.contiguous(shape, dtype, first.device) for shape in shapes)
        return Results(made, slots if len(slots) > 1 else slots[0], tuple(range(len(made))))
    was_disabled, private.FAKE_LOG.disabled = (
        private.FAKE_LOG.disabled,
        True,
    )  # it logs each op that raises
    try:
        with private.on_fake_tensors():
            inputs = [kind.empty() for kind in types]
            return describe(template, inputs, template(inputs), types)
    except Exception:  # of any type that a kernel raises
        return None
    finally:
        private.FAKE_LOG.disabled = was_disabled


def _grouped_product(template: Template, shapes: Sequence[Shape]) -> list[Shape]:
    left, right = shapes[:2]
    groups = () if len(left) != len(right) else left[:1] if len(left) == 3 else shapes[2]
    return [(*groups, left[-2], right[-1])]


def _alignments(template: Template, shapes: Sequence[Shape]) -> list[Shape]:
    steps, batch = shapes[0][:2]
    return [(batch,), (batch, steps, 2 * max(template.get("target_lengths"), default=0) + 1)]


# PyTorch's fake kernels for these are missing, or refuse dtypes that the real ones take.
_OWN_SHAPES: dict[Any, Callable[[Template, Sequence[Shape]], list[Shape]]] = {
    private.GROUPED_PRODUCT: _grouped_product,
    private.CTC_LOSS: _alignments,
    private.CTC_LOSS_GRADIENT: lambda template, shapes: [shapes[1]],
}


def describe(
    template: Template, inputs: Sequence[Any], found: Any, types: Sequence[TensorType]
) -> Results | None:
    """Describe what a call has returned, or return `None` if it cannot be recorded."""
    written = template.written()
    outputs, made_at = [inputs[slot] for slot in written], []
    if any(TensorType.of(inputs[slot]) != types[slot] for slot in written):
        return None  # it has resized one

    def slots(items: Sequence[Any]) -> Iterator[Any]:
        for position, item in enumerate(items):
            if isinstance(item, torch.Tensor):
                if all(item is not output for output in outputs):
                    outputs.append(item)
                    made_at.append(position)
                item = Slot([output is item for output in outputs].index(True))
            yield item

    is_sequence = isinstance(found, list | tuple)
    returned = tuple(slots(found if is_sequence else [found]))
    made, given = outputs[len(written) :], set(map(private.storage_address, inputs))
    if any(isinstance(item, list | tuple) for item in returned):
        return None
    if any(each.layout != torch.strided or each.is_nested or each.is_quantized for each in made):
        return None
    if not template.facts.is_view and not given.isdisjoint(map(private.storage_address, made)):
        return None
    kinds = tuple(map(TensorType.of, outputs))
    return Results(kinds, returned if is_sequence else returned[0], tuple(made_at))
