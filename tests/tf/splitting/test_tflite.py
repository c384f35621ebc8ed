"""A split function converts to TensorFlow Lite, and gives the same values there."""

import pytest
import tensorflow as tf

import memsaver
from memsaver import planning
from tests.helpers.passes import normal
from tests.helpers.steps import assert_close
from tests.helpers.tiers import slow_except

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter is deprecated")

HEAD = normal(16, 2048, seed=1) / 4
FILTERS = [normal(3, 3, *channels) / 9 for channels in ((1, 16), (16, 16), (16, 1))]


def stored_and_combined(x):
    """Rows of floats, integers and booleans, and each way to combine chunks."""
    h = tf.tanh(x @ HEAD)
    rows = [tf.reduce_logsumexp(h, -1), tf.argmax(h, -1), tf.reduce_any(h > 0.999, -1)]
    combine = (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min)
    tests = [tf.reduce_any(h > 0.999, 0), tf.reduce_all(h < 0.999, 0)]
    return [*rows, *(each(h, 0) for each in combine), *tests]


def attention(x):
    """Cut along an inner axis, with a custom gradient and a mask that depends on the position."""
    heads = tf.transpose(tf.reshape(x, [-1, 2, 8]), [1, 0, 2])
    scores = tf.nn.silu(tf.matmul(heads, heads, transpose_b=True))
    return [tf.nn.softmax(scores) @ heads]


def two_passes(x):
    h = tf.tanh(x @ HEAD)
    return [tf.reduce_sum(tf.exp(h - tf.reduce_max(h)), -1)]


def image(x):
    """Cut into tiles along two axes."""
    h = tf.reshape(tf.tile(x[:2048], [8, 1]), [1, 512, 512, 1])
    for filters in FILTERS:
        h = tf.tanh(tf.nn.conv2d(h, filters, 1, "SAME"))
    return [h]


def interpreted(model, x):
    interpreter = tf.lite.Interpreter(model_content=model)
    results = interpreter.get_signature_runner()(x=x.numpy())
    return [results[f"output_{index}"] for index in range(len(results))]


def converted(module, source, folder):
    if source == "saved":
        tf.saved_model.save(module, str(folder), module.forward.get_concrete_function())
        return tf.lite.TFLiteConverter.from_saved_model(str(folder)).convert()
    functions = [module.forward.get_concrete_function()]
    return tf.lite.TFLiteConverter.from_concrete_functions(functions, module).convert()


def module_of(function, rows, **options):
    module = tf.Module()
    signature = [tf.TensorSpec((rows, 16), name="x")]
    module.forward = memsaver.function(
        function, checkpoints="memory", input_signature=signature, **options
    )
    return module


@pytest.mark.parametrize("source", slow_except(["function", "saved"], "function"))
@pytest.mark.parametrize("rows", slow_except([2051, 2048, None], 2051))
@pytest.mark.parametrize(
    "function", slow_except([stored_and_combined, attention, two_passes], stored_and_combined)
)
def test_the_converted_model_gives_the_same_values(function, rows, source, tmp_path):
    x, module = normal(rows or 2051, 16), module_of(function, rows, max_shapes=[(rows or 2051, 16)])
    module.forward(x)
    assert any(planning.splits_of(memsaver.plan_of(module.forward)))
    model = converted(module, source, tmp_path)
    for batch in [x] if rows else [x, x[:5]]:
        assert_close(interpreted(model, batch), function(batch))


@pytest.mark.slow
def test_a_frozen_function_converts():
    """With no module to save, the converter freezes the graph and runs Grappler on it."""
    x, module = normal(2051, 16), module_of(two_passes, 2051)
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [module.forward.get_concrete_function()]
    )
    interpreter = tf.lite.Interpreter(model_content=converter.convert())
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    assert_close(
        [interpreter.get_tensor(interpreter.get_output_details()[0]["index"])], two_passes(x)
    )


@pytest.mark.slow
def test_a_tiled_function_converts(tmp_path):
    x, module = normal(2048, 16), module_of(image, 2048)
    module.forward(x)
    assert planning.splits_of(memsaver.plan_of(module.forward))[0].tiles
    assert_close(interpreted(converted(module, "function", tmp_path), x), image(x))
