"""A Hugging Face checkpoint of the Llama architecture, as llama.cpp's Q4_0."""

from __future__ import annotations

import ctypes
import json
import shutil
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import safetensors.torch

from benchmarks.llm.builders.exports import download


def quantized(folder: Path, repository: str) -> None:
    """llama.cpp's own quantizer, with its defaults, under which the embedding has 8 bits."""
    checkpoint = download(repository)
    folder.mkdir()
    shutil.copyfile(checkpoint / "tokenizer.json", folder / "tokenizer.json")
    floats = folder / "float32.gguf"
    _write_floats(floats, checkpoint)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    paths = bytes(floats), bytes(folder / "model.gguf")
    if llama_cpp.llama_model_quantize(*paths, ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp cannot quantize {repository}")
    floats.unlink()


def _write_floats(path: Path, checkpoint: Path) -> None:
    config = json.loads((checkpoint / "config.json").read_text())
    heads, key_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")  # Every runtime is given the same token ids.

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in safetensors.torch.load_file(checkpoint / "model.safetensors").items():
        weight = tensor.float().numpy()
        if name.endswith("q_proj.weight"):
            weight = _interleave_halves(weight, heads)
        elif name.endswith("k_proj.weight"):
            weight = _interleave_halves(weight, key_heads)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _interleave_halves(weight: Any, heads: int) -> Any:
    """transformers rotates a head's first half with its second, and llama.cpp neighbouring rows."""
    halves = weight.reshape(heads, 2, -1, weight.shape[1])
    return halves.transpose(0, 2, 1, 3).reshape(weight.shape)
