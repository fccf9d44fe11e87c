"""Finding Qualcomm's libraries, and the NPU, without loading anything."""

from __future__ import annotations

import importlib.util
import os
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from epkit.sdk import InvalidOption, Unavailable
from epkit_qnn._options import Options

_FILE_NAMES = {"htp": "libQnnHtp.so", "cpu": "libQnnCpu.so"}
_SDK_FOLDERS = {"x86_64": "lib/x86_64-linux-clang", "aarch64": "lib/aarch64-*linux*"}
_NPU_NODES = ("/dev/fastrpc-cdsp", "/dev/fastrpc-cdsp-secure", "/dev/adsprpc-smd")
_REMEDIES = {
    "htp": "run `pip install --no-deps onnxruntime-qnn`, or set QNN_SDK_ROOT or `backend_path`",
    "cpu": "set QNN_SDK_ROOT or `backend_path`; of Qualcomm's wheels only 2.3.0 has this library",
}


@dataclass(frozen=True)
class Library:
    path: Path
    is_htp: bool

    @property
    def release(self) -> str:
        """The QAIRT version, or failing that something that changes whenever the file does."""
        wheel = self.path.with_name("build_and_package_info.py"), r"qnn_version = '([\w.]+)'"
        sdk = self.path.parent.parent.parent / "sdk.yaml", r"(?m)^version: *([\w.]+)"
        for file, pattern in (wheel, sdk):
            if os.path.isfile(file) and (found := re.search(pattern, file.read_text("latin-1"))):
                return found[1]
        status = self.path.stat()
        return f"{status.st_size}-{status.st_mtime_ns}"


def has_simulator() -> bool:
    """Built for x86-64, the HTP library runs graphs in software."""
    return platform.machine() == "x86_64"


def has_npu() -> bool:
    return platform.machine() == "aarch64" and any(map(os.path.exists, _NPU_NODES))


def find_library(options: Options) -> Library | Unavailable:
    kind = _kind(options)
    given = options.backend_path
    if given and os.path.dirname(given):
        if not os.path.isfile(given):
            return Unavailable(f"`backend_path` names no file: {given}", "correct that option")
        return Library(Path(given).resolve(), kind == "htp")
    for folder in _folders():
        if os.path.isfile(folder / _FILE_NAMES[kind]):
            return Library((folder / _FILE_NAMES[kind]).resolve(), kind == "htp")
    if root := os.environ.get("QNN_SDK_ROOT"):
        cause = f"QNN_SDK_ROOT is {root}, which has no {_FILE_NAMES[kind]} for this machine"
        return Unavailable(cause, "correct it, or unset it to use Qualcomm's wheel")
    return Unavailable(f"Qualcomm's {_FILE_NAMES[kind]} was not found", _REMEDIES[kind])


def _kind(options: Options) -> str:
    if not options.backend_path:
        return options.backend or "htp"
    name = os.path.basename(options.backend_path).lower()
    kind = next((kind for kind in _FILE_NAMES if f"qnn{kind}" in name), options.backend)
    if kind is None:
        raise InvalidOption(f"`backend_path` must name {' or '.join(_FILE_NAMES.values())}")
    if options.backend not in (None, kind):
        raise InvalidOption(f"`backend` is {options.backend!r}, but `backend_path` names another")
    return kind


def _folders() -> Iterator[Path]:
    if root := os.environ.get("QNN_SDK_ROOT"):
        yield from sorted(
            Path(root).glob(_SDK_FOLDERS.get(platform.machine(), "lib")), reverse=True
        )
    # Only located: importing Qualcomm's package is not needed, and neither is onnxruntime.
    elif wheel := importlib.util.find_spec("onnxruntime_qnn"):
        yield from map(Path, wheel.submodule_search_locations or ())
