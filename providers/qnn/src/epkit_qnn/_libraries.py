"""Finding Qualcomm's libraries, without loading them."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from epkit.sdk import InvalidOption, Unavailable
from epkit_qnn._hosts import Host, current_host
from epkit_qnn._options import Options

_NAMES = {"htp": "QnnHtp", "cpu": "QnnCpu", "gpu": "QnnGpu", "ir": "QnnIr", "saver": "QnnSaver"}
_REMEDIES = {
    "htp": "run `pip install --no-deps onnxruntime-qnn`, or set QNN_SDK_ROOT or `backend_path`",
    "cpu": "set QNN_SDK_ROOT or `backend_path`; of Qualcomm's wheels only 2.3.0 has this library",
}
_SKEL_PATH = "ADSP_LIBRARY_PATH"


@dataclass(frozen=True)
class Library:
    path: Path
    is_htp: bool
    host: Host

    @property
    def drives_npu(self) -> bool:
        return self.is_htp and not self.host.simulates

    @property
    def release(self) -> str:
        """The QAIRT version, or failing that something that changes whenever the file does."""
        wheel = "build_and_package_info.py", r"qnn_version = '([\w.]+)'"
        sdk = "sdk.yaml", r"(?m)^version: *([\w.]+)"
        for folder, (name, pattern) in (
            (self.path.parent, wheel),
            (self._root, wheel),
            (self._root, sdk),
        ):
            file = folder / name
            if os.path.isfile(file) and (found := re.search(pattern, file.read_text("latin-1"))):
                return found[1]
        status = self.path.stat()
        return f"{status.st_size}-{status.st_mtime_ns}"

    def expose_skels(self) -> None:
        """Let FastRPC find the libraries that run on the NPU. Only this variable can tell it."""
        candidates = (self.path.parent, *sorted(self._root.glob("lib/hexagon-v*/unsigned")))
        ours = [str(folder) for folder in candidates if any(folder.glob("libQnnHtpV*Skel.so"))]
        given = [folder for folder in os.environ.get(_SKEL_PATH, "").split(";") if folder]
        if any(folder not in given for folder in ours):
            folders = (*given, *ours) if given else (*ours, *self.host.dsp_folders)
            os.environ[_SKEL_PATH] = ";".join(dict.fromkeys(folders))

    @property
    def _root(self) -> Path:
        """That of an SDK, or of a wheel with a folder for each processor."""
        return self.path.parent.parent.parent


def find_library(options: Options) -> Library | Unavailable:
    host, kind = current_host(), _kind(options)
    if isinstance(host, Unavailable):
        return host
    if kind not in _REMEDIES:
        cause = f"it drives QNN's HTP and CPU backends, and not {_NAMES[kind]}"
        return Unavailable(cause, "choose one of those, or use the provider `ort`")
    given, name = options.backend_path, host.file_pattern.format(_NAMES[kind])
    if given and os.path.dirname(given):
        if not os.path.isfile(given):
            return Unavailable(f"`backend_path` names no file: {given}", "correct that option")
        return Library(Path(given).resolve(), kind == "htp", host)
    for folder in _folders(host):
        if os.path.isfile(folder / name):
            return Library((folder / name).resolve(), kind == "htp", host)
    if root := os.environ.get("QNN_SDK_ROOT"):
        cause = f"QNN_SDK_ROOT is {root}, which has no {name} for this machine"
        return Unavailable(cause, "correct it, or unset it to use Qualcomm's wheel")
    return Unavailable(f"Qualcomm's {name} was not found", _REMEDIES[kind])


def _kind(options: Options) -> str:
    if not options.backend_path:
        return options.backend or "htp"
    name = os.path.basename(options.backend_path).lower()
    kind = next((kind for kind in _NAMES if f"qnn{kind}" in name), options.backend)
    if kind is None:
        raise InvalidOption("`backend_path` must name Qualcomm's library QnnHtp or QnnCpu")
    if options.backend not in (None, kind):
        raise InvalidOption(f"`backend` is {options.backend!r}, but `backend_path` names another")
    return kind


def _folders(host: Host) -> Iterator[Path]:
    if root := os.environ.get("QNN_SDK_ROOT"):
        yield from sorted(Path(root).glob(host.sdk_folders), reverse=True)
    # Only located: importing Qualcomm's package is not needed, and neither is onnxruntime.
    elif wheel := importlib.util.find_spec("onnxruntime_qnn"):
        for package in wheel.submodule_search_locations or ():
            yield Path(package, host.wheel_folder)
