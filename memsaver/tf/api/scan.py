"""`memsaver.scan`: a loop over a sequence that does not store every step's activations."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from memsaver.core import units
from memsaver.tf.api import reuse
from memsaver.tf.graph import draws, functions, lists
from memsaver.tf.graph.splice import Splice
from memsaver.tf.loops import pairs, scan_budget
from memsaver.tf.passes.reseed import reseed
from memsaver.tf.private import eager, tapes, tracing

Body = Callable[[Any, Any], tuple[Any, Any]]


@tracing.unconverted
def scan(fn: Body, init: Any, xs: Any, *, reverse: bool = False, budget: Any = None) -> tuple:
    """Run `carry, y = fn(carry, x)` over the first axis of `xs`. Returns `(carry, ys)`.

    `init`, `xs` and `y` may be nests of tensors, and `y` may be `None`. With `reverse`, the loop
    starts at the last `x`; each `y` still has the index of its `x`. `fn` is traced once for each
    call, as by `tf.function`, and may read and write variables and draw random numbers.

    For its gradient the loop holds memory that grows as the square root of the length, and runs
    each step's pure ops twice. A `budget` (bytes, a size such as "200MiB", a share of what the
    plain loop holds, or "device") trades more recomputation for less memory, down to the logarithm
    of the length. The budget does not count `xs`, `ys` or their gradients. A budget that is too low
    raises `BudgetError` when the gradient is traced, before it runs.

    Under nested or persistent tapes the results are exact, but `scan` saves no memory and warns.

    >>> total, sums = scan(lambda carry, x: (carry + x, carry + x), 0.0, tf.range(4.0))
    >>> sums.numpy().tolist()
    [0.0, 1.0, 3.0, 6.0]
    """
    if not callable(fn):
        raise TypeError(f"scan() takes a function fn(carry, x) first, got {fn!r}")
    if not isinstance(reverse, bool):
        raise TypeError(f"reverse={reverse!r} must be True or False")
    parsed = None if budget is None else units.parse_budget(budget)
    init, xs = _as_tensors(init, "init"), _as_tensors(xs, "xs")
    length = _static_length(xs)
    step = tracing.as_the_caller_converts(fn)
    is_eager = tf.executing_eagerly()
    if not is_eager:
        reuse.tie_to_runtime(tf.compat.v1.get_default_graph())

    def traced() -> tuple:
        with tf.variable_creator_scope(_create_eagerly) if is_eager else contextlib.nullcontext():
            loop, results = _loop(step, init, xs, length, reverse, is_eager)
        made.append(loop)
        return results

    made: list[tf.Operation] = []
    concrete = tracing.concrete_function_of("scan", traced)
    tracing.watch_variables(concrete)
    if not tapes.may_be_differentiated_twice(concrete.captured_inputs):
        pairs.checkpoint_when_differentiated(made[0], functools.partial(scan_budget.layout, parsed))
        return tracing.call(concrete)
    pairs.leave_plain(made[0])
    if not (isinstance(parsed, units.Share) and parsed.fraction == 1):
        pairs.warn_of_plain_loop("nested or persistent tapes may differentiate it more than once")
    return tracing.call(concrete)


def _loop(
    step: Body, init: Any, xs: Any, length: int | None, reverse: bool, is_eager: bool
) -> tuple[tf.Operation, tuple]:
    flat_init, flat_xs = _flat(init), _flat(xs)
    count = tf.shape(flat_xs[0])[0] if length is None else tf.constant(length, tf.int32)
    for x in flat_xs if length is not None else flat_xs[1:]:
        if x.shape[0] is None:
            message = "the tensors of xs differ in length"
            tf.debugging.assert_equal(tf.shape(x)[0], count, message=message)
    row_specs = [tf.TensorSpec(x.shape[1:], x.dtype) for x in flat_xs]
    rows = [lists.unstack(x, spec) for x, spec in zip(flat_xs, row_specs, strict=True)]

    def one_step(carry: list[tf.Tensor], x: list[tf.Tensor]) -> tuple:
        result = step(_packed(init, carry), _packed(xs, x))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"fn must return a pair (carry, y), where y may be None; got {result}")
        return _checked_carry(result[0], init), _as_tensors(result[1], "y")

    # The lists for `ys` must exist before the loop, and only a trace of `fn` tells their types.
    # So `fn` is traced into a graph of its own, which the loop's body copies.
    carry_specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in flat_init]
    graph = tracing.trace("scan_step", one_step, (carry_specs, row_specs))
    if is_eager:
        reseed(graph)
    late = tf.nest.flatten([c() for c in graph.deferred_external_captures], expand_composites=True)
    closed_over = [*graph.external_captures, *late]
    y_like = graph.structured_outputs[1]

    def run(done: tf.Tensor, carry: list[tf.Tensor], ys: list[tf.Tensor]) -> tuple:
        index = count - 1 - done if reverse else done
        x = [lists.get(held, index, spec) for held, spec in zip(rows, row_specs, strict=True)]
        copies = Splice(tf.compat.v1.get_default_graph(), "step")
        outputs = copies.call(functions.whole(graph), [*carry, *x, *closed_over])
        return done + 1, outputs[: len(carry)], lists.put(ys, index, outputs[len(carry) :])

    with eager.unrecorded():  # tapes record the call around the loop instead
        done, carry, ys = tracing.while_loop(
            lambda done, *_: done < count,
            run,
            (0, flat_init, [lists.reserve(y, count) for y in _flat(y_like)]),
            maximum_iterations=count,
        )
    draws.keep_in_order(done.op)
    stacked = [lists.stack(held, y, length) for held, y in zip(ys, _flat(y_like), strict=True)]
    return done.op, (_packed(init, carry), _packed(y_like, stacked))


def _as_tensors(nest: Any, name: str) -> Any:
    def convert(leaf: Any) -> tf.Tensor | None:
        if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor | tf.TensorArray):
            raise TypeError(f"{name} holds a {type(leaf).__name__}; scan() takes dense tensors")
        try:
            return None if leaf is None else tf.convert_to_tensor(leaf)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be a nest of tensors, but holds {leaf!r}") from error

    return tf.nest.map_structure(convert, nest)


def _flat(nest: Any) -> list[tf.Tensor]:
    return [leaf for leaf in tf.nest.flatten(nest) if leaf is not None]


def _packed(like: Any, tensors: list[tf.Tensor]) -> Any:
    remaining = iter(tensors)
    return tf.nest.map_structure(lambda leaf: None if leaf is None else next(remaining), like)


def _static_length(xs: Any) -> int | None:
    shapes = [x.shape for x in _flat(xs)]
    if not shapes:
        raise ValueError("xs holds no tensor. To repeat a step n times, pass xs=tf.range(n).")
    if any(shape.rank == 0 for shape in shapes):
        raise ValueError(
            "xs holds a scalar, which has no axis to scan over. "
            "A Python list is read as a nest of sequences: make one sequence with tf.stack."
        )
    lengths = {shape[0] for shape in shapes} - {None}
    if len(lengths) > 1:
        raise ValueError(f"the tensors of xs differ in length: {sorted(lengths)}")
    return lengths.pop() if lengths else None


def _checked_carry(carry: Any, init: Any) -> list[tf.Tensor]:
    try:
        tf.nest.assert_same_structure(init, carry, check_types=False)
    except (TypeError, ValueError) as error:
        raise TypeError(f"fn must return a carry with the structure of init. {error}") from None
    found = []
    for old, new in zip(tf.nest.flatten(init), tf.nest.flatten(carry), strict=True):
        if (old is None) != (new is None):
            raise TypeError("fn must return a carry with None exactly where init has None")
        if old is None:
            continue
        new = tf.convert_to_tensor(new, dtype_hint=old.dtype)
        if new.dtype != old.dtype or not new.shape.is_compatible_with(old.shape):
            raise TypeError(
                f"the carry must keep its type: init has {old.dtype.name} {old.shape} "
                f"where fn returns {new.dtype.name} {new.shape}"
            )
        found.append(new if new.shape.is_subtype_of(old.shape) else tf.ensure_shape(new, old.shape))
    return found


def _create_eagerly(create: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
    """Create a variable eagerly, so that a layer built inside `fn` gets it as in eager code."""
    with tf.init_scope():
        return create(**options)
