"""Splitting by force, along any axis and into any chunks, whether or not it pays."""

import random

import numpy as np
import tensorflow as tf

from memsaver.tf.analysis import input_sizes
from memsaver.tf.analysis.extract import extract
from memsaver.tf.analysis.shapes import Shapes
from memsaver.tf.graph.joint import finished_joint
from memsaver.tf.splitting.analysis import analyze_splits
from memsaver.tf.splitting.apply import apply_split
from tests.helpers.axis_splits import random_split
from tests.helpers.passes import Passed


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


def at_random(seed, **options):
    return lambda splittable, extracted: random_split(splittable, random.Random(seed), **options)


def signature(examples, unknown):
    return [
        tf.TensorSpec([None if a in unknown else n for a, n in enumerate(x.shape)], x.dtype)
        for x in examples
    ]


def assert_same(got, want, tolerance=1e-4, message=""):
    """Integers and booleans exactly, and floats up to rounding in the largest of them."""
    for new, old in zip(*map(tf.nest.flatten, (got, want)), strict=True):
        if new is None and old is None:  # as a gradient that is stopped
            continue
        new, old = tf.convert_to_tensor(new), tf.convert_to_tensor(old)
        assert (new.dtype, new.shape) == (old.dtype, old.shape), message
        if not (old.dtype.is_floating or old.dtype.is_complex):
            np.testing.assert_array_equal(new, old, message)
            continue
        wide = np.complex128 if old.dtype.is_complex else np.float64
        new, old = new.numpy().astype(wide), old.numpy().astype(wide)
        scale = np.abs(old[np.isfinite(old)]).max(initial=1.0)
        np.testing.assert_allclose(new, old, rtol=0, atol=tolerance * scale, err_msg=message)
