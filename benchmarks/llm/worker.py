"""One runtime with one language model, in a process of its own.

It opens the model and reports its version. Then each request names a method of `Jobs`, with its
arguments. Times are in seconds and memory in bytes.
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.llm.decoders import Decoder, Logits, OnnxModel, Tokens
from benchmarks.processes import peak_memory, replying, requests, resident_memory
from benchmarks.runtimes import import_runtime

# A long prompt is fed in chunks, since the logits of 512 tokens already take 100 MB.
_CHUNK = 512
# How much later in the text each sequence of a batch starts.
_STAGGER = 97


class Jobs:
    """All but `greedy` feed the text, over and over, so that every runtime does the same work."""

    _decoder: Decoder
    _batch: int
    _last_logits: Logits

    def __init__(self, new_decoder: Callable[[int, int | None], Decoder], text: Tokens) -> None:
        self._new_decoder = new_decoder
        self._text = text

    def start(self, batch: int, capacity: int | None, cached: int = 0) -> None:
        """Make a new cache for the jobs that follow, with so many tokens of each sequence in it."""
        self._batch = batch
        self._decoder = self._new_decoder(batch, capacity)
        self._fill(self._decoder, cached)

    def prompt(self, length: int) -> float:
        """The time of a prompt, for each token."""
        self._decoder.restart()
        return self._time(self._decoder, length) / (self._batch * length)

    def decode(self, steps: int) -> float:
        """The mean time of a token. It goes on from the last turn, so that no length repeats."""
        self._time(self._decoder, 1)  # Wakes the threads after the others' turns.
        return sum(self._time(self._decoder, 1) for _ in range(steps)) / (self._batch * steps)

    def save_logits(self, path: str) -> None:
        """Those of the token that was timed last."""
        np.save(path, self._last_logits)

    def compare_capacities(self, capacities: list[int], cached: int, steps: int) -> list[float]:
        """The median time of a token at each capacity. They take turns after every token."""
        self._batch = 1
        decoders = [self._new_decoder(1, capacity) for capacity in capacities]
        for decoder in decoders:
            self._fill(decoder, cached)
        times = [[self._time(decoder, 1) for decoder in decoders] for _ in range(steps)]
        return [statistics.median(column) for column in zip(*times, strict=True)]

    def memory_after(self, steps: int) -> dict[str, int]:
        for _ in range(steps):
            self._time(self._decoder, 1)
        return {"resident": resident_memory(), "peak": peak_memory()}

    def greedy(self, prompt_length: int, steps: int) -> list[int]:
        """The most likely continuation of the text's beginning."""
        self._decoder.restart()
        tokens, chosen = self._text[None, :prompt_length], []
        for _ in range(steps):
            tokens = self._decoder.feed(tokens)[:, -1:].argmax(axis=-1)
            chosen.append(tokens.item())
        return chosen

    def perplexity(self, length: int, at_once: int) -> float:
        """Of the text's beginning, when it is fed so many tokens at a time."""
        self._decoder.restart()
        loss = 0.0
        for start in range(0, length, at_once):
            (rows,) = self._decoder.feed(self._text[None, start : start + at_once])
            for logits, token in zip(rows, self._text[start + 1 :][:at_once], strict=True):
                shifted = logits - logits.max()
                loss += float(np.log(np.exp(shifted).sum()) - shifted[token])
        return float(np.exp(loss / length))

    def _fill(self, decoder: Decoder, length: int) -> None:
        while decoder.length < length:
            self._time(decoder, min(_CHUNK, length - decoder.length))

    def _time(self, decoder: Decoder, count: int) -> float:
        """Feed the next `count` tokens of each sequence."""
        starts = decoder.length + _STAGGER * np.arange(self._batch)
        tokens = self._text.take(starts[:, None] + np.arange(count), mode="wrap")
        start = time.perf_counter()
        logits = decoder.feed(tokens)
        elapsed = time.perf_counter() - start
        self._last_logits = logits[:, -1].copy()
        return elapsed


def main(runtime: str, folder: str, threads: str, tokens_file: str) -> None:
    with replying() as reply:
        if runtime == "llama.cpp":
            from benchmarks.llm.llama import LlamaCppModel

            version = f"{import_runtime('llama_cpp')} (llama-cpp-python)"
            new_decoder = LlamaCppModel(Path(folder), int(threads)).decoder
        else:
            version = import_runtime(runtime)
            new_decoder = OnnxModel.open(runtime, Path(folder), int(threads)).decoder
        jobs = Jobs(new_decoder, np.load(tokens_file))
        reply(version)
        for job, arguments in requests():
            reply(getattr(jobs, job)(**arguments))


if __name__ == "__main__":
    main(*sys.argv[1:])
