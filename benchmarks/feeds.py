"""Seeded feeds for the models of the catalog. Every generator takes a batch size."""

from __future__ import annotations

import itertools
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Feeds: TypeAlias = dict[str, npt.NDArray[Any]]

TABLE_COLUMNS = 20
GPT2_LAYERS = 6
DETECTOR_SIDE = 640


def _normal(*shape: int, seed: int = 0) -> npt.NDArray[np.float32]:
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def _integers(low: int, high: int, *shape: int) -> npt.NDArray[np.int64]:
    return np.random.default_rng(0).integers(low, high, shape)


def sentences(batch: int, length: int = 128) -> Feeds:
    """BERT tokens. Every row but the first ends in padding, as in a real batch."""
    lengths = np.maximum(1, length - np.arange(batch) * length // (2 * batch))
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    return {
        "input_ids": _integers(1000, 30000, batch, length) * mask,
        "attention_mask": mask,
        "token_type_ids": np.zeros_like(mask),
    }


def images(
    batch: int, name: str = "pixel_values", size: tuple[int, int] = (224, 224), seed: int = 0
) -> Feeds:
    """Patches of colour with some grain, which excite a network more than white noise does."""
    height, width = size
    patches = _normal(batch, 3, height // 16, width // 16, seed=seed)
    grain = _normal(batch, 3, height, width, seed=seed + 1)
    return {name: patches.repeat(16, axis=2).repeat(16, axis=3) + grain / 4}


def scenes(batch: int, seed: int = 0) -> Feeds:
    return images(batch, "images", (DETECTOR_SIDE, DETECTOR_SIDE), seed)


def printed_page(batch: int, repeats: int = 1) -> Feeds:
    """Rows of dark strokes on white, enough like text to make a detector answer."""
    page = np.ones((batch, 3, 256, 320), np.float32)
    for line, top in enumerate(range(24, 230, 44)):
        strokes = _normal(batch, 1, 6, 130, seed=line) > 0.3
        page[:, :, top : top + 18, 30:290] -= 2 * strokes.repeat(3, axis=2).repeat(2, axis=3)
    return {"x": np.tile(page, (repeats, repeats))}


def next_tokens(batch: int, cached: int = 128, length: int = 1) -> Feeds:
    """One decoding step of distilgpt2."""
    feeds: Feeds = {
        "input_ids": _integers(0, 50257, batch, length),
        "attention_mask": np.ones((batch, cached + length), np.int64),
        "position_ids": np.tile(np.arange(cached, cached + length), (batch, 1)),
    }
    for seed, name in enumerate(cache_names("past_key_values")):
        feeds[name] = _normal(batch, 12, cached, 64, seed=seed) / 2
    return feeds


def next_tokens_in_float16(batch: int) -> Feeds:
    feeds = next_tokens(batch)
    return feeds | {name: feeds[name].astype(np.float16) for name in cache_names("past_key_values")}


def cache_names(prefix: str) -> list[str]:
    return [f"{prefix}.{layer}.{part}" for layer in range(GPT2_LAYERS) for part in ("key", "value")]


def t5_text(batch: int, length: int = 128) -> Feeds:
    feeds = sentences(batch, length)
    del feeds["token_type_ids"]
    return feeds


def t5_step(batch: int, cached: int = 32, length: int = 128) -> Feeds:
    """One decoding step of t5-small, over a text of `length` tokens."""
    mask = sentences(batch, length)["attention_mask"]
    return {"encoder_attention_mask": mask, **_translation_step(batch, 6, 8, cached, length)}


def whisper_sound(batch: int) -> Feeds:
    """30 s of sound, which is the only length that Whisper takes."""
    return {"input_features": _normal(batch, 80, 750).repeat(4, axis=2) / 2}


def whisper_step(batch: int, cached: int = 32) -> Feeds:
    """One decoding step of whisper-tiny."""
    return _translation_step(batch, 4, 6, cached, 1500)


def _translation_step(batch: int, layers: int, heads: int, cached: int, encoded: int) -> Feeds:
    """A token, and the keys and values of the decoder and the encoder as optimum names them."""
    feeds: Feeds = {"input_ids": _integers(1000, 30000, batch, 1)}
    lengths = {"decoder": cached, "encoder": encoded}
    names = itertools.product(range(layers), lengths, ("key", "value"))
    for seed, (layer, side, part) in enumerate(names):
        cache = _normal(batch, heads, lengths[side], 64, seed=seed) / 2
        feeds[f"past_key_values.{layer}.{side}.{part}"] = cache
    return feeds


def spectrograms(batch: int, frames: int = 300) -> Feeds:
    """161 frequencies, every 10 ms."""
    return {"spectrogram": _normal(batch, 1, 161, frames)}


def piper_phonemes(batch: int, length: int = 60) -> Feeds:
    """Both noise scales are 0, which makes the voice deterministic."""
    return {
        "input": _integers(14, 60, batch, length),
        "input_lengths": np.full(batch, length, np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }


def kokoro_phonemes(batch: int, length: int = 24) -> Feeds:
    return {
        "input_ids": np.pad(_integers(43, 69, batch, length), ((0, 0), (1, 1))),
        "style": _normal(batch, 256) / 10,
        "speed": np.ones(1, np.float32),
    }


def rows(batch: int, count: int = 1, columns: int = TABLE_COLUMNS) -> Feeds:
    return {"x": _normal(batch * count, columns)}


def audio_chunk(batch: int, rate: int = 16000) -> Feeds:
    """32 ms of sound, after the 4 ms of context that silero-vad puts before it."""
    return {
        "input": _normal(batch, rate * 36 // 1000) / 10,
        "state": _normal(2, batch, 128, seed=1) / 10,
        "sr": np.array(rate, np.int64),
    }


def audio_chunks(batch: int, count: int = 10) -> Feeds:
    state = np.zeros((1, 1, 128), np.float32)
    return {"input": _normal(batch * count, 576) / 10, "h": state, "c": state}


def file_bytes(batch: int) -> Feeds:
    return {"bytes": _integers(32, 127, batch, 2048).astype(np.int32)}
