"""timm's pretrained ResNet-18, written as ONNX from its weights, which needs no torch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import skimage.data
import skimage.transform
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from safetensors.numpy import load_file

from benchmarks.feeds import Feeds

_SIZE = 224
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def photographs(names: Sequence[str] = ("chelsea", "coffee", "rocket")) -> Iterator[Feeds]:
    """From those that scikit-image ships, which are in the public domain or under CC0."""
    for name in names:
        image = getattr(skimage.data, name)()
        image = image if image.ndim == 3 else np.stack([image] * 3, -1)
        side = min(image.shape[:2])
        top, left = ((size - side) // 2 for size in image.shape[:2])
        square = skimage.transform.resize(
            image[top : top + side, left : left + side], (_SIZE, _SIZE)
        )
        pixels = ((square - _MEAN) / _DEVIATION).transpose(2, 0, 1)
        yield {"pixel_values": np.ascontiguousarray(pixels[None], np.float32)}


class _Calibration:
    def __init__(self) -> None:
        self._samples = photographs(
            ["astronaut", "camera", "coins", "grass", "immunohistochemistry"]
        )

    def get_next(self) -> Feeds | None:
        return next(self._samples, None)


class _Network:
    def __init__(self) -> None:
        self.weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def apply(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Inputs are names or arrays."""
        result = f"{operator}{len(self.nodes)}"
        names = [x if isinstance(x, str) else f"{result}.{index}" for index, x in enumerate(inputs)]
        for name, x in zip(names, inputs, strict=True):
            if not isinstance(x, str):
                self.constants.append(onnx.numpy_helper.from_array(x, name))
        self.nodes.append(onnx.helper.make_node(operator, names, [result], result, **attributes))
        return result

    def conv(self, x: str, conv: str, norm: str, stride: int = 1) -> str:
        """With the batch norm after it folded in."""
        weights = self.weights
        gain = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        kernel = weights[f"{conv}.weight"] * gain[:, None, None, None]
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * gain
        pads = [kernel.shape[-1] // 2] * 4
        return self.apply("Conv", x, kernel, bias, strides=[stride] * 2, pads=pads)

    def block(self, x: str, name: str) -> str:
        stride = 2 if f"{name}.downsample.0.weight" in self.weights else 1
        y = self.apply("Relu", self.conv(x, f"{name}.conv1", f"{name}.bn1", stride))
        y = self.conv(y, f"{name}.conv2", f"{name}.bn2")
        if stride == 2:
            x = self.conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return self.apply("Relu", self.apply("Add", y, x))


def _float_model() -> onnx.ModelProto:
    net = _Network()
    x = net.apply("Relu", net.conv("pixel_values", "conv1", "bn1", 2))
    x = net.apply("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for name in (f"layer{layer}.{block}" for layer in range(1, 5) for block in range(2)):
        x = net.block(x, name)
    x = net.apply("Flatten", net.apply("GlobalAveragePool", x))
    logits = net.apply("Gemm", x, net.weights["fc.weight"], net.weights["fc.bias"], transB=1)
    describe, dtype = onnx.helper.make_tensor_value_info, onnx.TensorProto.FLOAT
    inputs = [describe("pixel_values", dtype, [1, 3, _SIZE, _SIZE])]
    outputs = [describe(logits, dtype, [1, 1000])]
    graph = onnx.helper.make_graph(net.nodes, "resnet18", inputs, outputs, net.constants)
    return onnx.helper.make_model(
        graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)]
    )


def quantized(path: Path) -> None:
    """Static QDQ: uint8 activations, and int8 weights with a scale a channel."""
    onnx.save(_float_model(), original := path.with_suffix(".float.onnx"))
    quantization.quantize_static(
        original,
        path,
        _Calibration(),
        quant_format=quantization.QuantFormat.QDQ,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        per_channel=True,
    )
