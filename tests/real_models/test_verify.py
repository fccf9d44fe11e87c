"""`epkit verify` passes the CPU provider on real models, and finds faults planted in it."""

import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks import feeds as generators
from benchmarks.catalog import MODELS
from benchmarks.prepare import prepare
from epkit_tools.cli import main

FUSING = Path(__file__).parents[2] / "tools/tests/fusing.py"
HEALTHY = [
    "minilm",
    "minilm-int8",
    "mobilenetv2",
    "resnet18-int8",
    "resnet50-int8",
    "distilgpt2-int4",
]


@pytest.fixture
def verify(tmp_path, capsys):
    def run(name, feeds, *flags):
        archive = tmp_path / "feeds.npz"
        np.savez(archive, **feeds)
        status = main(
            ["verify", str(prepare(MODELS[name])), f"--inputs={archive}", "--json", *flags]
        )
        return status, json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("trusted", [(), ("--trusted", "ort")], ids=["default", "ort"])
@pytest.mark.parametrize("name", HEALTHY)
def test_every_node_of_the_cpu_provider_agrees(verify, name, trusted):
    status, report = verify(name, MODELS[name].feeds(1), "-p", "cpu", *trusted)
    assert (status, report["divergences"]) == (0, [])
    assert report["compared"]["cpu"] >= 100
    assert [each for each in report["not_compared"] if "folded" not in each["reason"]] == []


@pytest.mark.parametrize(
    ("fault", "operator", "count"), [("drops_mask", "Softmax", 6), ("fixes_epsilon", "Sqrt", 1)]
)
def test_a_wrong_fusion_is_named_amid_quantization_noise(verify, fault, operator, count):
    feeds = generators.sentences(1, 32)
    feeds["attention_mask"][:, 20:] = 0
    status, report = verify("minilm-int8", feeds, "-p", f"{FUSING}:fault={fault}")
    found = report["first_divergence"]
    assert (status, found["op"], len(found["nodes"]), found["when_fused"]) == (1, operator, 2, True)
    assert len(report["divergences"]) >= count
