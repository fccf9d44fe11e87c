"""Precompiled files, and the hardware branch: AMD's own runner above a stand-in for a DPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import epkit
from epkit.errors import FallbackWarning
from epkit_vitisai._backend import EMULATED_RUNNER
from providers.vitisai.tests import qdq
from providers.vitisai.tests.stand_in_compiler import compile_export
from tests.processes.children import check_exit_under_runs

HERE = Path(__file__).parent
MODEL = qdq.branching_model(4)
FEEDS = qdq.feeds(4, 3, 6, 5)


def precompile(folder, model=MODEL, fingerprint="0x101000016010407"):
    qdq.emulated(model, export_dir=str(folder / "export"))
    (export,) = (folder / "export").glob("*.xmodel")
    (folder / export.name).write_bytes(compile_export(export.read_bytes(), fingerprint))
    return folder / export.name


def build_stand_in_dpu(folder):
    # Debian leaves this header out.
    (folder / "buffer_object_export.hpp").write_text("#define VART_BUFFER_OBJECT_DLLSPEC\n")
    library = folder / "libstand-in-dpu.so"
    needed = ["vart-dpu-controller", "vart-buffer-object", "vart-runner", "xir", "unilog", "glog"]
    command = ["c++", "-std=c++20", "-shared", "-fPIC", "-I", folder, HERE / "stand_in_dpu.cpp"]
    subprocess.run([*command, "-o", library, *(f"-l{name}" for name in needed)], check=True)
    return library


def test_on_a_stand_in_dpu(amd_data, tmp_path, pytestconfig):
    xmodel = precompile(tmp_path).rename(tmp_path / "compiled.xmodel")
    providers = [("vitisai", {"xmodel": str(xmodel)}), "cpu"]
    epkit.compile(MODEL, tmp_path / "model.epkit", providers=providers)
    xmodel.rename(tmp_path / "for_the_device.xmodel")

    environment = os.environ | {
        "LD_PRELOAD": str(build_stand_in_dpu(tmp_path)),
        "EPKIT_VITISAI_DATA": str(amd_data),
        "STAND_IN_DPU_EMULATOR": EMULATED_RUNNER,
        "STAND_IN_DPU_FINGERPRINTS": "0x101000016010407",
        "STAND_IN_DPU_MODEL": str(tmp_path / "for_the_device.xmodel"),
        "COMPILED_FILE": str(tmp_path / "model.epkit"),
    }
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", HERE / "on_stand_in_dpu.py"]
    subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, check=True)


def test_no_device():
    assert "VitisAIExecutionProvider" not in epkit.get_available_providers()
    with pytest.warns(FallbackWarning, match="no real device.*emulate"):
        session = epkit.InferenceSession(MODEL, providers=["VitisAIExecutionProvider", "cpu"])
    assert qdq.dpu_partitions(session) == 0


def test_an_export_says_which_target_it_assumes(tmp_path, caplog):
    qdq.emulated(MODEL)
    qdq.emulated(MODEL, export_dir=str(tmp_path), target="0x101000056010407")
    assert json.loads((tmp_path / "arch.json").read_text()) == {"fingerprint": "0x101000056010407"}
    assert "assumed" not in caplog.text
    qdq.emulated(MODEL, export_dir=str(tmp_path))
    assert "(0x101000016010407) is assumed" in caplog.text


def test_a_run_may_outlive_the_interpreter(tmp_path):
    check_exit_under_runs(qdq.emulated(MODEL), FEEDS, tmp_path)


def test_precompiled_file_or_folder(tmp_path):
    for path in (precompile(tmp_path), tmp_path):
        qdq.assert_as_on_a_dpu(qdq.emulated(MODEL, xmodel=str(path)), MODEL, FEEDS)


def assert_falls_back(xmodel, message):
    with pytest.warns(FallbackWarning, match=message):
        session = qdq.emulated(MODEL, xmodel=str(xmodel))
    session.run(None, FEEDS)
    assert session.last_run.providers == ("cpu",)


def test_precompiled_for_another_dpu(tmp_path):
    xmodel = precompile(tmp_path, fingerprint="0x101000016010200")
    assert_falls_back(xmodel, "compiled for DPUCZDX8G_ISA1_B512")


def test_precompiled_from_other_weights(tmp_path):
    other = onnx.load_from_string(MODEL)
    weights = max(other.graph.initializer, key=lambda each: len(each.raw_data))
    weights.raw_data = weights.raw_data[::-1]
    assert_falls_back(precompile(tmp_path, other.SerializeToString()), "not compiled from this")


def test_damaged_or_missing_xmodel(tmp_path):
    xmodel = precompile(tmp_path)
    xmodel.write_bytes(xmodel.read_bytes()[:-100])
    assert_falls_back(xmodel, "xmodel cannot be used")
    xmodel.write_bytes(b"")
    assert_falls_back(xmodel, "xmodel (has no DPU subgraph|cannot be used)")
    xmodel.unlink()
    assert_falls_back(xmodel, "cannot be read")


def test_without_amd_libraries(monkeypatch):
    monkeypatch.setitem(sys.modules, "epkit_vitisai._native", None)
    with pytest.warns(FallbackWarning, match="apt-get install libvart-dev"):
        qdq.emulated(MODEL)


def test_listing_the_devices_imports_no_compiler():
    program = """
import sys, epkit
print(len(epkit.provider_status("vitisai").devices), "epkit_vitisai._compiler" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "2 False\n"
