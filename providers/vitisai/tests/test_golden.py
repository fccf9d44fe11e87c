"""The emulator, loaded by libvart, against the results of AMD's reference runner."""

import json
import os
import subprocess

import numpy as np
import pytest

from epkit.sdk import CompileError, RunContext
from epkit_vitisai._backend import EMULATED_RUNNER
from epkit_vitisai._host_ops import quantize
from epkit_vitisai._messages import forward_messages
from epkit_vitisai._program import Program
from epkit_vitisai._xmodel import Op, Subgraph, fix_attributes, write_graph, write_subgraphs
from providers.vitisai.tests import qdq
from providers.vitisai.tests.golden import KV260_MODEL, check_kv260_pairs


def program_of(case):
    inputs, constants = [], []
    for name, tensor in case["tensors"].items():
        attributes = {"shape": tensor["shape"], "data_type": "XINT8"}
        fix = fix_attributes(tensor["fix_point"])
        if name in case["args"]["input"]:
            op = Op(name, "data-fix", {}, tensor["shape"], attributes, fix)
            inputs.append(Subgraph(name, [op], {"device": "USER"}))
        else:
            attributes["data"] = np.array(tensor["data"], np.int8).tobytes()
            constants.append(Op(name, "const-fix", {}, tensor["shape"], attributes, fix))
    fix = fix_attributes(case["output"]["fix_point"])
    op = Op("y", case["op"], case["args"], case["output"]["shape"], case["attrs"], fix)
    # The file's own choice of a library must be ignored.
    dpu = Subgraph("dpu", [*constants, op], {"device": "DPU", "runner": {"run": "libabsent.so"}})
    return Program(write_subgraphs("case", [*inputs, dpu]), EMULATED_RUNNER)


@pytest.fixture(scope="module")
def cases(amd_data):
    return json.loads((amd_data / "dpu_golden.json").read_text())


@pytest.mark.parametrize("number", range(100))
def test_single_op(cases, number):
    case = cases[number]
    values = {
        name: np.array(case["tensors"][name]["data"], np.int8)[None]
        for name in case["args"]["input"]
    }
    program_of(case).run(values, 1, RunContext())
    assert values["y"].ravel().tolist() == case["output"]["data"]


def test_model_that_amd_compiled(amd_data):
    assert check_kv260_pairs(amd_data, EMULATED_RUNNER) == [1, 1]


def test_custom_host_op_is_named(amd_data):
    with pytest.raises(CompileError, match="unsupported op 'Mylayer'"):
        Program((amd_data / KV260_MODEL).read_bytes(), EMULATED_RUNNER)


def test_glog_reaches_the_logger(caplog):
    attributes = {"shape": [1], "data_type": "FLOAT32"}
    source = Op("x", "data", {}, (1,), attributes)
    write_graph("graph", [source, Op("y", "unheard-of", {"input": ["x"]}, (1,), attributes)])
    forward_messages()
    (record,) = (each for each in caplog.records if "unheard-of" in each.message)
    assert (record.name, record.levelname) == ("epkit.provider.vitisai", "WARNING")


def test_emulator_checks_what_xir_accepts(cases):
    case = json.loads(json.dumps(next(each for each in cases if each["op"] == "conv2d-fix")))
    case["tensors"]["x"]["shape"][3] += 1
    with pytest.raises(ValueError, match="weights do not fit"):
        program_of(case)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("DPU_ROUND", [-2, -1, 1, 3, 127]),
        ("PY3_ROUND", [-2, -2, 0, 2, 127]),
        ("STD_ROUND", [-3, -2, 1, 3, 127]),
    ],
)
def test_host_rounding(mode, expected):
    numbers = np.float32([-1.25, -0.75, 0.25, 1.25, 900])
    assert quantize(numbers, fix_attributes(1) | {"round_mode": mode}).tolist() == expected


def test_model_that_quark_quantized(amd_data):
    model = (amd_data / "cnn_xint8.onnx").read_bytes()
    session = qdq.emulated(model)
    assert qdq.dpu_partitions(session) == 1
    assert qdq.left_to_others(session) == [
        "QuantizeLinear", "DequantizeLinear", "Softmax", "QuantizeLinear", "DequantizeLinear"
    ]  # fmt: skip

    # The softmax would hide small errors, so look at its input.
    logits = qdq.with_output_before(model, "Softmax")
    session, step = qdq.emulated(logits), qdq.output_step(logits)
    for seed in range(10):
        feeds = {"x": np.random.default_rng(seed).normal(0, 1, (1, 3, 14, 14)).astype(np.float32)}
        qdq.assert_as_on_a_dpu(session, logits, feeds)
        difference = session.run(None, feeds)[0] - qdq.run_onnxruntime(logits, feeds)[0]
        assert abs(difference).max() <= 3 * step


def test_xir_tool_reads_the_export(amd_data, tmp_path):
    qdq.emulated(amd_data / "cnn_xint8.onnx", export_dir=os.fspath(tmp_path))
    (export,) = tmp_path.glob("*.xmodel")
    subprocess.run(["xir", "dump_txt", export, tmp_path / "dump"], check=True)
    text = (tmp_path / "dump").read_text()
    counts = {"conv2d": 3, "depthwise-conv2d": 1, "hard-sigmoid": 1, "avgpool2d": 1, "mul": 1}
    assert {op: text.count(f'op_type: "{op}"') for op in counts} == counts
    assert json.loads((tmp_path / "arch.json").read_text()) == {"fingerprint": "0x101000016010407"}
