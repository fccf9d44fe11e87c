"""Tests for a process that has the stand-in DPU preloaded. test_hardware.py starts it."""

import os
import sys
from pathlib import Path

import pytest

import epkit
from epkit.errors import FallbackWarning
from epkit_vitisai._backend import HARDWARE_RUNNER
from epkit_vitisai._fusion import fuse
from epkit_vitisai._native import Model
from epkit_vitisai._targets import find_target
from epkit_vitisai._xmodel import read_ops, write_subgraphs
from providers.vitisai.tests import qdq
from providers.vitisai.tests.golden import KV260_MODEL, check_kv260_pairs

MODEL = qdq.branching_model(4)
FEEDS = qdq.feeds(4, 3, 6, 5)


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Also gives the device its copy of the model."""
    monkeypatch.setenv("STAND_IN_DPU_MODEL", str(tmp_path / "copy"))
    script, stand_in = tmp_path / "vai_c_xir", Path(__file__).with_name("stand_in_compiler.py")
    script.write_text(
        f'#!/bin/sh -e\n"{sys.executable}" "{stand_in}" "$@"\n'
        'cp "$6/$8.xmodel" "$STAND_IN_DPU_MODEL"\n'
    )
    script.chmod(0o755)
    return script


def on_hardware(model, **options):
    return epkit.InferenceSession(model, providers=[("vitisai", options), "cpu"])


def test_model_that_amd_compiled(amd_data, monkeypatch):
    monkeypatch.setenv("STAND_IN_DPU_MODEL", str(amd_data / KV260_MODEL))
    assert check_kv260_pairs(amd_data, HARDWARE_RUNNER) == [3, 3]


def test_compile_run_and_load_from_the_cache(compiler):
    assert "VitisAIExecutionProvider" in epkit.get_available_providers()
    session = on_hardware(MODEL, compiler=str(compiler))
    with session.profile() as profile:
        qdq.assert_as_on_a_dpu(session, MODEL, FEEDS)
    executions = [
        event["args"]["details"] for event in profile.events if event["name"] == "execute"
    ]
    assert [each["batch"] for each in executions] == [3, 1, 3, 1]

    compiler.unlink()
    qdq.assert_as_on_a_dpu(on_hardware(MODEL, compiler=str(compiler)), MODEL, FEEDS)


def test_file_compiled_on_a_machine_without_a_dpu():
    qdq.assert_as_on_a_dpu(epkit.InferenceSession(os.environ["COMPILED_FILE"]), MODEL, FEEDS)


def test_device_with_another_fingerprint():
    with pytest.warns(FallbackWarning, match="fingerprint is 0x101000016010407.*0x101000016010200"):
        session = on_hardware(MODEL, target="DPUCZDX8G_ISA1_B512")
    session.run(None, FEEDS)
    assert session.last_run.providers == ("cpu",)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "was not found"),
        ("echo out of banks; exit 3", r"exit status 3\): out of banks"),
        ("exit 0", "made no model"),
        ('echo garbage > "$6/$8.xmodel"', "xmodel cannot be used"),
        ('cp "$2" "$6"', "not a compiled one"),
    ],
)
def test_bad_compiler(compiler, script, message):
    if script:
        compiler.write_text(f"#!/bin/sh\n{script}\n")
    else:
        compiler.unlink()
    with pytest.warns(FallbackWarning, match=message):
        session = on_hardware(MODEL, compiler=str(compiler))
    session.run(None, FEEDS)
    assert session.last_run.providers == ("cpu",)


def test_xmodel_on_which_the_runner_aborts(tmp_path):
    qdq.emulated(MODEL, export_dir=str(tmp_path))
    (path,) = tmp_path.glob("*.xmodel")
    subgraphs = fuse(read_ops(Model(path.read_bytes())), find_target("DPUCZDX8G_ISA1_B4096"))
    path.write_bytes(write_subgraphs("without machine code", subgraphs))
    with pytest.warns(FallbackWarning, match="xmodel cannot be used"):
        on_hardware(MODEL, xmodel=str(path))
