"""Wrappers for `TensorList` ops. Their `like` argument gives the elements' shape and dtype."""

from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

from memsaver.tf.private import graph_edits

Like: TypeAlias = tf.Tensor | tf.TensorSpec


def empty(like: Like, capacity: tf.Tensor | None) -> tf.Tensor:
    """Return an empty list to push to. XLA needs `capacity` to be given."""
    return tf.raw_ops.EmptyTensorList(
        element_shape=_element_shape(like),
        max_num_elements=-1 if capacity is None else capacity,
        element_dtype=like.dtype,
    )


def reserve(like: Like, length: tf.Tensor | int) -> tf.Tensor:
    return tf.raw_ops.TensorListReserve(
        element_shape=_element_shape(like), num_elements=length, element_dtype=like.dtype
    )


def unstack(tensor: tf.Tensor, like: Like) -> tf.Tensor:
    return tf.raw_ops.TensorListFromTensor(tensor=tensor, element_shape=_element_shape(like))


def stack(held: tf.Tensor, like: Like, length: int | None) -> tf.Tensor:
    shape = _element_shape(like)
    if like.shape.rank is not None and not like.shape.is_fully_defined():
        # An empty list has no element to take its unknown sizes from.
        is_empty = tf.equal(tf.raw_ops.TensorListLength(input_handle=held), 0)
        shape = tf.where(is_empty, tf.maximum(shape, 0), shape)
    stacked = tf.raw_ops.TensorListStack(
        input_handle=held, element_shape=shape, element_dtype=like.dtype
    )
    stacked.set_shape(tf.TensorShape([length]).concatenate(like.shape))
    return stacked


def put(
    lists: Sequence[tf.Tensor], index: tf.Tensor, values: Sequence[tf.Tensor], grows: bool = False
) -> list[tf.Tensor]:
    found = []
    for held, value in zip(lists, values, strict=True):
        found.append(
            tf.raw_ops.TensorListSetItem(
                input_handle=held, index=index, item=value, resize_if_index_out_of_bounds=grows
            )
        )
        graph_edits.copy_handle_data(held, found[-1])
    return found


def push(lists: Sequence[tf.Tensor], values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [
        tf.raw_ops.TensorListPushBack(input_handle=held, tensor=value)
        for held, value in zip(lists, values, strict=True)
    ]


def get(held: tf.Tensor, index: tf.Tensor, like: Like) -> tf.Tensor:
    value = tf.raw_ops.TensorListGetItem(
        input_handle=held, index=index, element_shape=_element_shape(like), element_dtype=like.dtype
    )
    value.set_shape(like.shape)
    return value


def pop(held: tf.Tensor, like: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    rest, value = tf.raw_ops.TensorListPopBack(
        input_handle=held, element_shape=_element_shape(like), element_dtype=like.dtype
    )
    value.set_shape(like.shape)
    graph_edits.copy_handle_data(like, value)
    return rest, value


def _element_shape(like: Like) -> tf.Tensor:
    if like.shape.rank is None:
        return tf.constant(-1, tf.int32)
    return tf.constant([-1 if size is None else size for size in like.shape], tf.int32)
