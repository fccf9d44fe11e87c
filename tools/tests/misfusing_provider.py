"""The CPU provider with one planted fault, of a kind that a careless fusion has.

A fault is a function that says what a node is taken for, or gives `None` to leave it alone.
"""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

import epkit_cpu
from epkit import sdk
from epkit_cpu import epkit_capability, epkit_devices, epkit_open  # noqa: F401


@dataclass(frozen=True)
class Options(epkit_cpu.Options):
    fault: str = ""
    run: str = "optimised"
    stores: bool = True


def _feeds(graph, node, *ops):
    return any(reader.op in ops for reader in graph.consumers(node.output()))


def _comes_from(graph, value, *ops):
    producer = graph.producer(value)
    return producer is not None and producer.op in ops


def _with_constants(node, change):
    inputs = tuple(
        sdk.Value.of(f"{value.name}'", np.asarray(change(value.constant), value.dtype.numpy))
        if value and value.is_constant
        else value
        for value in node.inputs
    )
    return [dataclasses.replace(node, inputs=inputs)]


def _with_attributes(node, **attributes):
    return [dataclasses.replace(node, attributes={**node.attributes, **attributes})]


def ignores_operand_order(graph, node):
    if node.op == "Sub" and _comes_from(graph, node.inputs[1], "Conv", "MatMul"):
        return [dataclasses.replace(node, inputs=node.inputs[::-1])]
    return None


def ignores_padding_mode(graph, node):
    if node.op == "Pad" and _feeds(graph, node, "Conv"):
        return _with_attributes(node, mode="constant")
    return None


def ignores_softmax_axis(graph, node):
    if node.op == "Softmax" and _feeds(graph, node, "MatMul"):
        return _with_attributes(node, axis=-1)
    return None


def assumes_epsilon(graph, node):
    """Only where it is small, so that ordinary values hardly show it."""
    if node.op == "Add" and _feeds(graph, node, "Sqrt"):
        return _with_constants(node, lambda epsilon: np.maximum(epsilon, 1e-5))
    return None


def rounds_gelu_factor(graph, node):
    if node.op in ("Mul", "Div") and _feeds(graph, node, "Erf"):
        return _with_constants(node, lambda factor: factor.round(3))
    return None


def drops_nan_guard(graph, node):
    if node.op == "Where" and _comes_from(graph, node.inputs[0], "IsNaN"):
        return [dataclasses.replace(node, inputs=(node.inputs[0], node.inputs[2], node.inputs[2]))]
    return None


def makes_lowest_infinite(graph, node):
    if node.op in ("Add", "Where") and _feeds(graph, node, "Softmax"):
        return _with_constants(node, lambda mask: np.where(mask < -1e30, -math.inf, mask))
    return None


def ignores_zero_point_of_weights(graph, node):
    if node.op in ("ConvInteger", "MatMulInteger"):
        return [dataclasses.replace(node, inputs=node.inputs[:3])]
    return None


def rounds_halves(graph, node):
    """ONNX allows this, so only onnxruntime as the oracle can object."""
    result = node.output()
    if node.op not in ("Add", "Mul") or result.dtype is not sdk.DataType.FLOAT16:
        return None
    exact = sdk.Value(f"{result.name}'", result.type)
    wide = sdk.Value(f"{result.name}''", sdk.TensorType(sdk.DataType.FLOAT, result.shape))

    def cast(source, target):
        parts = {"inputs": (source,), "outputs": (target,), "attributes": {"to": int(target.dtype)}}
        return dataclasses.replace(node, name=f"to_{target.name}'", op_type="Cast", **parts)

    return [dataclasses.replace(node, outputs=(exact,)), cast(exact, wide), cast(wide, result)]


@sdk.hookimpl
def epkit_describe():
    return dataclasses.replace(epkit_cpu.epkit_describe(), options=Options)


@dataclass
class Executable:
    running: object
    stored: object

    def __call__(self, inputs, context):
        return self.running(inputs, context)

    def serialize(self):
        return self.stored.serialize() if self.stored else None


@sdk.hookimpl
def epkit_compile(partition, options, device, settings, state):
    def compiled_for(run):
        graph = partition
        if options.fault and run == options.run:
            fault = globals()[options.fault]
            nodes = [new for node in graph.nodes for new in fault(graph, node) or [node]]
            graph = dataclasses.replace(graph, nodes=tuple(nodes))
        return epkit_cpu.epkit_compile(graph, options, device, settings, state)

    running = compiled_for("optimised" if settings.optimize else "unoptimised")
    stored = compiled_for("reloaded") if options.run == "reloaded" else running
    return Executable(running, stored if options.stores else None)


@sdk.hookimpl
def epkit_load(data, device, state):
    return epkit_cpu.epkit_load(data, device, state)
