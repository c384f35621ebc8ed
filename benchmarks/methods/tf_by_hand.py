"""What an expert writes where recomputation is not enough: accumulation, and work in chunks.

Each loop runs one iteration at a time, and nothing in it is kept for a gradient.
"""

from collections.abc import Callable, Sequence
from functools import partial

import tensorflow as tf

_in_turn = partial(tf.while_loop, parallel_iterations=1)


def accumulated(
    gradients_of: Callable[[tf.Tensor, tf.Tensor], list],
    x: tf.Tensor,
    y: tf.Tensor,
    shapes: Sequence[tuple[int, ...]],
    size: int,
) -> list[tf.Tensor]:
    """The gradients of a mean loss, from micro-batches of `size`, which divides the batch."""
    count = x.shape[0] // size
    xs, ys = (tf.reshape(whole, (count, size, *whole.shape[1:])) for whole in (x, y))

    def add(index: tf.Tensor, sums: list) -> tuple:
        found = map(tf.convert_to_tensor, gradients_of(xs[index], ys[index]))
        return index + 1, [total + part for total, part in zip(sums, found, strict=True)]

    _, sums = _in_turn(lambda index, _: index < count, add, (0, list(map(tf.zeros, shapes))))
    return [total / count for total in sums]


def chunked_loss(hidden: tf.Tensor, kernel: tf.Tensor, labels: tf.Tensor, rows: int) -> tf.Tensor:
    """The mean cross-entropy of `hidden @ kernel`. Its gradients come from the same pass."""
    labels = tf.reshape(labels, [-1])
    count = labels.shape[0]

    @tf.custom_gradient
    def loss(hidden: tf.Tensor, kernel: tf.Tensor) -> tuple:
        def add(start: tf.Tensor, total: tf.Tensor, d_kernel: tf.Tensor, d_hidden: object) -> tuple:
            part = hidden[start : start + rows]
            losses, d_logits = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(
                features=part @ kernel, labels=labels[start : start + rows]
            )
            return (
                start + rows,
                total + tf.reduce_sum(losses),
                d_kernel + tf.matmul(part, d_logits, transpose_a=True),
                d_hidden.write(start // rows, tf.matmul(d_logits, kernel, transpose_b=True)),
            )

        first = 0, 0.0, tf.zeros_like(kernel), _chunks(count, rows)
        _, total, d_kernel, d_hidden = _in_turn(lambda start, *_: start < count, add, first)
        d_hidden = tf.reshape(d_hidden.concat(), hidden.shape)
        return total / count, lambda d: (d_hidden * (d / count), d_kernel * (d / count))

    hidden = tf.reshape(tf.cast(hidden, tf.float32), (count, hidden.shape[-1]))
    return loss(hidden, tf.convert_to_tensor(kernel, tf.float32))


def chunked_attention(query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, rows: int) -> tf.Tensor:
    """Causal attention on (batch, length, heads, width), for `rows` queries at a time.

    A chunk skips the keys after it, which halves the work, and its gradient computes its scores
    again.
    """
    length = query.shape[1]

    def weights_of(part: tf.Tensor, keys: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
        positions = tf.range(tf.shape(keys)[2])
        penalty = tf.cast(positions > positions[start:, None], part.dtype) * -1e9
        return tf.nn.softmax(tf.matmul(part, keys, transpose_b=True) + penalty)

    def written(chunks: tf.TensorArray, start: tf.Tensor, part: tf.Tensor) -> tf.TensorArray:
        return chunks.write(start // rows, tf.transpose(part, (2, 0, 1, 3)))

    @tf.custom_gradient
    def attend(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor) -> tuple:
        def joined(chunks: tf.TensorArray) -> tf.Tensor:
            return tf.ensure_shape(tf.transpose(chunks.concat(), (1, 2, 0, 3)), q.shape)

        def forward(start: tf.Tensor, results: tf.TensorArray) -> tuple:
            end = start + rows
            weights = weights_of(q[:, :, start:end], k[:, :, :end], start)
            return end, written(results, start, weights @ v[:, :, :end])

        def gradient(d_result: tf.Tensor) -> tuple:
            def backward(start: tf.Tensor, d_q: object, d_k: tf.Tensor, d_v: tf.Tensor) -> tuple:
                end = tf.minimum(start + rows, length)
                part, keys, d_part = q[:, :, start:end], k[:, :, :end], d_result[:, :, start:end]
                weights = weights_of(part, keys, start)
                mean = tf.reduce_sum(d_part * result[:, :, start:end], -1, keepdims=True)
                d_scores = weights * (tf.matmul(d_part, v[:, :, :end], transpose_b=True) - mean)

                def padded(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
                    product = tf.matmul(left, right, transpose_a=True)
                    padding = [[0, 0], [0, 0], [0, length - end], [0, 0]]
                    return tf.ensure_shape(tf.pad(product, padding), q.shape)

                d_q = written(d_q, start, d_scores @ keys)
                return end, d_q, d_k + padded(d_scores, part), d_v + padded(weights, d_part)

            first = 0, _chunks(length, rows, q.dtype), tf.zeros_like(k), tf.zeros_like(v)
            _, d_q, d_k, d_v = _in_turn(lambda start, *_: start < length, backward, first)
            return joined(d_q), d_k, d_v

        first = 0, _chunks(length, rows, q.dtype)
        result = joined(_in_turn(lambda start, _: start < length, forward, first)[1])
        return result, gradient

    heads_first = partial(tf.transpose, perm=(0, 2, 1, 3))
    return heads_first(attend(*map(heads_first, (query * query.shape[-1] ** -0.5, key, value))))


def _chunks(length: int, rows: int, dtype: tf.DType = tf.float32) -> tf.TensorArray:
    return tf.TensorArray(dtype, size=-(-length // rows), infer_shape=False)
