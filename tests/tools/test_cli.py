import json
import subprocess
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import memsaver
from memsaver import cli, commands, planning
from memsaver.tools.dimensions import LENGTH, SIDE, resized
from memsaver.tools.largest import largest_within
from memsaver.tools.options import InputShape, read_options
from memsaver.tools.outputs import check_outputs
from tests.helpers import cli_models

CLASSIFIER, SMALL = "tests.helpers.cli_models:classifier", "tests.helpers.cli_models:small"
SPARSE = "sparse_categorical_crossentropy"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run a command line in a folder of its own, and return the status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        capsys.readouterr()
        try:
            status = cli.main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def answer(run):
    def answer(line):
        status, output, errors = run(f"{line} --json")
        assert status == 0, errors
        return json.loads(output)

    return answer


def compiled_classifier(**options):
    model = cli_models.classifier()
    model.compile("adam", SPARSE, **options)
    return model


def examples(count):
    return np.random.default_rng(0).normal(size=(count, 16)), np.arange(count, dtype="uint8") % 4


def in_a_process(*words):
    command = [sys.executable, *words]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("command", [[], ["plan"], ["sweep"], ["max-batch"], ["max-length"]])
def test_help_imports_nothing_heavy(command):
    done = in_a_process("-X", "importtime", "-m", "memsaver", *command, "--help")
    assert done.returncode == 0
    assert "usage: memsaver" in done.stdout
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "argparse" in imported and imported.isdisjoint({"tensorflow", "keras", "numpy"})


def test_plan_prints_the_report_with_its_defaults_and_writes_its_files(run):
    status, output, _ = run(f"plan {CLASSIFIER} --batch 8192 --save p.json --plot p.png")
    assert status == 0
    assert all(default in output for default in (SPARSE, "Adam", "float32", "CPU:0"))
    saved = memsaver.Plan.load("p.json")
    assert output.strip() == planning.report_with_flags(saved)
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")


def test_advice_has_flags_in_the_command_and_keywords_in_python():
    plan = commands.plan(CLASSIFIER, batch=8192, split=False, max_overhead=0.02)
    keywords, flags = (
        " ".join(text.split()) for text in (plan.report(), planning.report_with_flags(plan))
    )
    assert 'checkpoints="memory", without max_overhead' in keywords and "batch=4096" in keywords
    assert "--checkpoints memory, without --max-overhead" in flags and "--batch 4096" in flags


def test_a_saved_plan_applies_in_fit(answer):
    found = answer(f"plan {CLASSIFIER} --batch 8192 --budget 10 mib --metrics Accuracy --save p")
    assert found["peak_bytes"] <= found["budget_bytes"] == 10 * 2**20 < found["baseline_bytes"]
    model, saved = compiled_classifier(metrics=["accuracy"]), memsaver.Plan.load("p")
    memsaver.checkpoint_model(model, checkpoints=saved)
    history = model.fit(*examples(8192), batch_size=8192, verbose=0).history
    assert np.isfinite(history["loss"]).all()
    assert memsaver.plan_of(model).peak_bytes == pytest.approx(saved.peak_bytes, rel=0.02)


@pytest.mark.slow
def test_a_model_with_only_a_train_step_is_planned_for_the_batch_that_comes_with_it(answer):
    found = answer("plan tests.helpers.cli_models:own_step --save p")
    assert found["settings"]["inputs"] == "float32 (2048, 16)"
    assert found["settings"]["metrics"] == "spread"
    assert found["peak_bytes"] < 0.7 * found["baseline_bytes"]
    model, batch = cli_models.own_step()
    memsaver.checkpoint_model(model, checkpoints=memsaver.Plan.load("p")).compile("adam")
    model.fit(batch, batch_size=2048, verbose=0)
    applied = memsaver.plan_of(model)
    assert applied.overhead == pytest.approx(found["overhead"], rel=0.02)
    # A file holds no order for the small ops, and theirs moves the allocator's holes.
    assert applied.peak_bytes <= 1.02 * found["peak_bytes"]


