"""The files that the programs in `benchmarks.clients` are given."""

from __future__ import annotations

from pathlib import Path

import numpy as np

SPEECH_RATE = 16000


def exported_by_optimum(folder: Path, model_class: str, repository: str, processor: str) -> None:
    import optimum.onnxruntime
    import transformers

    model = getattr(optimum.onnxruntime, model_class).from_pretrained(repository, export=True)
    model.save_pretrained(folder)
    getattr(transformers, processor).from_pretrained(repository).save_pretrained(folder)


def speech(path: Path, voice_file: str, *sentences: str) -> None:
    """The sentences in a piper voice, each with a second of silence before it."""
    from piper import PiperVoice, SynthesisConfig

    voice, config = PiperVoice.load(voice_file), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    parts = []
    for chunk in voice.synthesize(" ".join(sentences), config):
        audio = chunk.audio_float_array
        count = len(audio) * SPEECH_RATE // chunk.sample_rate
        spoken = np.fft.irfft(np.fft.rfft(audio), count) * count / len(audio)
        parts += [np.zeros(SPEECH_RATE), spoken]
    np.save(path, np.concatenate(parts, dtype=np.float32))


def kokoro_voices(path: Path) -> None:
    """One seeded voice, since the model's own are published apart from it."""
    style = np.random.default_rng(0).standard_normal((1, 1, 256), np.float32) / 10
    np.savez(path, seeded=style.repeat(510, axis=0))
