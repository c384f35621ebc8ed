"""TRL's trainers, whose loss is an `autograd.Function` that works in tiles of its own."""

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl

import memsaver
from tests.helpers.torch_steps import MIB, assert_equal
from tests.helpers.transformers_steps import WORDS, arguments, examples, language_model, trained

TEXTS = [" ".join(map(str, row["input_ids"].tolist())) for row in examples(6, 200)]


def tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(n): n for n in range(WORDS)}, "0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="1", pad_token="0"
    )


def supervised(model, folder, **options):
    data = datasets.Dataset.from_dict({"text": TEXTS})
    settings = arguments(folder, trl.SFTConfig, bf16=False, **options)
    return trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer())


def by_preference(model, folder):
    prompts = [text[:50].rpartition(" ")[0] + " " for text in TEXTS]
    data = datasets.Dataset.from_dict({"prompt": prompts, "chosen": TEXTS, "rejected": TEXTS[::-1]})
    return trl.DPOTrainer(
        model,
        args=arguments(folder, trl.DPOConfig, bf16=False, per_device_train_batch_size=2),
        train_dataset=data,
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
    )


def smoothed(model, folder):
    return supervised(model, folder, label_smoothing_factor=0.1)


@pytest.mark.parametrize("make", [supervised, smoothed, by_preference])
def test_the_weights_and_the_metrics_are_the_same_within_a_budget(make, tmp_path):
    def train(model):
        seen, peak_bytes = trained(trainer := make(model, tmp_path))
        logs = trainer.state.log_history[:-1]
        names = ("entropy", "mean_token_accuracy", "grad_norm")
        return [*seen, torch.tensor([[float(log[n]) for n in names] for log in logs])], peak_bytes

    expected, plain_bytes = train(language_model())
    found, peak_bytes = train(memsaver.checkpoint_model(language_model(), budget="16MiB"))
    assert_equal(found, expected, 1e-3)
    assert peak_bytes < 17 * MIB < plain_bytes / 3  # the trainer holds a little of its own