@pytest.mark.parametrize(
    ("line", "setting", "value"),
    [
        ("tests.helpers.cli_models:built_by_its_first_batch --batch 5", "batch", 5),
        ("tests.helpers.cli_models:unserializable", "metrics", "spread"),
        ("tests.helpers.cli_models:weighted", "metrics", "CosineSimilarity"),
        ("tests.helpers.cli_models:weighted --metrics mae", "metrics", "mae"),
        ("tests.helpers.cli_models:with_a_batch --batch 3", "targets", "int32 (3,)"),
        ("tests.helpers.cli_models:unserializable --optimizer sgd", "metrics", "spread"),
        ("tests.helpers.cli_models:unserializable --device gpu", "xla", True),
        (
            "tests.helpers.cli_models:BuildsLate --input-shape 4 --precision bf16",
            "precision",
            "mixed_bfloat16",
        ),
    ],
)
def test_the_settings_are_those_that_fit_would_use(answer, line, setting, value):
    assert answer(f"plan {line}")["settings"][setting] == value


def test_a_script_does_not_see_the_commands_arguments(answer, run):
    script = (
        "import argparse\nfrom tests.helpers.cli_models import small\n"
        "argparse.ArgumentParser().parse_args()\n"
    )
    Path("train.py").write_text(script)
    assert answer("plan train.py:small")["settings"]["batch"] == 32
    Path("train.py").write_text("raise SystemExit(0)")
    status, _, errors = run("plan train.py:small")
    assert status == 1 and "cannot import 'train.py'" in errors


def test_planning_a_recurrent_layer_for_an_absent_gpu_names_cudnn():
    with pytest.warns(UserWarning, match="use_cudnn=False"):
        commands.plan("tests.helpers.cli_models:gated", device="gpu")


def test_every_command_says_that_an_absent_gpu_may_run_another_graph(answer):
    note = answer(f"plan {SMALL} --device gpu --save plan.json")["note"]
    assert "a GPU may run another graph" in note and "note" not in answer(f"plan {SMALL}")
    for found in (
        memsaver.Plan.load("plan.json"),
        commands.sweep(SMALL, points=1, device="gpu"),
        commands.max_batch(SMALL, memory="250MiB", device="gpu", max_overhead=0),
    ):
        assert note in " ".join(found.report().split())


def test_a_saved_plan_that_does_not_apply_says_what_it_is_for(answer):
    answer(f"plan {SMALL} --batch 64 --optimizer SGD --save p.json")
    model = cli_models.small()
    model.compile("adam", "mse")
    memsaver.checkpoint_model(model, checkpoints=memsaver.Plan.load("p.json"))
    with pytest.raises(ValueError, match=r"Plan again.*batch 64.*optimizer SGD"):
        model.fit(np.ones((32, 4, 4, 3)), np.ones((32, 2)), verbose=0)


def test_a_compiled_file_brings_its_own_settings_until_options_replace_them(answer):
    model = cli_models.small()
    model.compile("rmsprop", keras.losses.Huber(), metrics=[keras.metrics.MeanAbsoluteError()])
    model.save("model.keras")
    own = answer("plan model.keras")["settings"]
    assert (own["loss"], own["optimizer"], own["xla"]) == ("Huber", "RMSprop", False)
    new = answer("plan model.keras --loss MAE --precision Mixed-BFloat16 --device gpu --xla")
    assert new["settings"] == own | {
        "loss": "mae",
        "precision": "mixed_bfloat16",
        "device": "GPU:0",
        "xla": True,
    }
    assert keras.config.dtype_policy().name == "float32"


def test_an_empty_list_of_metrics_drops_those_of_the_file(tmp_path):
    compiled_classifier(metrics=["accuracy"]).save(tmp_path / "model.keras")
    own, bare = (commands.plan(tmp_path / "model.keras", metrics=m) for m in (None, ""))
    assert any("ArgMax" in name for name in own.schedule)
    assert not any("ArgMax" in name for name in bare.schedule)


def test_each_output_gets_a_loss_and_targets_to_suit_it(answer):
    settings = answer("plan tests.helpers.cli_models:two_heads --batch 8")["settings"]
    assert settings["loss"] == f"{SPARSE} and binary_crossentropy"
    assert settings["targets"] == "int64 (8,) and float32 (8, 1)"


def test_input_shape_fills_in_what_the_model_leaves_open(answer):
    settings = answer("plan tests.helpers.cli_models:any_length --input-shape 12 --batch 2")[
        "settings"
    ]
    assert (settings["inputs"], settings["targets"]) == ("int32 (2, 12)", "int64 (2, 12)")


