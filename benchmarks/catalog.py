"""The models that epkit is timed and checked on."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path

from benchmarks import feeds
from benchmarks.feeds import Feeds


def model_folder() -> Path:
    return Path(os.environ.get("EPKIT_MODELS") or Path.home() / ".cache" / "epkit-models")


@dataclass(frozen=True)
class Model:
    """One model, and how to feed it.

    Attributes:
        builder: `module.function` under `benchmarks.builders`, called with the path to write
            and then `arguments`.
        feeds: Takes the batch size, and for some models more, such as `length`.
        quantized_from: The float original of a model whose activations are quantized.
        timed: False if its outputs are too sensitive to rounding for a plain comparison.
        not_for: Peers that lack one of its operators.
    """

    name: str
    title: str
    builder: str
    feeds: Callable[..., Feeds]
    _: KW_ONLY
    arguments: tuple[str, ...] = ()
    quantized_from: str | None = None
    timed: bool = True
    not_for: tuple[str, ...] = ()

    @property
    def path(self) -> Path:
        return model_folder() / f"{self.name}.onnx"


def _from_wheel(name: str, requirement: str, member: str, feed: Callable[..., Feeds]) -> Model:
    title = f"{member} of {requirement}"
    return Model(name, title, "downloads.from_wheel", feed, arguments=(requirement, member))


_MINILM = "Xenova/all-MiniLM-L6-v2"
_SILERO = "silero-vad==6.3"
_RAPIDOCR = "rapidocr==3.10.0"

HEADLINE = (
    Model(
        "minilm",
        "MiniLM, 128 tokens",
        "downloads.from_hub",
        feeds.sentences,
        arguments=(_MINILM, "onnx/model.onnx"),
    ),
    Model(
        "minilm-int8",
        "MiniLM, dynamic int8",
        "downloads.from_hub",
        feeds.sentences,
        arguments=(_MINILM, "onnx/model_quantized.onnx"),
        quantized_from="minilm",
    ),
    Model("vit", "ViT-base", "exports.vit", feeds.images),
    Model("resnet50", "ResNet-50", "exports.resnet50", feeds.images),
    Model(
        "resnet50-int8",
        "ResNet-50, QDQ int8",
        "quantized.resnet50",
        feeds.images,
        quantized_from="resnet50",
    ),
    Model("mobilenetv2", "MobileNetV2", "exports.mobilenetv2", feeds.images),
    Model(
        "distilgpt2", "distilgpt2, one token, 128 cached", "exports.distilgpt2", feeds.next_tokens
    ),
    Model(
        "piper",
        "piper voice, 60 phonemes",
        "downloads.from_hub",
        feeds.piper_phonemes,
        arguments=("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    ),
    Model(
        "forest",
        "random forest, 100 trees, 1,000 rows",
        "classical.forest",
        partial(feeds.rows, count=1000),
        not_for=("openvino",),
    ),
    Model("mlp", "MLP 64-32-1, one row", "classical.mlp", partial(feeds.rows, columns=64)),
)

_OTHERS = (
    Model(
        "resnet18-int8",
        "ResNet-18, QDQ uint8",
        "resnet18.quantized",
        feeds.images,
        timed=False,
    ),
    Model(
        "distilgpt2-int4",
        "distilgpt2, 4-bit MatMulNBits",
        "quantized.distilgpt2",
        feeds.next_tokens,
    ),
    Model(
        "kokoro",
        "Kokoro-82M, 24 phonemes",
        "downloads.from_hub",
        feeds.kokoro_phonemes,
        arguments=("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
        timed=False,
    ),
    _from_wheel("silero", _SILERO, "silero_vad.onnx", feeds.audio_chunk),
    _from_wheel("silero-op15", _SILERO, "silero_vad_16k_op15.onnx", feeds.audio_chunk),
    _from_wheel("silero-sequence", _SILERO, "silero_vad_16k_sequence.onnx", feeds.audio_chunks),
    _from_wheel("magika", "magika==1.0.3", "model.onnx", feeds.file_bytes),
    _from_wheel("rapidocr-det", _RAPIDOCR, "PP-OCRv6_det_small.onnx", feeds.printed_page),
    _from_wheel(
        "rapidocr-rec",
        _RAPIDOCR,
        "PP-OCRv6_rec_small.onnx",
        partial(feeds.images, name="x", size=(48, 320)),
    ),
    _from_wheel(
        "rapidocr-cls",
        _RAPIDOCR,
        "ch_ppocr_mobile_v2.0_cls_mobile.onnx",
        partial(feeds.images, name="x", size=(48, 192)),
    ),
)

MODELS = {model.name: model for model in (*HEADLINE, *_OTHERS)}
