"""All that differs between the systems for which Qualcomm builds its libraries."""

from __future__ import annotations

import ctypes
import importlib
import os
import platform
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass

from epkit.sdk import Unavailable

_DEVICE_NODES = ("/dev/fastrpc-cdsp", "/dev/fastrpc-cdsp-secure", "/dev/adsprpc-smd")
_RPC_LIBRARY = "libcdsprpc.so"
_DRIVER_SERVICE = r"SYSTEM\CurrentControlSet\Services\qcnspmcdm"


def _linux_obstacle() -> Unavailable | None:
    nodes = [node for node in _DEVICE_NODES if os.path.exists(node)]
    if not nodes:
        return Unavailable(
            f"this machine has no Hexagon NPU: there is no {_DEVICE_NODES[0]}",
            "on a Snapdragon, load the fastrpc driver; in a container, pass that device in",
        )
    if not any(os.access(node, os.R_OK) for node in nodes):
        return Unavailable(
            f"this user may not open the NPU's device, {nodes[0]}", "join the group that owns it"
        )
    try:
        ctypes.CDLL(_RPC_LIBRARY)
    except OSError as error:
        return Unavailable(
            f"QNN reaches the NPU through {_RPC_LIBRARY}, which does not load: {error}",
            "install Qualcomm's fastrpc package, and its development package for that file name",
        )
    return None


def _windows_obstacle() -> Unavailable | None:
    """The driver brings its own libcdsprpc.dll, which QNN finds through this service."""
    winreg = importlib.import_module("winreg")
    try:
        winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _DRIVER_SERVICE).Close()
    except OSError:
        return Unavailable(
            "this machine has no Hexagon NPU: the driver qcnspmcdm is not installed",
            "on a Snapdragon, install Qualcomm's Hexagon NPU driver",
        )
    return None


@dataclass(frozen=True)
class Host:
    """Where a system's libraries are, and how it reaches the NPU.

    Attributes:
        file_pattern: Makes a library's file name.
        wheel_folder: Within the package `onnxruntime_qnn`.
        sdk_folders: A pattern, within the SDK.
        obstacle: Says why the NPU cannot be reached. `None` on a PC, where HTP is a simulator.
        dsp_folders: Where the system keeps its own libraries for the DSP.
    """

    file_pattern: str
    wheel_folder: str
    sdk_folders: str
    obstacle: Callable[[], Unavailable | None] | None = None
    dsp_folders: tuple[str, ...] = ()

    @property
    def simulates(self) -> bool:
        return self.obstacle is None


_HOSTS = {
    "linux-x86_64": Host("lib{}.so", "", "lib/x86_64-linux-clang"),
    "linux-aarch64": Host(
        "lib{}.so", "", "lib/aarch64-*linux*", _linux_obstacle, ("/usr/lib/rfsa/adsp", "/dsp")
    ),
    "win-amd64": Host("{}.dll", "libs/amd64", "lib/x86_64-windows-msvc"),
    "win-arm64": Host("{}.dll", "", "lib/aarch64-windows-msvc", _windows_obstacle),
    "win-arm64ec": Host("{}.dll", "libs/arm64ec", "lib/arm64x-windows-msvc", _windows_obstacle),
}


def current_host() -> Host | Unavailable:
    name = sysconfig.get_platform()
    if name == "win-amd64" and platform.machine() == "ARM64":  # An x64 Python on a Snapdragon.
        name = "win-arm64ec"
    return _HOSTS.get(name) or Unavailable(
        f"Qualcomm has no QNN libraries for {name}", "use Linux or Windows, on x86-64 or Arm64"
    )
