"""Feeding tokens to an ONNX language model, in the same way on epkit and on onnxruntime."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from benchmarks.runtimes import epkit_session, onnxruntime_session

Tokens: TypeAlias = npt.NDArray[np.int64]
Logits: TypeAlias = npt.NDArray[np.float32]


class Decoder(ABC):
    """A batch of sequences, and their cache. `length` is the number of tokens in each so far."""

    length = 0

    @abstractmethod
    def feed(self, tokens: Tokens) -> Logits:
        """Append [batch, count] tokens. Gives [batch, count or 1, vocabulary] logits.

        The next call may overwrite them.
        """

    @abstractmethod
    def restart(self) -> None:
        """Forget the tokens. Only for a model whose state is all keys and values."""


@dataclass(frozen=True)
class OnnxModel:
    """A session on a folder from onnxruntime-genai's builder or from optimum."""

    folder: Path
    session: Any
    ort_value: Any

    @classmethod
    def open(cls, runtime: str, folder: Path, threads: int = 0) -> OnnxModel:
        if runtime == "epkit":
            import epkit

            return cls(folder, epkit_session(folder / "model.onnx", threads), epkit.OrtValue)
        import onnxruntime

        session = onnxruntime_session(folder / "model.onnx", threads, exact=False)
        return cls(folder, session, onnxruntime.OrtValue)

    def decoder(self, batch: int, capacity: int | None) -> Decoder:
        """With buffers of `capacity` tokens as past and present, or else with a growing cache."""
        if capacity is None:
            return _GrowingCache(self, batch)
        return _SharedCache(self, batch, capacity)

    def empty_state(self, batch: int, capacity: int) -> dict[str, Any]:
        """Each past input: keys and values, and the states of convolutions and recurrences."""
        shapes = {
            past.name: [batch, *(self._size(dimension, capacity) for dimension in past.shape[1:])]
            for past in self.session.get_inputs()
            if past.name.startswith("past")
        }
        # Unlike np.zeros, this touches every page now, so that filling the cache takes no memory.
        return {name: np.full(shape, 0, np.float32) for name, shape in shapes.items()}

    def _size(self, dimension: int | str, capacity: int) -> int:
        if isinstance(dimension, int):
            return dimension
        if dimension == "past_sequence_length":
            return capacity
        config = json.loads((self.folder / "genai_config.json").read_text())["model"]["decoder"]
        if dimension == "past_sliding_length":
            # Such a cache never grows: the operator evicts the keys that have left the window.
            return int(config["sliding_window"]["window_size"]) + _WINDOW_SLACK
        assert dimension == "kv_cache_dim", dimension
        return int(config["head_size"])


_WINDOW_SLACK = 4


def _present_of(past: str) -> str:
    return f"present.{past.partition('.')[2]}"


class _OnnxDecoder(Decoder):
    def __init__(self, model: OnnxModel) -> None:
        self._model = model
        ranks = {each.name: len(each.shape) for each in model.session.get_inputs()}
        self._rank_of_positions = ranks.get("position_ids")

    def _advance(self, tokens: Tokens) -> dict[str, Tokens]:
        """Count the tokens in, and give the inputs that are not state."""
        batch, count = tokens.shape
        self.length += count
        feeds = {
            "input_ids": np.ascontiguousarray(tokens),
            "attention_mask": np.ones((batch, self.length), np.int64),
        }
        if self._rank_of_positions:
            # A multimodal family has positions in time, height and width, which for text are equal.
            repeats = (batch, 1) if self._rank_of_positions == 2 else (3, batch, 1)
            feeds["position_ids"] = np.tile(np.arange(self.length - count, self.length), repeats)
        return feeds


class _SharedCache(_OnnxDecoder):
    """Binds each buffer as past and present, and one for the logits, as onnxruntime-genai does."""

    def __init__(self, model: OnnxModel, batch: int, capacity: int) -> None:
        super().__init__(model)
        self._binding = model.session.io_binding()
        self._state = model.empty_state(batch, capacity)  # onnxruntime does not keep them alive.
        for name, array in self._state.items():
            buffer = model.ort_value.ortvalue_from_numpy(array)
            self._binding.bind_ortvalue_input(name, buffer)
            self._binding.bind_ortvalue_output(_present_of(name), buffer)
        shapes = {each.name: each.shape for each in model.session.get_outputs()}
        self._logits: Logits = np.empty((batch, 0, shapes["logits"][-1]), np.float32)

    def feed(self, tokens: Tokens) -> Logits:
        feeds = self._advance(tokens)
        for name, array in feeds.items():
            self._binding.bind_cpu_input(name, array)
        if self._logits.shape[:2] != tokens.shape:
            self._logits = np.empty((*tokens.shape, self._logits.shape[2]), np.float32)
            buffer = self._model.ort_value.ortvalue_from_numpy(self._logits)
            self._binding.bind_ortvalue_output("logits", buffer)
        self._model.session.run_with_iobinding(self._binding)
        return self._logits

    def restart(self) -> None:
        self.length = 0


class _GrowingCache(_OnnxDecoder):
    """Feeds each run's presents to the next as its pasts, as optimum does."""

    def __init__(self, model: OnnxModel, batch: int) -> None:
        super().__init__(model)
        self._state = self._empty_state = model.empty_state(batch, 0)
        self._outputs = ["logits", *map(_present_of, self._state)]

    def feed(self, tokens: Tokens) -> Logits:
        feeds = self._advance(tokens) | self._state
        logits, *presents = self._model.session.run(self._outputs, feeds)
        self._state = dict(zip(self._state, presents, strict=True))
        return np.asarray(logits)

    def restart(self) -> None:
        self.length, self._state = 0, self._empty_state
