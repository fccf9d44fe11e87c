"""Stock onnxruntime with an epkit provider inside: in this process, and in a C program."""

from __future__ import annotations

import importlib
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import epkit_onnxruntime
from epkit.sdk import Array, DataType
from epkit_platform import library_name

ONNXRUNTIME_CPP = Path(__file__).parents[1] / "build/onnxruntime-cpp"
_TIMEOUT = 900


def real_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return importlib.import_module("onnxruntime")


def onnxruntime_library() -> Path:
    """The C library in the wheel of the onnxruntime that Python has."""
    pattern = f"capi/{library_name('onnxruntime')}*"
    (library,) = Path(real_onnxruntime().__file__).parent.glob(pattern)
    return library


def complaints(stderr: str) -> str:
    """On Windows onnxruntime logs in UTF-16, and writes a line if there are no graphics."""
    return stderr.replace("\0", "").replace("Failed to create DXGI factory.\n", "")


def open_inside(
    model: str | bytes, providers: Mapping[str, Mapping[str, str]], options: Any = None
) -> Any:
    """A session on providers that the plugin is registered for. It never retries without them."""
    onnxruntime = real_onnxruntime()
    options = options or onnxruntime.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for name, own in providers.items():
        (device,) = [each for each in onnxruntime.get_ep_devices() if each.ep_name == name]
        options.add_provider_for_devices([device], dict(own))
    return onnxruntime.InferenceSession(model, options, enable_fallback=False)


def groups_of(session: Any) -> list[tuple[str, list[str]]]:
    """onnxruntime's own account: each group's provider, and the operators of its nodes."""
    return [
        (group.ep_name, [node.op_type for node in group.get_nodes()])
        for group in session.get_provider_graph_assignment_info()
    ]


@dataclass(frozen=True)
class Outcome:
    """What the C program printed and wrote."""

    status: int
    stdout: str
    stderr: str
    outputs: list[Array]

    def lines(self, kind: str) -> list[str]:
        lines = self.stdout.splitlines()
        return [line.removeprefix(f"{kind}: ") for line in lines if line.startswith(f"{kind}: ")]

    @property
    def groups(self) -> list[tuple[str, list[str]]]:
        return [(provider, ops) for provider, *ops in map(str.split, self.lines("group"))]


class CHost:
    """plugin_host.c, built in `folder`. It loads the library of the onnxruntime that Python has."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.library = onnxruntime_library()
        if sys.platform == "win32":  # `make test-windows` has cross-compiled it.
            self._program = Path(os.environ["EPKIT_TEST_PROGRAMS"], "plugin_host.exe")
        else:
            self._program = folder / "plugin_host"
            headers = ONNXRUNTIME_CPP / "include/onnxruntime/core/session"
            source = Path(__file__).with_name("plugin_host.c")
            flags = ["-O1", "-Wall", "-Werror", "-pthread", "-ldl"]
            subprocess.run(["cc", f"-I{headers}", source, "-o", self._program, *flags], check=True)

    def run(
        self,
        provider: str,
        model: Path,
        inputs: Sequence[Array],
        task: str = "once",
        options: Mapping[str, str] | None = None,
        library: Path | None = None,
    ) -> Outcome:
        for earlier in self._folder.glob("out*"):
            earlier.unlink()
        for number, array in enumerate(inputs):
            header = np.array([DataType.of(array.dtype), array.ndim, *array.shape], np.int64)
            (self._folder / f"in{number}").write_bytes(header.tobytes() + array.tobytes())
        plugin = epkit_onnxruntime.get_library_path()
        command = [self._program, library or self.library, plugin, provider, model, task]
        command += [f"{key}={value}" for key, value in (options or {}).items()]
        done = subprocess.run(
            list(map(str, command)),
            cwd=self._folder,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT,
            check=False,
        )
        written = sorted(self._folder.glob("out*"), key=lambda path: int(path.name[3:]))
        outputs = list(map(_read_tensor, written))
        return Outcome(done.returncode, done.stdout, complaints(done.stderr), outputs)


def _read_tensor(path: Path) -> Array:
    data = path.read_bytes()
    dtype, rank = np.frombuffer(data, np.int64, 2)
    shape = np.frombuffer(data, np.int64, rank, offset=16)
    return np.frombuffer(data, DataType(dtype).numpy, offset=16 + 8 * rank).reshape(shape)
