"""Chunks of different sizes round differently, which the gradient of a maximum must not notice."""

import pytest
import tensorflow as tf

from memsaver.search.regions import Regions
from memsaver.search.split import Chunking, Split, layout_for
from tests.helpers.passes import normal
from tests.helpers.splits import assert_same, forced


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("extreme", [tf.reduce_max, tf.reduce_min])
def test_the_gradient_of_an_extreme_finds_its_element_in_chunks_of_another_size(extreme, axis):
    x, weight = normal(64, 300), normal(300, 3, seed=1) / 8

    def step(x, weight):
        found = extreme(tf.cos(x @ weight), axis)
        return tf.gradients(tf.reduce_sum(found * tf.roll(found, 1, 0)), weight)

    def by_rows(splittable, extracted):
        large = Regions(splittable, 64 * 3).large
        seeds = ((next(i for i, v in enumerate(large) if splittable.shapes[v] == (64, 3)), 0),)
        first, *later = layout_for(splittable, 64 * 3, seeds).loops
        assert later and first.extent == 64
        return Split(64 * 3, seeds, (Chunking(1), *[Chunking(32)] * len(later)))

    assert_same(forced(step, by_rows, [x, weight])(x, weight), tf.function(step)(x, weight))
