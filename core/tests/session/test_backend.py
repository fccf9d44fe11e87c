"""The onnx package's own small models, through `epkit.backend`."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import epkit
from core.tests.support import floats, model
from epkit import backend

DATA = Path(onnx.__file__).parent / "backend" / "test" / "data"
ON_CPU = {"providers": ["cpu"], "strict": True}


def read(path):
    return onnx.numpy_helper.to_array(onnx.load_tensor(path))


def assert_same(results, expected, rtol=1e-3):
    for result, wanted in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype == object:
            assert result.tolist() == wanted.tolist()
        else:
            np.testing.assert_allclose(result, wanted, rtol=rtol, atol=1e-7)


SIMPLE = sorted((DATA / "simple").iterdir())


@pytest.mark.parametrize(
    "folder", [each for each in SIMPLE if "gradient" not in each.name], ids=lambda each: each.name
)
def test_simple_models(folder):
    data = folder / "test_data_set_0"
    inputs, expected = (
        list(map(read, sorted(data.glob(f"{k}_*.pb")))) for k in ("input", "output")
    )
    assert_same(backend.run_model(folder / "model.onnx", inputs, **ON_CPU), expected)


@pytest.mark.parametrize(
    "folder", [each for each in SIMPLE if "gradient" in each.name], ids=lambda each: each.name
)
def test_training_models_are_refused_by_name(folder):
    with pytest.raises(epkit.UnsupportedModel, match=r"training\.Gradient"):
        backend.prepare(folder / "model.onnx", **ON_CPU)


@pytest.mark.parametrize(
    "path", sorted((DATA / "light").glob("*.onnx")), ids=lambda each: each.stem
)
def test_light_models(path):
    prepared = backend.prepare(path, **ON_CPU)
    with prepared.session:
        (port,) = prepared.session.get_inputs()
        size = np.prod(port.shape)
        results = prepared.run((np.arange(size).reshape(port.shape) / size).astype(np.float32))
    expected = read(path.with_name(f"{path.stem}_output_0.pb"))
    assert_same(
        results, [expected], rtol=2e-3 if "densenet" in path.name else 1e-3
    )  # As onnx does.


def test_inputs_by_position_by_name_or_alone():
    prepared = backend.prepare(model("g (float[1] x) => (float[1] y) { y = Neg(x) }"), rtol=0.1)
    for inputs in ([floats(1)], {"x": floats(1)}, floats(1)):
        assert_same(prepared.run(inputs), [floats(-1)])
    with pytest.raises(epkit.InvalidInput, match="got 2 inputs"):
        prepared.run([floats(1), floats(2)])


def test_a_single_node():
    node = onnx.helper.make_node("Sub", ["a", "b"], ["c"])
    assert_same(backend.run_node(node, [floats(5), floats(2)]), [floats(3)])
    with pytest.raises(epkit.InvalidOption, match="CUDA"):
        backend.run_node(node, [floats(5), floats(2)], "CUDA")
