"""Splitting by force, along any axis and into any chunks, whether or not it pays."""

import random

import numpy as np
import tensorflow as tf

from memsaver.machine.splittable import AxisSplit, Cut
from memsaver.search.regions import Regions
from memsaver.search.splitting import Chunking, Split, layout_for
from memsaver.tf.analysis import input_sizes
from memsaver.tf.analysis.extract import extract
from memsaver.tf.analysis.shapes import Shapes
from memsaver.tf.graph.joint import finished_joint
from memsaver.tf.splitting.analysis import analyze_splits
from memsaver.tf.splitting.apply import apply_split
from tests.helpers.passes import Passed


def random_split(splittable, draw, regions=4):
    """A split of regions from random seeds, or `None` if they make no loop."""
    sizes = sorted(
        {
            splittable.elements[v]
            for n in splittable.rules
            for v in splittable.graph.nodes[n].outputs
        }
    )
    least = draw.choice(sizes or [1])
    large = Regions(splittable, least).large
    picked = draw.choices(range(len(large)), k=regions if large else 0)
    seeds = [(at, draw.randrange(len(s))) for at in picked if (s := splittable.shapes[large[at]])]
    chunkings = [
        Chunking(
            draw.randint(1, splittable.planned(loop.extent) - 1),
            body_overhead=draw.choice([None, None, None, 1.0]),
        )
        for loop in layout_for(splittable, least, seeds).loops
    ]
    return Split(least, tuple(seeds), tuple(chunkings)) if chunkings else None


def axis_splits_of(splittable, index):
    node = splittable.graph.nodes[index]
    axis_splits = [
        splittable.split_reading(index, slot, Cut(axis, groups))
        for slot, value in enumerate(node.inputs)
        for axis, size in enumerate(splittable.shapes[value])
        for groups in ((1, 2) if size == 4 else (1,))
    ]
    axis_splits += [
        splittable.split_making(value, Cut(axis, groups))
        for value in node.outputs
        for axis, size in enumerate(splittable.shapes[value])
        for groups in ((1, 2) if size == 4 else (1,))
    ]
    return list(
        dict.fromkeys(axis_split for axis_split in axis_splits if isinstance(axis_split, AxisSplit))
    )


def forced(step, choose, examples, *, xla=False, unknown=()):
    """`step` under the split that `choose(offer, extracted)` gives, which `results` then lists.

    The `unknown` axes of its arguments are traced as `None`, and planned as in `examples`.
    """

    def split(graph):
        given = input_sizes.input_shapes(graph, [x.shape for x in examples])
        joint = finished_joint(graph)
        (extracted,) = extract(
            joint, Shapes(joint.ops, given), default_device="CPU:0", compiled=xla
        )
        analysis = analyze_splits(extracted)
        if chosen := choose(analysis.splittable, extracted):
            apply_split(extracted, analysis, chosen)
        return chosen

    return Passed(step, split, input_signature=signature(examples, unknown), jit_compile=xla)


def at_random(seed):
    return lambda splittable, extracted: random_split(splittable, random.Random(seed))


def signature(examples, unknown):
    return [
        tf.TensorSpec([None if a in unknown else n for a, n in enumerate(x.shape)], x.dtype)
        for x in examples
    ]


def assert_same(got, want, tolerance=1e-4, message=""):
    """Integers and booleans exactly, and floats up to rounding in the largest of them."""
    for new, old in zip(*map(tf.nest.flatten, (got, want)), strict=True):
        new, old = tf.convert_to_tensor(new), tf.convert_to_tensor(old)
        assert (new.dtype, new.shape) == (old.dtype, old.shape), message
        if not (old.dtype.is_floating or old.dtype.is_complex):
            np.testing.assert_array_equal(new, old, message)
            continue
        wide = np.complex128 if old.dtype.is_complex else np.float64
        new, old = new.numpy().astype(wide), old.numpy().astype(wide)
        scale = np.abs(old[np.isfinite(old)]).max(initial=1.0)
        np.testing.assert_allclose(new, old, rtol=0, atol=tolerance * scale, err_msg=message)
