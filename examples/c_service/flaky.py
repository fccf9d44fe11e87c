"""A test device that computes Relu, and fails for as long as the file `unplugged` exists.

As a program, it writes the example's model.
"""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from epkit import errors, sdk


@sdk.hookimpl
def epkit_capability(nodes: Sequence[sdk.Node]) -> Iterator[sdk.Claim | sdk.Refusal]:
    for node in nodes:
        yield sdk.Claim(node) if node.op == "Relu" else sdk.Refusal(node, "only Relu")


@sdk.hookimpl
def epkit_compile(partition: sdk.Partition) -> sdk.Executable:
    def run(inputs: Sequence[Any], context: sdk.RunContext) -> list[Any]:
        if os.path.exists("unplugged"):
            raise errors.DeviceError("the device does not answer")
        values: dict[Any, Any] = dict(zip(partition.inputs, inputs, strict=True))
        for node in partition.nodes:
            (x,), (y,) = node.inputs, node.outputs
            values[y] = np.maximum(values[x], 0)
        return [values[y] for y in partition.outputs]

    return run


if __name__ == "__main__":
    import onnx.parser

    text = '<ir_version: 10, opset_import: ["": 21]> g (float[1] x) => (float[1] y) {y = Relu(x)}'
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
