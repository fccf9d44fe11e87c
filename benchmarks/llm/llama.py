"""Feeding tokens to llama.cpp, through its C API and with its own defaults."""

from __future__ import annotations

import weakref
from pathlib import Path

import llama_cpp
import numpy as np

from benchmarks.llm.decoders import Decoder, Logits, Tokens


class LlamaCppModel:
    def __init__(self, folder: Path, threads: int) -> None:
        llama_cpp.llama_backend_init()
        path = folder / "model.gguf"
        self.threads = threads
        self.handle = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        if not self.handle:
            raise RuntimeError(f"llama.cpp cannot load {path}")

    def decoder(self, batch: int, capacity: int | None) -> Decoder:
        assert capacity is not None, "llama.cpp has no growing cache"
        return _Context(self, batch, capacity)


class _Context(Decoder):
    """Computes logits only for the last token of each sequence."""

    def __init__(self, model: LlamaCppModel, batch: int, capacity: int) -> None:
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = batch * capacity
        settings.n_seq_max = batch
        settings.n_threads = settings.n_threads_batch = model.threads
        self._context = llama_cpp.llama_init_from_model(model.handle, settings)
        if not self._context:
            raise RuntimeError("llama.cpp cannot make a context")
        self._most_tokens = settings.n_batch
        self._batch = llama_cpp.llama_batch_init(self._most_tokens, 0, 1)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(
            llama_cpp.llama_model_get_vocab(model.handle)
        )
        weakref.finalize(self, llama_cpp.llama_free, self._context)
        weakref.finalize(self, llama_cpp.llama_batch_free, self._batch)

    def feed(self, tokens: Tokens) -> Logits:
        sequences, count = tokens.shape
        assert tokens.size <= self._most_tokens
        batch = self._batch
        batch.n_tokens = tokens.size
        for index, token in enumerate(tokens.ravel().tolist()):
            sequence, offset = divmod(index, count)
            batch.token[index] = token
            batch.pos[index] = self.length + offset
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = sequence
            batch.logits[index] = offset == count - 1
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        self.length += count
        logits = llama_cpp.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, (sequences, 1, self._vocabulary))

    def restart(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        self.length = 0
