import copy
import io
import json
import pickle
import re
import subprocess
import sys

import keras
import matplotlib
import networkx as nx
import pytest
import rich.console
import tensorflow as tf
import tf_keras

import memsaver
from memsaver import planning
from memsaver.core.units import format_bytes
from memsaver.records.layer_names import name_for_all
from memsaver.report.document import Column, Paragraph, Report, Table
from memsaver.report.plots import plot_tradeoff, pyplot

matplotlib.use("Agg")

ODD_NAME = "[bold red]<script>$\\x$ :smile: \x1b[2J\nend[/]"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot().close("all")


def chain(layers=12, name=lambda index: f"forward{index}"):
    graph = nx.DiGraph()
    forward, backward = [name(i) for i in range(layers)], [f"back{i}" for i in range(layers)]
    graph.add_nodes_from([*forward, *reversed(backward)], bytes=2**20, seconds=1)
    nx.add_path(graph, forward)
    nx.add_path(graph, reversed(backward))
    graph.add_edges_from(zip(forward, backward, strict=True))
    return graph


def in_terminal(report, width=200):
    console = rich.console.Console(file=io.StringIO(), force_terminal=True, width=width, height=40)
    console.print(report)
    return console.file.getvalue()


def plan_layers(layer, width=256, batch=4096, **options):
    weights = [tf.Variable(tf.zeros((width, width))) for _ in range(8)]

    def step(x):
        with tf.GradientTape() as tape:
            for w in weights:
                x = layer(x, w)
            loss = tf.reduce_sum(x)
        return tape.gradient(loss, weights)

    return memsaver.plan(step, tf.TensorSpec((batch, width)), **options)


@pytest.fixture(scope="module")
def keras_plan():
    blocks = [keras.layers.Dense(64, activation="tanh", name=f"hidden{i}") for i in range(8)]
    model = keras.Sequential([keras.Input((64,)), keras.layers.BatchNormalization(), *blocks])
    model.compile("adam", "mse")
    spec = tf.TensorSpec((8192, 64))
    return memsaver.plan(model, spec, spec, split=False)


def test_report_gives_the_peaks_the_time_and_what_is_resident(keras_plan):
    report = keras_plan.report()
    assert format_bytes(keras_plan.baseline_bytes) in report
    assert format_bytes(keras_plan.peak_bytes) in report
    assert f"{keras_plan.overhead:.0%} more time" in report
    assert "optimizer state" in report
    assert "predictions" in report


def test_report_names_layers_and_what_is_recomputed(keras_plan):
    held, _, recomputed = keras_plan.report().partition("Recomputed")
    assert "hidden" in held
    assert "/moments" not in held
    assert "Tanh" in recomputed


def test_report_names_the_line_and_the_reason_of_what_must_be_kept():
    def layer(x, w):
        return tf.tanh(x @ w) * tf.random.normal(x.shape)

    kept = plan_layers(layer).report().partition("cannot be recomputed")[2]
    assert f"test_report.py:{layer.__code__.co_firstlineno + 1}" in kept
    assert "random numbers" in kept


def test_report_says_what_would_help_where_recomputation_cannot():
    report = plan_layers(tf.matmul, batch=1).report()
    assert "gradients and other results alone" in report
    assert "LoRA" in report
    assert "Halve the batch" not in report


def language_model(metrics):
    ids = keras.Input((128,), dtype="int32")
    hidden = keras.layers.Dense(32, "relu")(keras.layers.Embedding(4000, 32)(ids))
    model = keras.Model(ids, keras.layers.Dense(4000, name="head")(hidden))
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True), metrics=metrics)
    return model


def test_report_names_a_metric_and_its_advice_comes_true():
    def planned(metrics, batch):
        ids = tf.TensorSpec((batch, 128), tf.int32)
        return memsaver.plan(language_model(metrics), ids, ids, split=False)

    plan = planned(["accuracy"], 8)
    report = plan.report()
    assert "metric sparse_categorical_accuracy" in report.partition("With memsaver")[0]
    assert "loss sparse_categorical_crossentropy" in report
    assert "test_report.py" not in report  # the line that starts training says nothing
    assert max(map(len, report.splitlines())) <= 100
    holder = " ".join(report.split()).partition("The peak is at ")[2].split()[:2]
    assert holder[0] in ("metric", "loss")  # by the version of Keras
    assert " ".join(holder)[:11] in plan.plot().axes[0].texts[0].get_text()
    remedies = {remedy.change: remedy.peak_bytes for remedy in planning.remedies_of(plan)}
    for change, changed in (
        ("Train without the metric sparse_categorical_accuracy", planned([], 8)),
        ("Halve the batch, to 4", planned(["accuracy"], 4)),
    ):  # the allocator may waste up to as much again on so few tensors
        held_bytes = max(planning.summary_of(changed).after.bytes)
        assert 0.9 * held_bytes <= remedies[change] <= min(2 * held_bytes, 0.9 * plan.peak_bytes)


