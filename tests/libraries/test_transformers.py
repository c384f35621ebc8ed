"""Transformers and Accelerate, and PEFT and the libraries for quantization on top of them."""

import bitsandbytes
import peft
import pytest
import torch
import torch.nn.functional as F
import torchao.quantization
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState

import memsaver
from tests.helpers.torch_steps import assert_equal, peak_of, state_of
from tests.helpers.transformers_steps import (
    arguments,
    examples,
    language_model,
    padded,
    trained,
)

BATCH = padded(examples(2, 500))


def check(program, saving, tolerance=1e-4):
    """`program` takes the one line, and returns its results and its peak."""
    expected, plain_bytes = program(lambda model: model)
    found, peak_bytes = program(memsaver.checkpoint_model)
    assert_equal(found, expected, tolerance)
    assert peak_bytes * saving < plain_bytes


def with_lora(model):
    config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def weighted_loss(outputs, labels, num_items_in_batch):
    logits, labels = outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:]
    return (F.cross_entropy(logits, labels, reduction="none") * (labels % 3)).sum() / 1000


@pytest.fixture(autouse=True)
def fresh_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    ("options", "keywords"),
    [
        ({"bf16": True}, {}),
        ({"label_smoothing_factor": 0.1, "gradient_accumulation_steps": 2}, {}),
        ({"label_smoothing_factor": 0.1, "bf16": True, "activation_checkpointing": True}, {}),
        ({}, {"compute_loss_func": weighted_loss}),
        ({"eval_strategy": "steps", "eval_steps": 2, "prediction_loss_only": True}, {}),
        ({"neftune_noise_alpha": 5.0}, {}),
    ],
    ids=["bfloat16", "smoothing", "all", "own_loss", "evaluation", "noise"],
)
@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["full", "lora"])
def test_the_trainer(options, keywords, adapt, tmp_path):
    def train(line):
        model, data = line(adapt(language_model())), examples(6)
        settings = arguments(tmp_path, **options)
        return trained(transformers.Trainer(model, settings, padded, data, data[:4], **keywords))

    check(train, 3, 2e-2 if options.get("bf16") else 1e-4)


def test_metrics_generation_saving_and_resuming(tmp_path):
    def train(line):
        def trainer():
            options = arguments(tmp_path, save_strategy="steps", save_steps=2)
            model, data = line(language_model()), examples(6)
            top = lambda found: {"top": float(found.predictions.max())}  # noqa: E731
            return transformers.Trainer(model, options, padded, data, data[:3], compute_metrics=top)

        trainer().train()
        seen, peak_bytes = trained(
            resumed := trainer(), resume_from_checkpoint=str(tmp_path / "checkpoint-2")
        )
        seen.append(torch.tensor(resumed.evaluate()["eval_top"]))
        seen.append(resumed.model.generate(BATCH["input_ids"][:1, :400], max_new_tokens=4))
        resumed.model.save_pretrained(tmp_path / "saved")
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
        assert type(loaded) is transformers.LlamaForCausalLM
        return [*seen, loaded.lm_head.weight.detach()], peak_bytes

    check(train, 3)


def stepped(model, batch=BATCH):
    def step():
        model(**batch).loss.backward()

    torch.manual_seed(1)
    return peak_of(step), state_of(model)


def test_accelerate_in_a_loop_of_one_s_own():
    def train(line):
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        model, seen = line(language_model()), []
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))

        def step():
            outputs = model(**BATCH)
            accelerator.backward(outputs.loss)
            optimizer.step(), optimizer.zero_grad()
            seen.extend([outputs.loss.detach(), outputs.logits.amax(-1).detach().clone()])

        peak_bytes = max(peak_of(step) for _ in range(2))
        accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        return [*seen, model(**BATCH).loss.detach()], peak_bytes

    check(train, 4, 2e-2)


def test_the_cache_and_the_hidden_states_that_nobody_reads_cost_nothing():
    def train(line):
        model = line(with_lora(language_model(num_hidden_layers=12, hidden_size=64, vocab_size=64)))
        ids, found = torch.arange(8 * 512).view(8, -1) % 64, []

        def step():
            found.append(model(ids, labels=ids, use_cache=True, output_hidden_states=True))
            found[0].loss.backward()

        torch.manual_seed(1)
        peak_bytes = peak_of(step)
        torch.optim.SGD(model.parameters(), 10).step()
        read = found[0].past_key_values.layers[7].keys, found[0].hidden_states[9]
        return [*state_of(model), *(each.detach() for each in read)], peak_bytes

    check(train, 6)  # less than those outputs take


@pytest.mark.parametrize("task", ["classifier", "translator", "experts"])
def test_other_kinds_of_model(task):
    small = {"num_attention_heads": 2, "intermediate_size": 64, "hidden_size": 32}
    ids = torch.arange(16 * 128).view(16, -1) % 999 + 1

    def train(line):
        torch.manual_seed(0)
        if task == "classifier":
            config = transformers.BertConfig(vocab_size=1000, num_hidden_layers=4, **small)
            model, labels = transformers.BertForSequenceClassification(config), ids[:, 0] % 2
        elif task == "translator":
            config = transformers.T5Config(d_model=32, d_ff=64, d_kv=8, num_layers=2, num_heads=2)
            config.decoder_start_token_id = 0
            model, labels = transformers.T5ForConditionalGeneration(config), ids
        else:
            config = transformers.MixtralConfig(num_hidden_layers=2, num_key_value_heads=2, **small)
            config.output_router_logits = True
            model, labels = transformers.MixtralForCausalLM(config), ids
        return stepped(line(model).train(), {"input_ids": ids, "labels": labels})[::-1]

    check(train, 4, 1e-3)


@pytest.mark.parametrize("before_peft", [False, True])
def test_adapters_are_switched_and_disabled(before_peft):
    def train(line):
        model = (
            with_lora(line(language_model())) if before_peft else line(with_lora(language_model()))
        )
        model.add_adapter("other", peft.LoraConfig(r=2, init_lora_weights=False))
        seen, peaks = [], []
        for name in ("default", "other", "default"):
            model.set_adapter(name), model.zero_grad()
            peak_bytes, state = stepped(model)
            with model.disable_adapter(), torch.no_grad():
                seen += [*state, model(**BATCH).loss]
            peaks.append(peak_bytes)
        return seen, max(peaks)

    check(train, 5)


def in_four_bits(model):
    for layer in model.model.layers:
        old = layer.self_attn.q_proj
        layer.self_attn.q_proj = new = bitsandbytes.nn.Linear4bit(64, 64, False, quant_type="nf4")
        new.load_state_dict(old.state_dict())
        new.to("cpu")
    model.is_loaded_in_4bit = True
    return model


def in_eight_bits(model):
    for layer in model.model.layers:
        torchao.quantization.quantize_(layer.mlp, torchao.quantization.Int8WeightOnlyConfig())
    return model


@pytest.mark.parametrize("quantized", [in_four_bits, in_eight_bits])
def test_adapters_on_quantized_layers(quantized):
    def train(line):
        return stepped(line(with_lora(quantized(language_model(hidden_size=64)))))[::-1]

    check(train, 5, 1e-3)
