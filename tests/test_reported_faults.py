"""Graphs of the kinds that public bug reports showed runtimes to get wrong, with right answers."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import epkit
from epkit_tools.conformance import Tolerance, mismatch

FOLDER = Path(__file__).parent / "cases"
LEVELS = epkit.GraphOptimizationLevel


def as_declared(values, declaration):
    tensor = declaration.type.tensor_type
    array = np.array(values, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return array.reshape([dim.dim_value for dim in tensor.shape.dim])


@pytest.mark.parametrize("level", [LEVELS.ORT_ENABLE_ALL, LEVELS.ORT_DISABLE_ALL])
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.onnxtxt")), ids=lambda path: path.stem)
def test_right_answer(path, level):
    model = onnx.parser.parse_model(path.read_text())
    data = json.loads(path.with_suffix(".json").read_text())
    feeds = {
        value.name: as_declared(data["inputs"][value.name], value) for value in model.graph.input
    }
    options = epkit.SessionOptions()
    options.graph_optimization_level = level

    with epkit.InferenceSession(model, options, providers=["cpu"], strict=True) as session:
        (y,) = session.run(None, feeds)

    expected = as_declared(data["y"], model.graph.output[0])
    assert mismatch(y, expected, Tolerance(absolute=1e-6, relative=1e-5)) is None