def test_a_python_file_and_a_shape_split_by_the_shell_are_read(answer):
    found = answer(f"plan {cli_models.__file__}:Subclassed --input-shape 4, 4, 3")
    assert found["settings"]["inputs"] == "float32 (32, 4, 4, 3)"


@pytest.mark.parametrize(
    "typed",
    [
        "224x224x3",
        "224X224X3",
        "224, 224, 3",
        " 224 224 3 ",
        "224 x 224 x 3",
        "224\N{MULTIPLICATION SIGN}224\N{MULTIPLICATION SIGN}3",
        "(None, 224, 224, 3)",
        "[224,224,3]",
        (224, 224, 3),
        [(None, 224, 224, 3)],
    ],
)
def test_a_shape_reads_the_same_however_it_is_typed(typed):
    assert read_options(input_shape=typed).input_shapes == (InputShape((224, 224, 3)),)


@pytest.mark.slow
def test_sweep_trades_time_for_memory_and_each_peak_works_as_a_budget(answer):
    points = answer(f"sweep {CLASSIFIER} --batch 8192 --points 3 --plot s.svg")["points"]
    peaks, overheads = ([point[key] for point in points] for key in ("peak_bytes", "overhead"))
    assert len(points) > 2
    assert peaks == sorted(peaks, reverse=True)
    assert overheads == sorted(overheads)
    assert Path("s.svg").exists()
    assert commands.plan(CLASSIFIER, batch=8192, budget=peaks[-1]).peak_bytes <= peaks[-1]


@pytest.mark.slow
def test_sweep_measures_each_point_and_leaves_the_weights_as_they_were():
    model = compiled_classifier()
    before = model.get_weights()
    found = commands.sweep(model, batch=8192, points=1, measure=True)
    plain, planned = found.points
    assert planned.measured_peak_bytes < 0.8 * plain.measured_peak_bytes
    assert "Measured peak" in found.report()
    assert all(map(np.array_equal, before, model.get_weights()))
    assert int(model.optimizer.iterations) == 0


@pytest.mark.slow
def test_the_largest_batch_really_trains_within_the_memory():
    model, memory_bytes = compiled_classifier(), 32 * 2**20
    found = commands.max_batch(model, memory="32 MiB")
    assert found.batch > 1.3 * found.plain_batch
    assert max(found.total_bytes, found.plain_total_bytes) <= memory_bytes
    assert f"batch_size={found.batch}" in found.report()
    memsaver.checkpoint_model(model, budget=found.budget_bytes)
    x, y = tf.zeros((found.batch, 16)), tf.zeros(found.batch, tf.int64)
    held_bytes = memsaver.measure(model.train_on_batch, x, y, runs=1).peak_bytes
    resident_bytes = sum(
        v.numpy().nbytes for v in (x, y, *model.variables, *model.optimizer.variables)
    )
    assert held_bytes + resident_bytes <= memory_bytes


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_printed_budget_trains_with_no_warning_in_the_printed_time():
    model = compiled_classifier()
    found = commands.max_batch(model, memory="32 MiB")
    memsaver.checkpoint_model(model, budget=found.budget_bytes)
    x, y = np.zeros((3 * found.batch, 16), "float32"), np.zeros(3 * found.batch, "int64")
    model.fit(x, y, batch_size=found.batch, verbose=0)
    assert memsaver.plan_of(model).overhead == pytest.approx(found.plan.overhead, abs=0.05)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_longest_sequence_trains_within_its_budget(answer):
    found = answer("max-length tests.helpers.cli_models:of_length --memory 40MiB --batch 2")
    assert found["size"] > 1.5 * found["plain_size"] > 0
    assert found["settings"]["inputs"] == f"int32 (2, {found['size']})"
    model, ids = cli_models.of_length(found["size"]), tf.zeros((2, found["size"]), tf.int32)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    memsaver.checkpoint_model(model, budget=found["budget_bytes"])
    peak_bytes = memsaver.measure(model.train_on_batch, ids, ids, runs=1).peak_bytes
    assert peak_bytes <= found["budget_bytes"]


@pytest.mark.slow
def test_the_largest_image_has_targets_to_suit_it(answer):
    found = answer("max-image tests.helpers.cli_models:any_image --memory 96MiB")
    side = found["size"]
    assert side >= found["plain_size"] > 0 and found["total_bytes"] <= 96 * 2**20
    assert found["settings"]["targets"] == f"float32 (1, {side // 2}, {side // 2}, 1)"