def test_report_names_the_layer_of_a_compiled_calls_gradient():
    grouped = keras.layers.Conv2D(16, 5, groups=8, name="grouped")
    model = keras.Sequential([keras.Input((32, 32, 16)), keras.layers.Dense(16), grouped])
    model.compile("sgd", "mse")
    plan = memsaver.plan(model, tf.zeros((16, 32, 32, 16)), tf.zeros((16, 28, 28, 16)), split=False)
    assert re.search(r"peak is at \S+/grouped\b", plan.report())


@pytest.mark.parametrize("package", [keras, tf_keras])
def test_report_names_layers_as_the_model_does(package):
    names = {"dense": 256, "dense_1": 512, "dense_1_1": 384, "block_12": 64}
    layers = [package.layers.Dense(width, "tanh", name=name) for name, width in names.items()]
    model = package.Sequential([package.Input((64,)), *layers], name="net_2")
    model.compile("sgd", "mse")
    plan = memsaver.plan(model, tf.zeros((4096, 64)), tf.zeros((4096, 64)))
    summary = planning.summary_of(plan)
    shown = {row.layer for row in summary.held_before if row.what == "activations"}
    assert {"net_2/dense", "net_2/dense_1"} <= shown
    assert {path for path in shown if "net" in path} <= {f"net_2/{name}" for name in names}


def test_repeated_layers_share_a_row(keras_plan):
    assert re.search(
        r"activations of sequential\w*/hidden\* +float32\[8192,64\] \+[567]", keras_plan.report()
    )


@pytest.mark.parametrize(
    ("paths", "name"),
    [
        (["a_1/b"], "a_1/b"),
        (["a_1/b_7", "a_12/b_7"], "a_*/b_7"),
        (["conv2d_1", "conv2d"], "conv2d*"),
        (["block1_conv", "block11_conv"], "block*_conv"),
    ],
)
def test_a_star_stands_for_the_numbers_that_differ(paths, name):
    assert name_for_all(paths) == name


def test_the_advice_to_spend_more_time_allows_for_smaller_chunks():
    ids = tf.TensorSpec((8, 128), tf.int32)
    plan = memsaver.plan(language_model([]), ids, ids, max_overhead=0.05)
    lowest = memsaver.plan(language_model([]), ids, ids, checkpoints="memory")
    (remedy,) = (remedy for remedy in planning.remedies_of(plan) if "memory" in remedy.change)
    assert 0.8 * lowest.peak_bytes <= remedy.peak_bytes <= 2 * lowest.peak_bytes
    assert remedy.overhead == pytest.approx(lowest.overhead, abs=0.1)


def test_a_size_stays_on_one_line():
    for padding in range(88, 100):
        assert "20.0 MiB" in Report.of([Paragraph(f"{'x' * padding} 20.0 MiB")])


def test_report_says_that_a_step_fits_already():
    assert "fits its budget as it is" in memsaver.plan(chain(), budget="1GiB").report()


def test_a_budget_that_is_met_gets_no_advice_that_could_raise_the_peak():
    report = memsaver.plan(chain(), budget="4MiB").report()
    assert "lower the budget" in report and "checkpoints=" not in report


def test_report_is_text_that_echoes_copies_and_prints_anywhere(keras_plan):
    report = keras_plan.report()
    assert isinstance(report, str)
    assert repr(report) == report
    assert report.isascii()
    for twin in (copy.deepcopy(report), pickle.loads(pickle.dumps(report))):
        assert twin._repr_html_() == report._repr_html_()


def test_names_stay_text_in_every_form():
    plan = memsaver.plan(chain(name=lambda index: f"{ODD_NAME}{index}"), budget=0.6)
    plan.plot().canvas.draw()
    report = plan.report()
    spelled = "[bold red]<script>$\\x$ :smile: \\x1b[2J\\nend[/]"
    assert spelled in report
    assert "\x1b" not in report
    assert spelled in in_terminal(report)
    assert "\x1b[2J" not in in_terminal(report)
    assert "&lt;script&gt;" in report._repr_html_()
    assert "<script>" not in report._repr_html_()


def test_a_narrow_terminal_wraps_a_wide_table_and_cuts_nothing_off():
    cells = ["41.2 MiB", "3.3x less", "26%", "41.6 MiB", "68.2 MiB", "0.172 s (1.23x)"]
    columns = [Column(""), *[Column("Measured peak", numeric=True)] * len(cells)]
    shown = in_terminal(Report.of([Table("", columns, [["planned", *cells]])]), width=80)
    assert all(word in shown for word in ("planned", "41.2 MiB", "less", "(1.23x)"))


