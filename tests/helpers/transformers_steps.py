"""A small language model of Transformers, and a run of its `Trainer`."""

import torch
import transformers

from tests.helpers.torch_steps import peak_of

WORDS = 8192


def language_model(**options):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": WORDS,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
    }
    config = transformers.LlamaConfig(num_attention_heads=2, **sizes | options)
    return transformers.LlamaForCausalLM(config)


def examples(count=8, shortest=300):
    draw = torch.Generator().manual_seed(0)
    lengths = range(shortest + 9 * count, shortest, -9)
    return [{"input_ids": torch.randint(1, WORDS, (n,), generator=draw)} for n in lengths]


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids.sign(), "labels": ids.where(ids > 0, -100)}


def arguments(folder, kind=transformers.TrainingArguments, **options):
    usual = {
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": 0.5,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return kind(str(folder), **usual | options)


def trained(trainer, **options):
    """Return the losses with the weights after training, and the peak of the whole run."""
    peak_bytes = peak_of(lambda: trainer.train(**options))
    losses = [float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]
    weights = [weight.detach() for weight in trainer.model.parameters() if weight.requires_grad]
    return [torch.tensor(losses), *weights], peak_bytes