@pytest.mark.parametrize(
    ("dimension", "shapes", "expected"),
    [
        (LENGTH, [(2, 9), (2, 9, 4), (2,), (2, 5)], [(2, 64), (2, 64, 4), (2,), (2, 5)]),
        (SIDE, [(2, 3, 8, 9), (2, 8, 9), (2, 8)], [(2, 3, 64, 64), (2, 64, 64), (2, 8)]),
        (SIDE, [(2,), (2, 8, 8, 8, 1)], [(2,), (2, 64, 64, 64, 1)]),
    ],
)
def test_labels_and_masks_are_resized_with_the_input(dimension, shapes, expected):
    assert resized(shapes, dimension, 64) == expected


def test_the_plain_batch_is_the_last_that_plan_says_fits(answer):
    batch = answer(f"max-batch {SMALL} --memory 1MB")["plain_batch"]
    plans = [answer(f"plan {SMALL} --batch {size}") for size in (batch, batch + 1)]
    fitting, larger = (plan["baseline_bytes"] + plan["resident_bytes"] for plan in plans)
    # 5% is left spare. The search traces once, for any batch, which adds a few shape tensors, and
    # those move the allocator's waste.
    assert fitting <= 1.01 * 950_000 and larger > 0.99 * 950_000


@pytest.mark.slow
@pytest.mark.parametrize("model", ["recurrent", "Subclassed --input-shape 8"])
def test_max_batch_answers_for_a_step_that_one_trace_cannot_serve(answer, model):
    found = answer(f"max-batch tests.helpers.cli_models:{model} --memory 16MiB")
    assert found["batch"] >= found["plain_batch"] > 0
    assert found["total_bytes"] <= 16 * 2**20


@pytest.mark.parametrize(
    "total",
    [
        lambda batch: 500 + 7 * batch,
        lambda batch: max(9_000, 3 * batch),
        lambda batch: batch**2,
        lambda batch: 1000 * (batch // 100),
        lambda batch: 20_000 + batch,
    ],
)
def test_the_search_finds_the_largest_batch_for_any_rising_total(total):
    expected = sum(total(batch) <= 10_000 for batch in range(1, 5000))
    assert largest_within(total, 10_000, first=32) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "COMMAND"),
        (f"max-batch {SMALL}", "--memory"),
        ("plan missing.keras", "no model file 'missing.keras'"),
        ("plan ./models/missing", "no model file"),
        ("plan resnet51", "did you mean ResNet50"),
        ("plan no_such_module:build", "No module named 'no_such_module'"),
        ("plan tests.helpers.cli_models:absent", "no function 'absent'"),
        ("plan tests.helpers.cli_models:broken", "no such setting"),
        ("plan tests.helpers.cli_models:wordy", "differ: one is 3, the other is 4"),
        ("plan tests.helpers.cli_models:OwnStep", "return model, batch"),
        ("plan tests.helpers.cli_models:with_a_ragged_batch", "the same first size"),
        ("plan tests.helpers.cli_models:with_a_batch --input-shape 16", "give no input shape"),
        ("plan os:getcwd", "returned a str"),
        ("plan tests.helpers.cli_models:Subclassed", "--input-shape"),
        ("plan tests.helpers.cli_models:any_length", "partly unknown"),
        ("plan tests.helpers.cli_models:fixed_batch", "batch size at 8"),
        ("max-batch tests.helpers.cli_models:fixed_batch --memory 1GB", "batch size at 8"),
        (f"plan {SMALL} --input-shape 5x5x3", "does not suit"),
        (f"plan {SMALL} --input-shape big", "as an input shape"),
        (f"plan {SMALL} --input-shape 4x4x3:integer", "unknown dtype"),
        (f"plan {SMALL} --batch 0", "batch size must be"),
        (f"plan {SMALL} --budget lots", "as a size"),
        (f"plan {SMALL} --budget 8G", "ambiguous"),
        (f"plan {SMALL} --budget 10B", "Pass --budget "),
        (f"plan {SMALL} --max-overhead 20", "write 20%"),
        (f"plan {SMALL} --optimizer adan", "did you mean Adam"),
        (f"plan {SMALL} --loss hubber", "did you mean huber"),
        (f"plan {SMALL} --precision tiny", "unknown precision"),
        (f"plan {SMALL} --device tpu", "--device tpu"),
        (f"plan {SMALL} --save nowhere/p.json", "cannot write"),
        (f"plan {SMALL} --save model.keras", "not a model"),
        (f"plan {SMALL} --save model.h5", "not a model"),
        (f"plan {SMALL} --save p.png --plot ./p.png", "a file of its own"),
        (f"plan {SMALL} --plot picture", "format"),
        (f"sweep {SMALL} --measure --device gpu", "cannot measure"),
        (f"max-batch {SMALL} --memory 100B", "not even a batch of 1"),
        (f"max-length {SMALL} --memory 1GB", "holds no sequence"),
        (f"max-length {CLASSIFIER} --memory 1GB --length 8", "leave it out"),
        (f"max-image {SMALL} --memory 1GB", "Write None for that size"),
        ("max-image tests.helpers.cli_models:of_length --memory 1GB", "takes `side`"),
    ],
)
def test_a_mistake_gets_one_line_that_names_the_cause(run, line, cause):
    status, output, errors = run(line)
    assert status != 0
    assert not output
    assert cause in errors
    assert errors.count("\n") == 1


