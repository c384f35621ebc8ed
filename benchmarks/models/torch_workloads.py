"""Stock models of Transformers, PEFT and Diffusers, with random weights. Nothing is downloaded."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers as hf

WORDS = 8192
NARROW = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4}
DECODER = NARROW | {"vocab_size": WORDS, "num_hidden_layers": 4, "num_key_value_heads": 2}
DECODER |= {"use_cache": False, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# The shape of Llama 3.2 1B.
BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32}
BILLION |= {"vocab_size": 128256, "num_hidden_layers": 16, "num_key_value_heads": 8}
BILLION |= {"tie_word_embeddings": True}


@dataclass(frozen=True)
class Workload:
    build: Callable[[], torch.nn.Module]
    inputs: Callable[..., dict[str, torch.Tensor]]  # from `sizes`
    sizes: dict[str, int] = field(default_factory=dict)
    loss: Callable[..., torch.Tensor] = lambda model, **inputs: model(**inputs).loss


def _text(batch: int, length: int) -> dict[str, torch.Tensor]:
    return dict.fromkeys(("input_ids", "labels"), torch.randint(3, WORDS, (batch, length)))


def _sentences(batch: int, length: int) -> dict[str, torch.Tensor]:
    lengths = torch.randint(length // 2, length + 1, (batch, 1))
    mask = (torch.arange(length) < lengths).long()
    return _text(batch, length) | {"attention_mask": mask, "labels": torch.randint(2, (batch,))}


def _images(batch: int, size: int) -> dict[str, torch.Tensor]:
    return {"pixel_values": torch.randn(batch, 3, size, size), "labels": torch.randint(2, (batch,))}


def _masks(batch: int, size: int) -> dict[str, torch.Tensor]:
    return _images(batch, size) | {"labels": torch.randint(20, (batch, size, size))}


def _spectra(batch: int) -> dict[str, torch.Tensor]:
    return {"input_features": torch.randn(batch, 80, 3000), "labels": _text(batch, 128)["labels"]}


def _waves(batch: int, samples: int) -> dict[str, torch.Tensor]:
    return {
        "input_values": torch.randn(batch, samples),
        "labels": torch.randint(1, 32, (batch, 20)),
    }


def _pairs(batch: int) -> dict[str, torch.Tensor]:
    return {
        "input_ids": _text(batch, 64)["input_ids"],
        "pixel_values": torch.randn(batch, 3, 224, 224),
    }


def _noised(batch: int, size: int) -> dict[str, torch.Tensor]:
    return {"sample": torch.randn(batch, 3, size, size), "timestep": torch.randint(1000, (batch,))}


def _model(name: str, **config: Any) -> Callable[[], torch.nn.Module]:
    def build() -> torch.nn.Module:
        kind = getattr(hf, name)
        return kind(kind.config_class(**config))

    return build


def _with_lora() -> torch.nn.Module:
    """Return a model of distilgpt2's shape, in which only adapters train."""
    import peft

    model = _model("GPT2LMHeadModel", n_layer=6, use_cache=False)()
    model.add_adapter(peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    return model


def _unet() -> torch.nn.Module:
    import diffusers

    return diffusers.UNet2DModel(block_out_channels=(32, 64, 64, 64), layers_per_block=1)


def _denoising_loss(model: torch.nn.Module, **inputs: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.mse_loss(model(**inputs).sample, inputs["sample"])


_llama = functools.partial(_model, "LlamaForCausalLM", max_position_embeddings=2**20)
_WHISPER = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 3), ("attention_heads", 4), ("ffn_dim", 512))
}
_TOWER = NARROW | {"num_hidden_layers": 6}
_LONG, _PHOTOS = {"batch": 2, "length": 1024}, {"batch": 8, "size": 224}

LLAMAS = {
    "llama": Workload(
        _llama(**DECODER | {"vocab_size": 16384, "num_hidden_layers": 8}),
        _text,
        {"batch": 1, "length": 4096},
    ),
    "llama-1b": Workload(_llama(**DECODER | BILLION), _text, {"batch": 1, "length": 8192}),
}
_DEEP = NARROW | {"num_hidden_layers": 12}
TYPICAL = {
    "bert": Workload(
        _model("BertForSequenceClassification", **_DEEP, vocab_size=WORDS),
        _sentences,
        {"batch": 16, "length": 256},
    ),
    "vit": Workload(_model("ViTForImageClassification", **_DEEP), _images, _PHOTOS | {"batch": 32}),
    "resnet50": Workload(_model("ResNetForImageClassification"), _images, _PHOTOS | {"batch": 16}),
    "lora": Workload(_with_lora, _text, {"batch": 4, "length": 512}),
}
# The backend was not written or tuned for any of these.
OTHERS = {
    "gemma2": Workload(_model("Gemma2ForCausalLM", **DECODER, head_dim=32), _text, _LONG),
    "mixtral": Workload(_model("MixtralForCausalLM", **DECODER, num_local_experts=4), _text, _LONG),
    "t5": Workload(
        _model(
            "T5ForConditionalGeneration",
            **{"vocab_size": WORDS, "d_model": 128, "d_kv": 32, "d_ff": 512, "num_heads": 4},
            **{"num_layers": 3, "decoder_start_token_id": 0, "use_cache": False},
        ),
        _text,
        {"batch": 4, "length": 512},
    ),
    "whisper": Workload(
        _model("WhisperForConditionalGeneration", **_WHISPER, d_model=128, use_cache=False),
        _spectra,
        {"batch": 4},
    ),
    "wav2vec2": Workload(
        _model("Wav2Vec2ForCTC", **_TOWER, conv_dim=(64,) * 7, layerdrop=0.0, mask_time_prob=0.0),
        _waves,
        {"batch": 8, "samples": 64000},
    ),
    "swin": Workload(
        _model("SwinForImageClassification", embed_dim=48, depths=(2, 2, 2, 2)), _images, _PHOTOS
    ),
    "convnext": Workload(
        _model("ConvNextForImageClassification", hidden_sizes=[32, 64, 128, 256]), _images, _PHOTOS
    ),
    "segformer": Workload(
        _model("SegformerForSemanticSegmentation", num_labels=20), _masks, {"batch": 4, "size": 256}
    ),
    "clip": Workload(
        _model(
            "CLIPModel",
            text_config=_TOWER | {"vocab_size": WORDS, "bos_token_id": 1, "eos_token_id": 2},
            vision_config=_TOWER,
        ),
        _pairs,
        {"batch": 64},
        lambda model, **inputs: model(**inputs, return_loss=True).loss,
    ),
    "unet": Workload(_unet, _noised, {"batch": 8, "size": 64}, _denoising_loss),
}
WORKLOADS = LLAMAS | TYPICAL | OTHERS
