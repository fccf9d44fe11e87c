"""Quantize ResNet-18 and MobileNetV2 with Quark, then hold the emulator against onnxruntime.

The first step needs torch, transformers and amd-quark, and the second epkit:

    python -m providers.vitisai.tests.quark_models make FOLDER
    python -m providers.vitisai.tests.quark_models check FOLDER
"""

import os
import sys
from pathlib import Path

import numpy as np
import onnx

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

MODELS = ("resnet18", "mobilenetv2")


def images(path, seed, count):
    """Feeds of blocky noise, which gives the networks something at several scales."""
    random = np.random.default_rng(seed)
    name = onnx.load(path).graph.input[0].name
    for _ in range(count):
        blocks = random.normal(0, 0.8, (1, 3, 14, 14)).repeat(16, 2).repeat(16, 3)
        yield {name: (blocks + random.normal(0, 0.5, blocks.shape)).astype(np.float32)}


class Calibration:
    def __init__(self, path):
        self._feeds = images(path, seed=0, count=2)

    def get_next(self):
        return next(self._feeds, None)


def export(name, path):
    import transformers

    from benchmarks.builders import exports

    if name == "mobilenetv2":
        exports.mobilenetv2(path)
    else:
        load = transformers.AutoModelForImageClassification.from_pretrained
        exports._export_classifier(path, load("microsoft/resnet-18"))


def make(folder):
    from quark.onnx import ModelQuantizer, QConfig

    folder.mkdir(parents=True, exist_ok=True)
    for name in MODELS:
        source, result = folder / f"{name}.onnx", folder / f"{name}_xint8.onnx"
        if not source.exists():
            export(name, source)
        quantizer = ModelQuantizer(QConfig.get_default_config("XINT8"))
        quantizer.quantize_model(str(source), str(result), Calibration(source))


def check(folder):
    from providers.vitisai.tests import qdq

    for name in MODELS:
        path = folder / f"{name}_xint8.onnx"
        model = path.read_bytes()
        session, step = qdq.emulated(model), qdq.output_step(model)
        assert qdq.left_to_others(session) == ["QuantizeLinear", "DequantizeLinear"]
        assert qdq.dpu_partitions(session) == 1
        for feeds in images(path, seed=1, count=3):
            (result,) = session.run(None, feeds)
            assert "vitisai" in session.last_run.providers
            to_even, ties_up = (
                abs(result - run(model, feeds)[0]).max() / step
                for run in (qdq.run_onnxruntime, qdq.run_with_ties_up)
            )
            print(f"{name}: {to_even:g} steps from onnxruntime; {ties_up:g} if its ties go up")
            assert ties_up == 0


if __name__ == "__main__":
    {"make": make, "check": check}[sys.argv[1]](Path(sys.argv[2]))
