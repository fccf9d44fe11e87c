"""What onnxruntime's own tools make of a model. Each function writes the result to `target`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeAlias

import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.transformers import float16, optimizer

from benchmarks.catalog import Model
from benchmarks.feeds import Feeds
from benchmarks.prepare import prepare

Rewrite: TypeAlias = Callable[[Model, Path], None]

_FIRST_OPSET_WITH_SCALE_VECTORS = 13


def to_float16(model: Model, target: Path) -> None:
    save_as_float16(prepare(model), target)


def save_as_float16(source: Path, target: Path) -> None:
    """Inputs and outputs too."""
    converted = optimizer.OnnxModel(float16.convert_float_to_float16(onnx.load(source)))
    converted.save_model_to_file(str(target))


def optimize(model: Model, target: Path, level: int) -> None:
    """As a session saves it. Levels above 2 write layouts for one processor alone."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel(level)
    options.optimized_model_filepath = str(target)
    options.log_severity_level = 3
    onnxruntime.InferenceSession(prepare(model), options, providers=["CPUExecutionProvider"])


def fuse_transformer(model: Model, target: Path, *, as_float16: bool = False) -> None:
    fused = optimizer.optimize_model(str(prepare(model)), model.architecture, opt_level=0)
    fused.save_model_to_file(str(target))
    if as_float16:
        save_as_float16(target, target)


def quantize_dynamic(model: Model, target: Path) -> None:
    quantization.quantize_dynamic(prepare(model), target)


class _Calibration:
    def __init__(self, feeds: Feeds) -> None:
        self._samples = [feeds]

    def get_next(self) -> Feeds | None:
        return self._samples.pop() if self._samples else None


def quantize_static(model: Model, target: Path, form: str, activations: str) -> None:
    """With int8 weights of the full range, and a scale for each channel if the opset allows."""
    original = onnx.load(prepare(model))
    opset = max(each.version for each in original.opset_import if not each.domain)
    quantization.quantize_static(
        original,
        target,
        _Calibration(model.feeds(1)),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType[activations],
        per_channel=opset >= _FIRST_OPSET_WITH_SCALE_VECTORS,
    )


def quantize_to_4_bits(model: Model, target: Path) -> None:
    # It needs onnx-ir, which the others do not.
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(prepare(model)), block_size=32)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


REWRITES: dict[str, Rewrite] = {
    "float16": to_float16,
    "basic": partial(optimize, level=1),
    "extended": partial(optimize, level=2),
    "transformer": fuse_transformer,
    "transformer-float16": partial(fuse_transformer, as_float16=True),
    "dynamic": quantize_dynamic,
    "qdq": partial(quantize_static, form="QDQ", activations="QInt8"),
    "qoperator": partial(quantize_static, form="QOperator", activations="QUInt8"),
    "4-bit": quantize_to_4_bits,
}
