"""Tests for a process that has the stand-in DPU preloaded. test_hardware.py starts it."""

import os
import sys
from pathlib import Path

import pytest

import epkit
from epkit.errors import FallbackWarning
from epkit_vitisai import _board
from epkit_vitisai._backend import HARDWARE_RUNNER
from epkit_vitisai._fusion import fuse
from epkit_vitisai._native import Model
from epkit_vitisai._targets import find_target
from epkit_vitisai._xmodel import read_ops, write_subgraphs
from providers.vitisai.tests import qdq
from providers.vitisai.tests.golden import KV260_MODEL, check_kv260_pairs

KV260_OF_VERSION_3 = "0x101000056010407"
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


@pytest.fixture
def board(monkeypatch):
    """Call it with the fingerprints that the cores are to report."""

    def forget():
        _board._fingerprints_of_cores.cache_clear()
        _board.detected_target.cache_clear()

    def install(fingerprints):
        monkeypatch.setenv("STAND_IN_DPU_FINGERPRINTS", fingerprints)
        forget()

    yield install
    forget()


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


@pytest.mark.parametrize("options", [{}, {"target": "DPUCZDX8G_ISA1_B4096"}])
def test_the_target_is_the_boards(board, compiler, caplog, options):
    board(KV260_OF_VERSION_3)
    qdq.assert_as_on_a_dpu(on_hardware(MODEL, compiler=str(compiler), **options), MODEL, FEEDS)
    assert "assumed" not in caplog.text


@pytest.mark.parametrize("options", [{}, {"target": KV260_OF_VERSION_3}])
def test_a_board_from_the_vivado_flow(board, compiler, caplog, options):
    board("0")
    qdq.assert_as_on_a_dpu(on_hardware(MODEL, compiler=str(compiler), **options), MODEL, FEEDS)
    assert ("assumed" in caplog.text) == (not options)


@pytest.mark.parametrize(
    ("fingerprints", "options", "message"),
    [
        (KV260_OF_VERSION_3, {"target": "DPUCZDX8G_ISA1_B512"}, "010200; leave out the option"),
        (f"{KV260_OF_VERSION_3} 0x101000056010200", {}, "must all be alike"),
        ("0xff00000000000000", {}, "target library does not know"),
    ],
)
def test_a_board_that_cannot_run_the_target(board, fingerprints, options, message):
    board(fingerprints)
    with pytest.warns(FallbackWarning, match=message):
        session = on_hardware(MODEL, **options)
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
