import ml_dtypes
import numpy as np
import pytest
from cpu_testing import assert_same, graph_model, run_cpu, run_node
from onnx import helper
from tensor_strategies import NUMBERS, ints

import epkit
from epkit.sdk import DataType

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FLOAT8 = [DataType[f"FLOAT8{name}"] for name in ("E4M3FN", "E4M3FNUZ", "E5M2", "E5M2FNUZ")]
FINITE = [DataType.FLOAT6E2M3, DataType.FLOAT6E3M2, DataType.FLOAT4E2M1]
HALVES = [DataType.FLOAT16, DataType.BFLOAT16]


def cast(x, to, opset=28, **attributes):
    return run_node("Cast", x, to=int(to), opset=opset, **attributes)[0]


def every_value(dtype):
    codes = np.arange(2 ** ml_dtypes.finfo(dtype.numpy).bits)
    return codes.astype(f"u{dtype.numpy.itemsize}").view(dtype.numpy)


def rounding_cases(dtype):
    """Each value of the type, each tie between two, and the floats on either side of those."""
    values = np.unique(every_value(dtype).astype(np.float64))
    values = values[np.isfinite(values)]
    past = values[-1] + (values[-1] - values[-2])
    values = np.array([-past, *values, past])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2]).astype(np.float32)
    beside = [np.nextafter(points, np.float32(side)) for side in (np.inf, -np.inf)]
    return np.concatenate([points, *beside, np.float32([-0.0, np.inf, -np.inf, 1e-45, 3e38])])


def assert_identical(actual, expected):
    assert actual.dtype == expected.dtype
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(
        np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0])
    )


@pytest.mark.parametrize("dtype", [*HALVES, *FLOAT8, *FINITE], ids=lambda dtype: f"every_{dtype}")
def test_narrow_floats_convert_exactly(dtype):
    values = every_value(dtype)
    assert_identical(cast(values, DataType.FLOAT), values.astype(np.float32))
    x = rounding_cases(dtype)
    if dtype not in FINITE:
        x = np.append(x, np.float32(np.nan))
    for source in (x, x.astype(np.float64)):
        assert_identical(cast(source, dtype, saturate=0), x.astype(dtype.numpy))


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_float8_saturates(dtype):
    x, largest = rounding_cases(dtype), float(ml_dtypes.finfo(dtype.numpy).max)
    assert_identical(cast(x, dtype), np.clip(x, -largest, largest).astype(dtype.numpy))
    old = cast(np.float32([np.inf, 3e38]), dtype, opset=21).astype(np.float32)
    assert_identical(old, np.float32([np.nan if "FNUZ" in dtype.name else largest, largest]))


def test_a_double_is_rounded_once():
    just_past_a_tie = np.float64([1 + 2**-11 + 2**-40])
    assert cast(just_past_a_tie, DataType.FLOAT16).item() == 1 + 2**-10


@pytest.mark.parametrize(
    ("mode", "expected"), [("up", [4, 8, 8]), ("down", [4, 4, 4]), ("nearest", [4, 4, 8])]
)
def test_e8m0_rounding(mode, expected):
    x = np.float32([4, 5.9, 6, 0, np.inf, np.nan])
    for saturate, ends in ((1, [2.0**-127, 2.0**127]), (0, [np.nan, np.nan])):
        y = cast(x, DataType.FLOAT8E8M0, round_mode=mode, saturate=saturate)
        assert_identical(cast(y, DataType.FLOAT), np.float32([*expected, *ends, np.nan]))


@pytest.mark.parametrize("source", [*NUMBERS, np.bool_, ml_dtypes.int4, ml_dtypes.uint2])
def test_between_ordinary_types(source):
    targets = [np.dtype(dtype) for dtype in (*NUMBERS, np.bool_)]
    if np.dtype(source).kind == "f":
        x = np.linspace(0, 127, 1200).astype(source)
    else:
        x = np.random.default_rng(0).integers(-(2**63), 2**63, 1200) >> np.arange(1200) % 64
        x = x.astype(np.int8).astype(source) if np.dtype(source).kind == "V" else x.astype(source)
    names = [str(dtype) for dtype in targets]
    nodes = [helper.make_node("Cast", ["x"], [str(t)], to=int(DataType.of(t))) for t in targets]
    results = run_cpu(graph_model(nodes, {"x": x}, outputs=names, opset=25), {"x": x})
    exact = x.astype(np.int8) if x.dtype.kind == "V" else x
    assert_same(results, [exact.astype(dtype) for dtype in targets], 0)


def test_floats_out_of_range_saturate():
    x = np.float32([np.inf, -1e30, np.nan, -2.9])
    assert_same(cast(x, DataType.INT64), ints(2**63 - 1, -(2**63), 0, -2))
    assert_same(cast(x, DataType.UINT32), np.uint32([2**32 - 1, 0, 0, 0]))


@pytest.mark.parametrize("source", [np.int64, np.float32])
def test_numbers_wrap_into_narrow_types(source):
    """As in onnxruntime, and in the data that onnx has published."""
    assert cast(source([7, 8, -9, 17]), DataType.INT4).astype(int).tolist() == [7, -8, 7, 1]


def test_numbers_become_text_that_reads_back():
    x = np.float32([0.1, 1e6, -314.15927, 1e-30, 3e38, np.inf, -np.inf, np.nan])
    text = cast(x, DataType.STRING)
    assert text.tolist() == ["0.1", "1000000", "-314.15927", "1e-30", "3e+38", "INF", "-INF", "NaN"]
    assert_identical(cast(text, DataType.FLOAT), x)
    for whole in (ints(-(2**63), 2**63 - 1), np.uint64([2**64 - 1])):
        assert_same(cast(cast(whole, DataType.STRING), DataType.of(whole.dtype)), whole)


def test_text_beyond_the_range_of_double():
    zeros = "0" * 400
    huge = ["1e+99999", f"1{zeros}", f"1{zeros}e-50", "0.001E312", f"1e1{zeros}"]
    tiny = ["1e-99999", f"0.{zeros}1", f".{zeros}1e50", "1000e-330", f"1e-1{zeros}"]
    text = np.array([sign + each for sign in "+-" for each in huge + tiny], object)
    y = cast(text, DataType.DOUBLE)
    assert y.tobytes() == np.repeat([np.inf, 0.0, -np.inf, -0.0], 5).tobytes()


def test_text_in_other_forms():
    text = np.array([" +1E2", "100.5", "+inf", "-1e999", "1e-999"], object)
    assert cast(text, DataType.DOUBLE).tolist() == [100, 100.5, np.inf, -np.inf, 0]
    assert cast(text[:2], DataType.INT32).tolist() == [100, 100]


@pytest.mark.parametrize("text", ["", "12 monkeys", "+-1", "é" * 99])
def test_text_that_is_no_number(text):
    with pytest.raises(epkit.InvalidInput, match="is not a number"):
        cast(np.array([text], object), DataType.INT64)


def test_bit_cast_needs_equal_widths():
    x = np.float32([1, -2])
    assert_same(run_node("BitCast", x, to=int(DataType.INT32), opset=26), [x.view(np.int32)])
    with pytest.raises(epkit.Error, match="width"):
        run_node("BitCast", np.uint8([255]), to=int(DataType.UINT4), opset=26)
