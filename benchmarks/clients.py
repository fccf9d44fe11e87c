"""Programs written for onnxruntime, each given a small job. This file knows nothing of epkit.

`python -m benchmarks.clients NAME OUTPUT.npz` does the job in each of its ways, and saves the
answers. It then times further calls as a `WorkerProcess`, until its input ends.
"""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from benchmarks.builders.client_files import SPEECH_RATE
from benchmarks.catalog import MODELS, model_folder
from benchmarks.prepare import build_if_missing, prepare
from benchmarks.processes import replying, requests

Job: TypeAlias = Callable[..., dict[str, Any]]
Ways: TypeAlias = Mapping[str, Mapping[str, object]]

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


def _built(name: str, builder: str, *arguments: str) -> Path:
    path = model_folder() / "clients" / name
    return build_if_missing(path, f"benchmarks.builders.client_files.{builder}", arguments)


def _piper_voice() -> Path:
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return _downloaded("rhasspy/piper-voices", name, f"{name}.json") / name


def _speech() -> Any:
    return np.load(_built("speech.npy", "speech", str(_piper_voice()), *SENTENCES[:2]))


def _optimum(
    model_class: str, repository: str, processor: str = "AutoTokenizer"
) -> tuple[Any, Any]:
    """A model that optimum has exported, and what prepares its inputs."""
    import optimum.onnxruntime
    import transformers

    folder = _built(
        Path(repository).name, "exported_by_optimum", model_class, repository, processor
    )
    return (
        getattr(optimum.onnxruntime, model_class).from_pretrained(folder),
        getattr(transformers, processor).from_pretrained(folder),
    )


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

    voice = PiperVoice.load(_piper_voice())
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


def kokoro() -> Job:
    from kokoro_onnx import Kokoro

    speaker = Kokoro(str(prepare(MODELS["kokoro"])), str(_built("voices.npz", "kokoro_voices")))

    def job() -> dict[str, Any]:
        audio, rate = speaker.create(SENTENCES[2], "seeded", trim=False)
        # Rounding decides the phases in this model's waveform, so the loudness is compared.
        return {"decibels": 20 * np.log10(audio.reshape(-1, rate // 40).std(axis=1) + 1e-3)}

    return job


def silero() -> Job:
    import silero_vad
    import torch

    model, audio = silero_vad.load_silero_vad(onnx=True), torch.from_numpy(_speech())

    def job() -> dict[str, Any]:
        spans = silero_vad.get_speech_timestamps(audio, model)
        return {
            "spans": [f"{span['start']}-{span['end']}" for span in spans],
            "probabilities": model.audio_forward(audio, SPEECH_RATE),
        }

    return job


def sentence_transformers() -> Job:
    from sentence_transformers import SentenceTransformer

    files = ("tokenizer.json", "tokenizer_config.json", "config.json", "onnx/model.onnx")
    folder = _downloaded("Xenova/all-MiniLM-L6-v2", *files)
    model = SentenceTransformer(str(folder), backend="onnx", model_kwargs={"file_name": files[-1]})
    return lambda: {"embeddings": model.encode(SENTENCES * 2)}


def optimum_classifier() -> Job:
    repository = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, tokenizer = _optimum("ORTModelForSequenceClassification", repository)

    def job(bound: bool = False) -> dict[str, Any]:
        model.use_io_binding = bound
        return {"logits": model(**tokenizer(SENTENCES, padding=True, return_tensors="pt")).logits}

    return job


def _generating(model: Any, decoder: Any, inputs: Mapping[str, Any], **settings: object) -> Job:
    def job(bound: bool = False, beams: int = 1) -> dict[str, Any]:
        model.use_io_binding = bound
        result = model.generate(
            **inputs,
            **settings,
            num_beams=beams,
            max_new_tokens=16,
            return_dict_in_generate=True,
            output_logits=True,
        )
        return {"texts": decoder.batch_decode(result.sequences), "logits": np.stack(result.logits)}

    return job


def optimum_gpt2() -> Job:
    model, tokenizer = _optimum("ORTModelForCausalLM", "distilbert/distilgpt2")
    inputs = tokenizer("The old lighthouse stands at", return_tensors="pt")
    return _generating(model, tokenizer, inputs, pad_token_id=tokenizer.eos_token_id)


def optimum_t5() -> Job:
    model, tokenizer = _optimum("ORTModelForSeq2SeqLM", "google-t5/t5-small")
    inputs = tokenizer(f"translate English to German: {SENTENCES[0]}", return_tensors="pt")
    return _generating(model, tokenizer, inputs)


def optimum_whisper() -> Job:
    model, processor = _optimum("ORTModelForSpeechSeq2Seq", "openai/whisper-tiny", "AutoProcessor")
    inputs = processor(_speech(), sampling_rate=SPEECH_RATE, return_tensors="pt")
    return _generating(model, processor, inputs, language="en")


_PLAIN: Ways = {"": {}}


class Client(NamedTuple):
    """A program.

    Attributes:
        start: Loads its model, and gives its job.
        ways: The job's arguments, by a few words that tell them apart.
    """

    start: Callable[[], Job]
    ways: Ways = _PLAIN
    needs_torch: bool = False


_BOUND: Ways = {**_PLAIN, "IOBinding": {"bound": True}}
_SEARCHES: Ways = {
    **_BOUND,
    "3 beams": {"beams": 3},
    "3 beams, IOBinding": {"beams": 3, "bound": True},
}

CLIENTS = {
    "magika": Client(magika),
    "rapidocr": Client(rapidocr),
    "piper-tts": Client(piper),
    "kokoro-onnx": Client(kokoro),
    "fastembed": Client(fastembed),
    "fastembed-parallel": Client(lambda: fastembed(parallel=2, batch_size=2)),
    "faster-whisper-vad": Client(whisper_vad),
    "silero-vad": Client(silero, needs_torch=True),
    "sentence-transformers": Client(sentence_transformers, needs_torch=True),
    "optimum-distilbert": Client(optimum_classifier, _BOUND, needs_torch=True),
    "optimum-gpt2": Client(optimum_gpt2, _SEARCHES, needs_torch=True),
    "optimum-t5": Client(optimum_t5, _SEARCHES, needs_torch=True),
    "optimum-whisper": Client(optimum_whisper, _SEARCHES, needs_torch=True),
}


def python_arguments(*program: object, on_epkit: bool) -> list[str]:
    """What to give Python to run a module, in the repository's root. It starts with `-m`."""
    stand_in = ["-m", "epkit_tools", "exec", "--strict"] if on_epkit else []
    return [*stand_in, "-m", *map(str, program)]


def environment(*, needs_torch: bool) -> dict[str, str]:
    """The Makefile puts the folders of torch and of its clients into `TORCH_CLIENTS_PATH`."""
    variables = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "TRANSFORMERS_VERBOSITY": "error"}
    if needs_torch:
        variables["PYTHONPATH"] = os.environ.get("TORCH_CLIENTS_PATH", "")
    return variables


def save(output: str, answers: Mapping[str, Any]) -> None:
    np.savez(output, **answers, runtime=sys.modules["onnxruntime"].get_build_info())


def main(name: str, output: str) -> None:
    client = CLIENTS[name]
    with replying() as reply:
        job = client.start()
        answers: dict[str, Any] = {}
        for way, arguments in client.ways.items():
            answers |= {f"{key} {way}".strip(): each for key, each in job(**arguments).items()}
        save(output, answers)
        reply("ready")
        for way in requests():
            start = time.perf_counter()
            job(**client.ways[way])
            reply(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
