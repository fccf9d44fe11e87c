"""Tiny language models with seeded random weights, one for each family of architectures."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import tokenizers
import torch
import transformers

from benchmarks.llm.builders.exports import run_genai_builder

_VOCABULARY = 512
_COMMON = {
    "vocab_size": _VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    # With the usual 0.02, attention is almost uniform, and a wrong key hardly shows in the logits.
    "initializer_range": 0.1,
}
_SLIDING = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _SLIDING | {"head_dim": 64, "query_pre_attn_scalar": 64}

# The builder reads Gemma 3's rotary settings where transformers 4 had them.
_GEMMA3_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
transformers.Gemma3TextConfig.rope_local_base_freq = 10000.0

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_LFM2 = {"layer_types": ["conv", "full_attention"]}
_QWEN35 = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_LONG_ROPE = {
    "original_max_position_embeddings": 32,  # The rotary tables change at this length.
    "rope_parameters": {
        "rope_type": "longrope",
        "type": "longrope",  # The builder reads this older name too.
        "rope_theta": 10000.0,
        "short_factor": [1.0] * 16,
        "long_factor": [1.0 + index / 2 for index in range(16)],
    },
}

# For each family, its model type in transformers, and how its configuration differs from _COMMON.
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", _GEMMA | _GEMMA3_ROPE),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "phi3": ("phi3", {"original_max_position_embeddings": 256, "sliding_window": 16}),
    "phi3-longrope": ("phi3", _LONG_ROPE),
    "lfm2": ("lfm2", _LFM2),
    "lfm2-moe": ("lfm2_moe", _LFM2 | _EXPERTS | {"num_dense_layers": 1}),
    "qwen3.5": ("qwen3_5", _QWEN35),
    "qwen3.5-moe": ("qwen3_5_moe", _QWEN35 | _EXPERTS | {"shared_expert_intermediate_size": 64}),
    "gpt-oss": ("gpt_oss", _SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2}),
}


def random_model(folder: Path, family: str, precision: str) -> None:
    with tempfile.TemporaryDirectory() as checkpoint:
        _random_weights(family).save_pretrained(checkpoint)
        if family == "gpt-oss":
            _add_mxfp4_experts(Path(checkpoint, "model.safetensors"))
        _tokenizer().save_pretrained(checkpoint)
        run_genai_builder(folder, Path(checkpoint), precision)


def _random_weights(family: str) -> Any:
    torch.manual_seed(0)
    model_type, differences = _FAMILIES[family]
    settings = _COMMON | differences
    if model_type.startswith("qwen3_5"):
        # The builder takes only the form with a vision tower, which it then leaves out.
        vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
        config = transformers.AutoConfig.for_model(
            model_type, text_config=settings, vision_config=vision | {"out_hidden_size": 128}
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(model_type, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # These start as all ones or all zeros, so a runtime that ignored them would pass.
            if "norm" in name or name.endswith("bias"):
                weight += 0.2 * torch.randn_like(weight)
    return model


def _add_mxfp4_experts(path: Path) -> None:
    """For a 4-bit gpt-oss, the builder reads the experts in the format that they are published in.

    A block of 32 weights takes 16 bytes, and its scale is two to the power of a byte less 127.
    """
    weights = safetensors.torch.load_file(path)
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights[name].shape
        blocks = (experts, outputs, inputs // 32)
        weights[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(121, 124, blocks, dtype=torch.uint8)
    safetensors.torch.save_file(weights, path, metadata={"format": "pt"})


def _tokenizer() -> Any:
    """The builder requires one."""
    words = tokenizers.models.WordLevel({f"t{id}": id for id in range(_VOCABULARY)}, "t0")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="t0", bos_token="t1", eos_token="t2"
    )