@pytest.mark.parametrize("option", ["--save train.py", "--save config.json", "--plot photo.png"])
def test_a_file_of_the_users_is_never_overwritten(run, option):
    path = Path(option.split()[1])
    path.write_text("mine")
    status, _, errors = run(f"plan {SMALL} {option}")
    assert (status, path.read_text()) == (1, "mine")
    assert "exists and is not" in errors


@pytest.mark.parametrize("picture", ["p.png", "p.svg", "p.pdf"])
def test_an_earlier_answer_or_an_empty_file_may_be_replaced(run, picture):
    Path("p.json").touch()
    assert run(f"plan {SMALL} --save p.json --plot {picture}")[0] == 0
    check_outputs("p.json", picture)


def test_a_damaged_file_gets_one_line(run):
    cli_models.small().save("whole.keras")
    Path("cut.keras").write_bytes(Path("whole.keras").read_bytes()[:500])
    with zipfile.ZipFile("empty.keras", "w") as archive:
        archive.writestr("other.txt", "")
    for name in ("cut.keras", "empty.keras"):
        status, _, errors = run(f"plan {name}")
        assert (status, errors.count("\n")) == (1, 1)
        assert f"'{name}' is damaged" in errors


@pytest.mark.filterwarnings("ignore:The object being serialized")
def test_code_in_a_model_file_is_not_run(run):
    doubled = keras.layers.Lambda(lambda x: 2 * x)
    keras.Sequential([keras.Input((2,)), doubled, keras.layers.Dense(1)]).save("code.keras")
    status, _, errors = run("plan code.keras")
    assert status == 1
    assert "safe mode" in errors


def test_a_model_object_is_never_compiled_behind_the_callers_back():
    with pytest.raises(ValueError, match="compile"):
        commands.plan(cli_models.small())
    with pytest.raises(ValueError, match="brings its own optimizer"):
        commands.plan(compiled_classifier(), optimizer="sgd")


@pytest.mark.slow
def test_the_real_process_keeps_tensorflows_logs_out_of_its_output(monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)
    failed = in_a_process("-m", "memsaver", "plan", "tests.helpers.cli_models:any_length")
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    done = in_a_process("-m", "memsaver", "plan", CLASSIFIER, "--json")
    assert json.loads(done.stdout)["settings"]["batch"] == 32


@pytest.mark.slow
def test_an_application_is_named_in_any_letter_case(answer):
    found = answer("plan mobile_net --input-shape 64x64x3 --batch 64")
    assert found["peak_bytes"] < found["baseline_bytes"] / 2


def test_max_batch_leaves_a_card_what_tensorflow_withholds():
    found = commands.max_batch(SMALL, memory="250MiB", device="gpu", max_overhead=0)
    assert 20 * 2**20 < found.total_bytes <= 25 * 2**20
    assert "225 MiB" in found.report()


def test_the_search_stops_at_the_most_that_it_is_allowed():
    assert largest_within(lambda batch: 100 + batch // 1000, 10_000, 4, 0.02, most=768) == 768
