"""Works out which part of its input a convolution, a pooling or a resize reads, axis by axis."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from memsaver.machine.labels import Labels, Sliding
from memsaver.machine.signatures import Signature


class Kernel(NamedTuple):
    """How an op makes one axis of a result from one axis of a source.

    Picture a line on which the source's element `j` lies at `j * gap`. The result's element `i`
    reads at most what lies from `i * stride + first` to `i * stride + last`.
    """

    stride: int
    first: int
    last: int
    gap: int = 1

    @classmethod
    def of(
        cls, size: int, stride: int = 1, padding: int = 0, dilation: int = 1, gap: int = 1
    ) -> "Kernel":
        """Return the kernel of a convolution or a pooling. `padding` is that before the source."""
        return cls(stride, -padding, (size - 1) * dilation - padding, gap)

    @classmethod
    def of_resize(cls, source: int, result: int, radius: int) -> "Kernel | None":
        """Return the kernel that resizes an axis, and mixes `radius` neighbours on each side.

        Returns `None` unless the factor is a power of two. With another one, a kernel's coordinates
        round differently in different parts of the axis.
        """
        if min(source, result) < 1:
            return None
        factor, rest = divmod(max(source, result), min(source, result))
        if rest or factor & (factor - 1):
            return None
        if result < source:
            return cls(factor, -radius, factor - 1 + radius)
        return cls(1, 1 - (radius + 1) * factor, radius * factor, factor)

    @classmethod
    def of_mirror(cls, before: int, after: int, *, is_gradient: bool) -> "Kernel":
        """Return the kernel of a pad that repeats or mirrors the outermost elements.

        The gradient's kernel reads so far that a tile's own mirrored edge falls in its halo.
        """
        if is_gradient:
            return cls(1, -before - 1, before + 2 * after + 1)
        return cls(1, -before, max(before, after) + 1)

    def transposed(self) -> "Kernel":
        """Return the kernel by which the source's gradient reads the result's."""
        return Kernel(self.gap, -self.last, -self.first, self.stride)

    def transposed_at_edges(self) -> "Kernel":
        """As `transposed`, for an op that weighs the elements at an edge differently.

        It reads far enough that no window which it uses can reach an edge.
        """
        span = self.last - self.first + self.stride - 1
        return Kernel(self.gap, -self.last - span, span - self.first, self.stride)

    def labels(self, axis: Hashable, source: int, result: int) -> tuple[Sliding, Sliding]:
        """Return the labels of the source's axis and the result's, which have these lengths."""
        position = math.lcm(self.stride, self.gap)
        before, after = -self.first // self.gap, (self.last - self.stride) // self.gap + 1
        return (
            Sliding(axis, source, position // self.gap, before, after),
            Sliding(axis, result, position // self.stride),
        )

    def gradient_labels(self, axis: Hashable, source: int, result: int) -> tuple[Sliding, ...]:
        """Return the labels for the gradient of a maximum, which looks at the source again.

        They are those of the source, of the result or its gradient, and of the source's gradient.
        """
        read, _ = self.labels(axis, source, result)
        given, made = self.transposed().labels(axis, result, source)
        before, after = (-(-n // given.scale) * read.scale for n in (given.before, given.after))
        return replace(read, before=read.before + before, after=read.after + after), given, made


def slid(
    kernels: Mapping[int, Kernel | None],
    source: Sequence[int],
    result: Sequence[int],
    others: Labels,
) -> tuple[Labels, Labels]:
    """Return the labels of a source and a result of these shapes.

    An axis that is not in `kernels` has its label in `others`. One whose entry is `None` has none.
    """
    pairs = {
        axis: kernel.labels(axis, source[axis], result[axis]) if kernel else (None, None)
        for axis, kernel in kernels.items()
    }
    read, made = zip(*(pairs.get(a, (own, own)) for a, own in enumerate(others)), strict=True)
    return read, made


def with_kernels(
    signature: Signature,
    kernels: Mapping[int, Kernel | None],
    source: Sequence[int],
    result: Sequence[int],
) -> Signature:
    """Return a signature in which these kernels lead from the first input to each output."""
    read = slid(kernels, source, result, signature.inputs[0])[0]
    made = [slid(kernels, source, result, labels)[1] for labels in signature.outputs]
    return replace(signature, inputs=[read, *signature.inputs[1:]], outputs=made)


def slid_back_to_maxima(
    kernels: Mapping[int, Kernel], source: Sequence[int], result: Sequence[int], others: Labels
) -> tuple[Labels, Labels, Labels]:
    """Return the labels that `Kernel.gradient_labels` names, for all axes as in `slid`."""
    found = {a: kernel.gradient_labels(a, source[a], result[a]) for a, kernel in kernels.items()}
    read, given, made = zip(*(found.get(a, (k,) * 3) for a, k in enumerate(others)), strict=True)
    return read, given, made
