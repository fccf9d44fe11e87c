"""Exports that then go through onnxruntime's quantizers, or its converter to float16."""

from __future__ import annotations

from pathlib import Path

import onnx
from onnxruntime import quantization

from benchmarks import feeds
from benchmarks.catalog import MODELS
from benchmarks.feeds import Feeds
from benchmarks.prepare import prepare
from benchmarks.rewrites import save_as_float16


class _Calibration:
    def __init__(self) -> None:
        self._samples = (feeds.images(1, seed=seed) for seed in range(10, 26, 2))

    def get_next(self) -> Feeds | None:
        return next(self._samples, None)


def resnet50(path: Path) -> None:
    """Static QDQ: uint8 activations, and int8 weights of the full range with a scale a channel."""
    quantization.quantize_static(
        prepare(MODELS["resnet50"]),
        path,
        _Calibration(),
        quant_format=quantization.QuantFormat.QDQ,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        per_channel=True,
    )


def distilgpt2_in_float16(path: Path) -> None:
    save_as_float16(prepare(MODELS["distilgpt2"]), path)


def distilgpt2(path: Path) -> None:
    """Symmetric 4-bit weights in blocks of 32, with float arithmetic."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    from benchmarks.builders import exports

    exports.distilgpt2(path, with_matmul=True)
    quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, path)
