"""Running a model with quantized activations on epkit and onnxruntime, one rounding at a time.

An activation that lies on the edge between two steps may round either way, and later layers spread
that step until it would hide a real fault. So epkit shows its value at each place where the model
rounds. onnxruntime computes the same value, and then goes on from epkit's.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from benchmarks.feeds import Feeds
from benchmarks.runtimes import epkit_session, onnxruntime_session

_ROUND_THEIR_INPUT = ("DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul")
_ROUND_THEIR_RESULT = ("QuantizeLinear", "QGemm", "QLinear")
# The position of the result's scale, where that is not the last input but one.
_RESULT_SCALES = {"QuantizeLinear": 1, "QLinearConcat": 0, "QLinearConv": 6}


class Checkpoint(NamedTuple):
    """A value of epkit's, and onnxruntime's for the same inputs.

    Attributes:
        expected: For floats that are about to be quantized, one array. For codes, two: with a
            slightly smaller and a slightly larger scale. They differ only where there is a tie.
    """

    name: str
    actual: Any
    expected: Sequence[Any]


def run_in_lockstep(
    path: Path, feeds: Feeds, slack: float, threads: int = 0, provider: str = "cpu"
) -> tuple[list[Any], list[Checkpoint]]:
    """onnxruntime's outputs when it rounds as epkit does. Scales are moved by the share `slack`."""
    model = onnx.load(path)
    graph = model.graph
    outputs = [output.name for output in graph.output]
    floats, coders = list(dict.fromkeys(_floats_to_round(graph))), list(_coders(graph))
    names = [*floats, *(node.output[0] for node in coders)]

    shown = _show(graph, names)
    with epkit_session(model.SerializeToString(), threads, provider) as session:
        actual = dict(zip(shown, session.run(None, feeds), strict=True))

    fed = _feed_readers(graph, {name: actual[name] for name in names})
    counterparts = {name: [name] for name in floats}
    for node in coders:
        twins = [_add_twin(graph, node, 1 + sign * slack) for sign in (-1, 1)]
        counterparts[node.output[0]] = twins
    shown = _show(graph, [name for each in counterparts.values() for name in each])
    # Left as it is written, a QDQ model runs in floats, which cannot saturate.
    oracle = onnxruntime_session(model.SerializeToString(), fuse_qdq=False)
    expected = dict(zip(shown, oracle.run(None, feeds | fed), strict=True))

    checkpoints = [
        Checkpoint(name, actual[name], [expected[each] for each in counterparts[name]])
        for name in names
    ]
    return [expected[name] for name in outputs], checkpoints


def _floats_to_round(graph: onnx.GraphProto) -> Iterator[str]:
    computed = {name for node in graph.node for name in node.output}
    for node in graph.node:
        if node.op_type in _ROUND_THEIR_INPUT and node.input[0] in computed:
            yield node.input[0]


def _coders(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """The nodes that round an activation to the steps of a fixed scale."""
    weights = {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type.startswith(_ROUND_THEIR_RESULT) and not weights.issuperset(node.input):
            yield node


def _show(graph: onnx.GraphProto, names: Sequence[str]) -> list[str]:
    """Make these values outputs too. Gives the names of all outputs."""
    present = {output.name for output in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in present)
    return [output.name for output in graph.output]


def _feed_readers(graph: onnx.GraphProto, values: Feeds) -> Feeds:
    """Let the nodes that read these values read new inputs instead. Gives those inputs' feeds."""
    inputs = {name: f"{name}/fed" for name in values}
    for node in graph.node:
        node.input[:] = [inputs.get(name, name) for name in node.input]
    for name, array in values.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(inputs[name], dtype, array.shape))
    return {inputs[name]: array for name, array in values.items()}


def _add_twin(graph: onnx.GraphProto, node: onnx.NodeProto, factor: float) -> str:
    """A copy of the node whose result's scale is multiplied by `factor`. Gives that result."""
    result, position = f"{node.output[0]}/times {factor}", _RESULT_SCALES.get(node.op_type, -2)
    multiplier, scale = f"{result}/factor", f"{result}/scale"
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(factor, np.float32), multiplier))
    graph.node.append(onnx.helper.make_node("Mul", [node.input[position], multiplier], [scale]))
    twin = graph.node.add()
    twin.CopyFrom(node)
    twin.name = twin.output[0] = result
    twin.input[position] = scale
    # onnxruntime's exact mode rewrites int8 weights in place, and fails on any that are shared.
    for tensor in [each for each in graph.initializer if each.name in node.input]:
        if tensor.data_type == onnx.TensorProto.INT8:
            copy = graph.initializer.add()
            copy.CopyFrom(tensor)
            copy.name = f"{result}/{tensor.name}"
            twin.input[:] = [copy.name if name == tensor.name else name for name in twin.input]
    return result
