"""Qualcomm's libraries as this process has them open, and their logs.

Each is opened once and never closed, because its SoC and its log level are process-wide.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from epkit.sdk import DeviceError, InvalidOption, get_logger
from epkit_qnn import _native
from epkit_qnn._encoding import Encoder
from epkit_qnn._libraries import Library
from epkit_qnn._options import soc_name
from epkit_qnn._program import Operation, Unsupported

_CPU_ID, _HTP_ID = 3, 6
_QNN_ERROR, _QNN_WARNING, _QNN_VERBOSE = 1, 2, 4
# QNN reports errors and warnings for graphs that work, so they are logged as information. What
# really fails becomes an exception or a refusal.
_LEVELS = {_QNN_ERROR: logging.INFO, _QNN_WARNING: logging.INFO}
_DECORATION = re.compile(r"^\s*(<[A-Z]>|\[ *[A-Z]+ *\])?\s*")
_HARMLESS = "GraphHtpSettings option"

_logger = get_logger("qnn")
_lock = threading.Lock()
_opened: dict[Path, Backend] = {}
_opened_in: int | None = None
_log_level = _QNN_ERROR


class Backend:
    def __init__(self, library: Library, soc: int) -> None:
        self.is_htp = library.is_htp
        self.soc = soc
        self.name = "HTP" if library.is_htp else "QNN's CPU backend"
        with qnn_call(lambda cause: DeviceError(f"{library.path}: {cause}")), _stdout_to_stderr():
            backend_id = _HTP_ID if library.is_htp else _CPU_ID
            self.native = _native.Backend(os.fsencode(library.path), backend_id, soc, _log_level)
            _logger.debug("opened %s, build %s", library.path, self.native.build_id())

    @property
    def target(self) -> str:
        """What a context binary is good for. QNN itself refuses one from a newer release."""
        return "HTP" if self.is_htp else "CPU"

    def validate(self, operation: Operation) -> None:
        def refusal(cause: str) -> Unsupported:
            inputs = ", ".join(map(str, operation.inputs))
            return Unsupported(f"{self.name} refuses {operation.type}({inputs}): {cause}")

        encoder = Encoder()
        with qnn_call(refusal):
            if status := self.native.validate(encoder.operation(operation, "op")):
                raise _native.Failure(f"validation returned {status}")


def open_backend(library: Library, soc: int) -> Backend:
    global _opened_in
    if _opened_in not in (None, os.getpid()):
        raise DeviceError("QNN was opened before this process was forked; start it with `spawn`")
    _opened_in = os.getpid()
    with _lock:
        if library.path not in _opened:
            _opened[library.path] = Backend(library, soc)
            _opened[library.path].native.set_log_level(_log_level)
    backend = _opened[library.path]
    if backend.soc != soc:
        wanted, current = (soc_name(each) if each else "none" for each in (soc, backend.soc))
        raise InvalidOption(
            f"option 'soc' is {wanted}, but this process has already chosen {current}, and QNN "
            "allows one choice for each process; use the same, or another process"
        )
    return backend


def set_log_level(level: int) -> None:
    """QNN's errors are always taken, to explain failures with."""
    global _log_level
    if level > logging.INFO:
        _log_level = _QNN_ERROR
    else:
        _log_level = _QNN_WARNING if level > logging.DEBUG else _QNN_VERBOSE
    if _opened_in == os.getpid():
        for backend in list(_opened.values()):
            backend.native.set_log_level(_log_level)


@contextlib.contextmanager
def qnn_call(error: Callable[[str], Exception]) -> Iterator[None]:
    """Pass on what QNN logs meanwhile, and raise its failure as `error`, in QNN's own words."""
    try:
        yield
    except _native.Failure as failure:
        complaints = list(dict.fromkeys(_forward_messages()))[:2]
        raise error("; ".join([str(failure), *complaints])) from None
    _forward_messages()


def _forward_messages() -> list[str]:
    """Returns the errors among them."""
    errors = []
    for level, message in _native.take_messages():
        text = _DECORATION.sub("", message).rstrip()
        _logger.log(_LEVELS.get(level, logging.DEBUG), "%s", text)
        if level == _QNN_ERROR and _HARMLESS not in text:
            errors.append(" ".join(text.split())[:200])
    return errors


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """HTP prints a line when it is opened, which would spoil a program's own output."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):  # Either may be closed.
            original = os.dup(1)
            undo.callback(os.close, original)
            os.dup2(2, 1)
            undo.callback(os.dup2, original, 1)
        yield