def test_a_long_path_wraps_between_its_parts():
    parts = [f"a_rather_long_name_{index}" for index in range(12)]
    table = Table("", [Column("Layer"), Column("Source")], [["/".join(parts), "model.py:138"]])
    report = Report.of([table])
    assert all(part in report for part in [*parts, "model.py:138"])
    assert max(map(len, report.splitlines())) <= 100


def test_a_loop_over_the_whole_step_is_not_blamed_on_one_layer():
    report = " ".join(plan_layers(lambda x, w: tf.tanh(x @ w)).report().split())
    assert "Planned for the inputs float32[4096,256]." in report
    assert re.search(r"The peak is at the loop over MatMul to \w+", report)
    assert re.search(r"float32\[4096,256\] \d+ along axis 0", report)
    assert "gradients of Variable and 7 more" in report and "in_chunks" not in report


def test_the_allocators_waste_has_a_row_of_its_own(keras_plan):
    curve = planning.summary_of(keras_plan).after
    waste = format_bytes(keras_plan.peak_bytes - max(curve.bytes))
    assert re.search(rf"{waste} +\d+% +\(room for the waste of the allocator", keras_plan.report())


def test_saving_does_not_search_for_advice(tmp_path):
    plan = memsaver.plan(chain(40))
    plan.save(tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text())["ways_out"] is None
    assert "saved before" in " ".join(memsaver.Plan.load(tmp_path / "plan.json").report().split())


def test_the_weight_to_freeze_is_named_and_adamw_is_not_taken_for_adam():
    def planned(is_trained):
        big = keras.layers.Dense(4096, name="wide", trainable=is_trained)
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(256), big])
        model.compile("adamw", "mse")
        return memsaver.plan(model, tf.zeros((1, 8)), tf.zeros((1, 4096)))

    plan = planned(True)
    (remedy,) = (each for each in planning.remedies_of(plan) if "Freeze" in each.change)
    assert "wide/kernel (float32[256,4096])" in remedy.change
    assert planned(False).peak_bytes <= 1.1 * remedy.peak_bytes + 2**17 < plan.peak_bytes
    assert "optimizer AdamW" in plan.report() and "Halve the batch" not in plan.report()


def test_a_loaded_plan_reports_and_plots_the_same(keras_plan, tmp_path):
    keras_plan.report()
    keras_plan.save(tmp_path / "plan.json")
    loaded = memsaver.Plan.load(tmp_path / "plan.json")
    assert loaded.report() == keras_plan.report()
    assert loaded.plot().axes[0].get_title() == keras_plan.plot().axes[0].get_title()


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_step_with_no_memory_reports_and_plots(count):
    graph = nx.DiGraph()
    graph.add_nodes_from(range(count), bytes=0, seconds=0)
    plan = memsaver.plan(graph)
    assert "0 B" in plan.report()
    plan.plot().canvas.draw()


def test_plot_shows_both_curves_the_budget_and_the_recomputed_stretches():
    plan = memsaver.plan(chain(), budget="7MiB")
    (ax,) = plan.plot().axes
    drawn = dict(zip(*reversed(ax.get_legend_handles_labels()), strict=True))
    assert drawn["plain"].get_data().values.max() * 2**20 == plan.baseline_bytes
    assert drawn["planned"].get_data().values.max() * 2**20 == plan.peak_bytes
    assert drawn["planned"].get_data().edges[-1] == pytest.approx(1 + plan.overhead)
    assert drawn["budget"].get_ydata()[0] == 7
    share = (drawn["recomputing"].get_data().values > 0).mean()
    assert share == pytest.approx(plan.overhead / (1 + plan.overhead), abs=0.02)
    assert "Predicted" in ax.get_title()


def test_plot_draws_on_the_axes_given():
    figure, (left, right) = pyplot().subplots(1, 2)
    assert memsaver.plan(chain()).plot(right) is figure
    assert right.has_data()
    assert not left.has_data()


def test_labels_of_a_curve_are_not_read_as_formulas():
    name = "_a $\\x$"
    figure = plot_tradeoff({name: [(1.0, 2**20), (1.2, 2**19)]}, title=name)
    figure.canvas.draw()
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == [name]


def test_reports_need_neither_tensorflow_nor_matplotlib_and_plots_name_their_extra():
    program = """
import sys
sys.modules["matplotlib"] = sys.modules["tensorflow"] = None  # as if not installed
import memsaver, networkx
plan = memsaver.plan(networkx.DiGraph(), budget=1)
print(plan.report())
plan.plot()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "Predicted peak" in done.stdout
    assert "memsaver[plot]" in done.stderr.splitlines()[-1]
