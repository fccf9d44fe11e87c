"""Programs written for onnxruntime, each given a small job. This file knows nothing of epkit.

`python -m benchmarks.clients NAME OUTPUT.npz [CALLS]` saves the answers, and the median time of
that many more calls.
"""

from __future__ import annotations

import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from benchmarks.catalog import model_folder

Job: TypeAlias = Callable[[], dict[str, Any]]

SENTENCES = [
    "The old lighthouse stands at the end of a narrow road.",
    "Every evening the keeper climbs the stairs and lights the lamp.",
    "Ships find their way home.",
    "Nobody has counted the steps, although many visitors have tried to and then given up.",
]


def _downloaded(repository: str, *names: str) -> Path:
    """The folder that holds the files. Once they are there, no request is made or timed."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    for name in names:
        cached = try_to_load_from_cache(repository, name)
        path = Path(cached if isinstance(cached, str) else hf_hub_download(repository, name))
    return path.parents[name.count("/")]


def magika() -> Job:
    from magika import Magika

    identifier = Magika()
    contents = [Path(os.__file__).read_bytes(), " ".join(SENTENCES).encode(), b'{"a": [1, 2]}' * 9]

    def job() -> dict[str, Any]:
        results = [identifier.identify_bytes(content) for content in contents]
        return {
            "labels": [str(r.output.label) for r in results],
            "scores": [r.score for r in results],
        }

    return job


def rapidocr() -> Job:
    import cv2
    from rapidocr import RapidOCR

    page = np.full((240, 800, 3), 255, np.uint8)
    for row, line in enumerate(("Ships find their way home", "Invoice 2048, total 31.50")):
        cv2.putText(page, line, (20, 80 + 90 * row), cv2.FONT_HERSHEY_SIMPLEX, 1.4, (0, 0, 0), 3)
    reader = RapidOCR(params={"Global.log_level": "warning"})

    def job() -> dict[str, Any]:
        result = reader(page)
        return {"texts": result.txts, "scores": result.scores, "boxes": result.boxes}

    return job


def piper() -> Job:
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(_downloaded("rhasspy/piper-voices", name, f"{name}.json") / name)
    config = SynthesisConfig(noise_scale=0, noise_w_scale=0)

    def job() -> dict[str, Any]:
        chunks = voice.synthesize(SENTENCES[0], config)
        return {"audio": np.concatenate([chunk.audio_float_array for chunk in chunks])}

    return job


def fastembed(**arguments: int) -> Job:
    from fastembed import TextEmbedding

    name = "sentence-transformers/all-MiniLM-L6-v2"
    files = ("tokenizer.json", "tokenizer_config.json", "config.json", "special_tokens_map.json")
    folder = _downloaded("Xenova/all-MiniLM-L6-v2", *files, "onnx/model.onnx")
    # fastembed wants the model beside the tokenizer.
    flat = model_folder() / "fastembed-minilm"
    flat.mkdir(parents=True, exist_ok=True)
    for file in (*files, "onnx/model.onnx"):
        if not (flat / Path(file).name).exists():
            shutil.copyfile(folder / file, flat / Path(file).name)
    model = TextEmbedding(name, specific_model_path=str(flat), lazy_load=bool(arguments))
    return lambda: {"embeddings": list(model.embed(SENTENCES * 2, **arguments))}


def whisper_vad() -> Job:
    from faster_whisper.vad import get_vad_model

    seconds = np.arange(512 * 320) / 16000
    pitch = 2 * np.pi * (140 * seconds + 8 * np.sin(3 * seconds))
    voice = sum(np.sin(harmonic * pitch) / harmonic for harmonic in range(1, 20))
    audio = (voice * np.maximum(np.sin(9 * seconds), 0) / 5).astype(np.float32)
    detector = get_vad_model()
    return lambda: {"probabilities": detector(audio.copy())}


CLIENTS: dict[str, Callable[[], Job]] = {
    "magika": magika,
    "rapidocr": rapidocr,
    "piper-tts": piper,
    "fastembed": fastembed,
    "fastembed-parallel": lambda: fastembed(parallel=2, batch_size=2),
    "faster-whisper-vad": whisper_vad,
}


def command(name: str, output: Path, *, on_epkit: bool, calls: int = 0) -> list[str]:
    """What to run, in the repository's root."""
    stand_in = ["-m", "epkit_tools", "exec", "--strict"] if on_epkit else []
    return [sys.executable, *stand_in, "-m", "benchmarks.clients", name, str(output), str(calls)]


def main(name: str, output: str, calls: str = "0") -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    job = CLIENTS[name]()
    answers = job()
    times = []
    for _ in range(int(calls)):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    runtime = sys.modules["onnxruntime"].get_build_info()
    np.savez(output, **answers, runtime=runtime, seconds=statistics.median(times or [0]))


if __name__ == "__main__":
    main(*sys.argv[1:])
