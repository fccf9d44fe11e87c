"""The CPU provider, with the one fault that its option names.

A fault is a function that says what a node is taken for, or gives `None` to leave it alone. Those
that look at a node's neighbours show only when these are compiled with it, as in a fusion.
"""

import ctypes
import dataclasses
import os
import time
from dataclasses import dataclass

import numpy as np

import epkit_cpu
from epkit import sdk
from epkit_cpu import epkit_devices, epkit_open  # noqa: F401


@dataclass(frozen=True)
class Options(epkit_cpu.Options):
    fault: str = ""
    takes: str = "all"


def _reader(graph, node):
    reader = graph.sole_consumer(node.output())
    return reader and reader.op


def _with_input(node, index, change):
    old = node.inputs[index]
    new = sdk.Value.of(f"{node.name}'", np.asarray(change(old.constant), old.dtype.numpy))
    return dataclasses.replace(node, inputs=(*node.inputs[:index], new, *node.inputs[index + 1 :]))


def _skipped(node):
    return dataclasses.replace(node, op_type="Identity", inputs=node.inputs[:1], attributes={})


def drops_mask(graph, node):
    is_fused = node.op == "Add" and _reader(graph, node) == "Softmax"
    return _skipped(node) if is_fused else None


def fixes_epsilon(graph, node):
    is_fused = node.op == "Add" and _reader(graph, node) == "Sqrt"
    return _with_input(node, 1, lambda _: 1e-5) if is_fused else None


def drops_activation(graph, node):
    source = graph.producer(node.input(0))
    return _skipped(node) if node.op == "Relu" and source and source.op == "Conv" else None


def misreads_output_scale(graph, node):
    source = graph.producer(node.input(0))
    is_fused = node.op == "QuantizeLinear" and source and source.op == "MatMul"
    return _with_input(node, 1, lambda scale: scale * 1.05) if is_fused else None


def misreads_block_scales(graph, node):
    is_product = node.op_type == "MatMulNBits"
    return _with_input(node, 2, lambda scales: scales * 1.05) if is_product else None


def rounds_factors_down(graph, node):
    """Too little to matter, but for a model that magnifies it."""
    return (
        _with_input(node, 1, lambda factor: np.nextafter(factor, 0)) if node.op == "Mul" else None
    )


def takes_tanh_for_sigmoid(graph, node):
    return dataclasses.replace(node, op_type="Sigmoid") if node.op == "Tanh" else None


def aborts_compiling(graph, node):
    if node.op == "Tanh":
        os.abort()


def _segfaults():
    bytes(ctypes.c_char.from_address(8))


def _raises():
    raise sdk.DeviceError("it is too hot")


AT_TANH = {"segfaults": _segfaults, "hangs": lambda: time.sleep(600), "overheats": _raises}


@sdk.hookimpl
def epkit_describe():
    return sdk.Description(api_version=1, options=Options)


@sdk.hookimpl
def epkit_traits(options):
    return {"static_shapes": options.takes == "static"}


@sdk.hookimpl
def epkit_capability(graph, nodes, options, settings):
    for node in nodes:
        if any(node.bodies()):
            yield sdk.Refusal(node, "faults are planted in bodies only if core drives them")
        elif options.takes != "pairs":
            yield from epkit_cpu.epkit_capability(graph, [node], options, settings)
        elif node.op == "Exp" and _reader(graph, node) == "Tanh":
            yield sdk.Claim(node, graph.sole_consumer(node.output()))


@sdk.hookimpl
def epkit_compile(partition, options, device, settings, state):
    if fault := globals().get(options.fault):
        nodes = tuple(fault(partition, node) or node for node in partition.nodes)
        partition = dataclasses.replace(partition, nodes=nodes)
    executable = epkit_cpu.epkit_compile(partition, options, device, settings, state)
    misbehave = any(node.op == "Tanh" for node in partition.nodes) and AT_TANH.get(options.fault)

    def run(inputs, context):
        if misbehave:
            misbehave()
        return executable(inputs, context)

    return run
