"""Finding the libraries and the NPU of other systems, in made-up folders."""

import os
import platform
import sys
import sysconfig
import types

import numpy as np
import pytest

import epkit
from epkit_qnn import _hosts, _libraries
from epkit_qnn._options import Options

SYSTEMS = [
    ("linux-x86_64", "x86_64", "libQnnHtp.so", "x86_64-linux-clang/libQnnHtp.so", False),
    ("linux-aarch64", "aarch64", "libQnnHtp.so", "aarch64-oe-linux-gcc11.2/libQnnHtp.so", True),
    ("win-amd64", "AMD64", "libs/amd64/QnnHtp.dll", "x86_64-windows-msvc/QnnHtp.dll", False),
    ("win-amd64", "ARM64", "libs/arm64ec/QnnHtp.dll", "arm64x-windows-msvc/QnnHtp.dll", True),
    ("win-arm64", "ARM64", "QnnHtp.dll", "aarch64-windows-msvc/QnnHtp.dll", True),
]


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def be_on(tmp_path, monkeypatch):
    """Gives a system's name. The wheel and the SDK have the files of all systems."""
    for _, _, in_wheel, in_sdk, _ in SYSTEMS:
        write(tmp_path / "onnxruntime_qnn" / in_wheel)
        write(tmp_path / "sdk" / "lib" / in_sdk)
    write(tmp_path / "onnxruntime_qnn" / "__init__.py")
    write(tmp_path / "onnxruntime_qnn" / "build_and_package_info.py", "qnn_version = '2.98.0'")
    write(tmp_path / "sdk" / "sdk.yaml", "product: QAIRT\nversion: 2.99.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "onnxruntime_qnn", raising=False)
    monkeypatch.delenv("QNN_SDK_ROOT", raising=False)

    def choose(system, machine):
        monkeypatch.setattr(sysconfig, "get_platform", lambda: system)
        monkeypatch.setattr(platform, "machine", lambda: machine)

    return choose


def cause():
    unavailable = epkit.provider_status("qnn").unavailable
    return unavailable and unavailable.cause


@pytest.mark.parametrize(("system", "machine", "in_wheel", "in_sdk", "has_npu"), SYSTEMS)
def test_each_system_gets_its_own_library(
    be_on, tmp_path, monkeypatch, system, machine, in_wheel, in_sdk, has_npu
):
    be_on(system, machine)
    for given in (None, "QnnHtp.dll", "libQnnHtp.so"):
        found = _libraries.find_library(Options(backend_path=given))
        assert found.path == (tmp_path / "onnxruntime_qnn" / in_wheel).resolve()
        assert (found.release, found.drives_npu) == ("2.98.0", has_npu)
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path / "sdk"))
    found = _libraries.find_library(Options())
    assert (found.path, found.release) == ((tmp_path / "sdk/lib" / in_sdk).resolve(), "2.99.0")
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    assert f"has no {os.path.basename(in_wheel)}" in cause()


def test_a_system_without_libraries(be_on):
    be_on("macosx-14.0-arm64", "arm64")
    assert cause() == "Qualcomm has no QNN libraries for macosx-14.0-arm64"


def test_the_sdk_keeps_its_skels_apart(be_on, tmp_path, monkeypatch):
    be_on("win-arm64", "ARM64")
    folders = [tmp_path / "sdk" / "lib" / f"hexagon-v{each}" / "unsigned" for each in (73, 81)]
    for folder in folders:
        write(folder / f"libQnnHtpV{folder.parent.name[-2:]}Skel.so")
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path / "sdk"))
    monkeypatch.setenv("ADSP_LIBRARY_PATH", "")
    _libraries.find_library(Options()).expose_skels()
    assert os.environ["ADSP_LIBRARY_PATH"].split(";") == [str(each.resolve()) for each in folders]


def test_linux_needs_the_device_node_and_the_rpc_library(be_on, tmp_path, monkeypatch):
    be_on("linux-aarch64", "aarch64")
    node, rpc = tmp_path / "fastrpc-cdsp", tmp_path / "libcdsprpc.so"
    monkeypatch.setattr(_hosts, "_DEVICE_NODES", (str(node),))
    monkeypatch.setattr(_hosts, "_RPC_LIBRARY", str(rpc))
    assert f"there is no {node}" in cause()
    node.touch()
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda path, mode: False)
        assert "may not open the NPU's device" in cause()
    assert "libcdsprpc.so, which does not load" in cause()
    monkeypatch.setattr(_hosts, "_RPC_LIBRARY", np._core._multiarray_umath.__file__)
    assert cause() is None
    assert not epkit.provider_status("qnn").device.emulated


@pytest.mark.parametrize("system", ["win-arm64", "win-amd64"])
def test_windows_needs_the_npus_driver(be_on, monkeypatch, system):
    services = set()

    def open_key(root, key):
        if key.rpartition("\\")[2] not in services:
            raise FileNotFoundError(key)
        return types.SimpleNamespace(Close=lambda: None)

    be_on(system, "ARM64")
    registry = types.SimpleNamespace(HKEY_LOCAL_MACHINE=0, OpenKey=open_key)
    monkeypatch.setitem(sys.modules, "winreg", registry)
    assert "the driver qcnspmcdm is not installed" in cause()
    services.add("qcnspmcdm")
    assert cause() is None
