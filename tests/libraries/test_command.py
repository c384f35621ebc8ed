"""The command on a model of Transformers, of which it reads only the config."""

import json

import pytest
import torch
import transformers

import memsaver
from memsaver import cli, commands
from tests.helpers.torch_steps import step_peak
from tests.helpers.transformers_steps import WORDS, language_model


@pytest.fixture
def folder(tmp_path):
    config = language_model(use_cache=False).config
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(tmp_path)
    return tmp_path


def answer(capsys, *words):
    assert cli.main([*map(str, words), "--json"]) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)


def test_the_answer_is_that_of_the_real_model(folder):
    plan = commands.plan(folder, batch=2, length="1k")
    model, ids = language_model(use_cache=False), torch.randint(WORDS, (2, 1024))

    def loss():
        return model(ids, labels=ids).loss

    assert step_peak(model, loss) == pytest.approx(plan.baseline_bytes, rel=0.05)
    memsaver.checkpoint_model(model, checkpoints=plan)
    # The plan counts what is kept for the logits, which this loss drops.
    assert 0.6 * plan.peak_bytes < step_peak(model, loss) <= plan.peak_bytes


def test_it_counts_the_weights_and_the_optimizer_s_state(folder, capsys):
    weight_bytes = sum(weight.nbytes for weight in language_model().parameters())
    for options, times in [((), 3), (("--optimizer", "sgd"), 1), (("--lora",), 1.05)]:
        found = answer(capsys, "plan", *options, folder, "--length", 256)
        assert found["resident_bytes"] == pytest.approx(times * weight_bytes, rel=0.03)


@pytest.mark.parametrize("precision", ["bfloat16", "bf16"])
def test_a_gpu_s_attention_with_dropout_takes_no_quadratic_memory(tmp_path, precision):
    transformers.GPT2Config(n_layer=2, vocab_size=99, n_positions=2**14).save_pretrained(tmp_path)
    short, long = (
        commands.plan(tmp_path, batch=1, length=length, device="gpu", precision=precision)
        for length in (2**13, 2**14)
    )
    assert long.baseline_bytes < 2.1 * short.baseline_bytes


def test_the_other_commands_and_a_name_of_the_hub(capsys):
    model = ("distilbert/distilgpt2", "--length", 128, "--lora", 4)
    largest = answer(capsys, "max-batch", *model, "--memory", "1GiB")
    assert largest["batch"] > largest["plain_batch"] > 0
    assert "rank 4" in largest["settings"]["model"]
    plain, planned = answer(capsys, "sweep", *model, "--points", 1)["points"]
    assert planned["peak_bytes"] < plain["peak_bytes"] / 4


def test_the_longest_sequence_ends_at_the_positions_that_a_model_has_learned(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, n_positions=320)
    config.save_pretrained(tmp_path)
    found = commands.max_length(tmp_path, memory="1GiB")
    assert found.size == found.plain_size == 320
    assert "learned 320 positions" in " ".join(found.report().split())


def test_an_image_model_needs_no_option(tmp_path):
    config = transformers.ViTConfig(
        num_hidden_layers=2, architectures=["ViTForImageClassification"]
    )
    config.save_pretrained(tmp_path)
    assert "(8, 3, 224, 224)" in commands.plan(tmp_path).report()


@pytest.mark.parametrize("task", ["Model", "ForQuestionAnswering", "ForSequenceClassification"])
def test_any_task_is_planned_for_a_length_that_the_model_takes(task, tmp_path):
    config = transformers.RobertaConfig(num_hidden_layers=1, max_position_embeddings=514)
    config.architectures = [f"Roberta{task}"]
    config.save_pretrained(tmp_path)
    assert "(8, 512)" in " ".join(commands.plan(tmp_path).report().split())
    with pytest.raises(ValueError, match="514 positions"):
        commands.plan(tmp_path, length=600)


def test_remote_code_is_never_run(tmp_path, capsys):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert cli.main(["plan", str(tmp_path)]) == 1
    assert "does not run" in capsys.readouterr().err and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["plan", "--length", "many"], "the length must be a whole number"),
        (["plan", "--xla"], "for Keras"),
        (["plan", "--optimizer", "adamv"], "did you mean"),
        (["sweep", "--measure"], "no weights"),
    ],
)
def test_a_mistake_gets_one_line(folder, capsys, words, message):
    assert cli.main([words[0], str(folder), *words[1:]]) == 1
    assert message in capsys.readouterr().err
