"""Qualcomm's libraries as this process has them open.

Each is loaded once and has one device at a time, because its SoC and its log level are
process-wide.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from epkit.sdk import DeviceError, DeviceRestarted, InvalidOption
from epkit_qnn import _native
from epkit_qnn._chips import NO_CHIP, Chip
from epkit_qnn._contexts import RESTARTED, Contexts
from epkit_qnn._libraries import Library
from epkit_qnn._log import explain, forward_messages, logger, qnn_level_for
from epkit_qnn._power import Ballot

_CPU_ID, _HTP_ID = 3, 6

_lock = threading.Lock()
_loaded: dict[Path, _native.Backend] = {}
_opened: dict[Path, Backend] = {}
_opened_in: int | None = None
_log_level = qnn_level_for(logging.WARNING)


class Backend:
    """A library's device, from when it is opened until the NPU restarts.

    Attributes:
        restart: What showed that the NPU has restarted, if it has. All handles are then dead.
    """

    def __init__(self, library: Library, native: _native.Backend, simulated: Chip) -> None:
        self.native = native
        self.is_htp = library.is_htp
        self.drives_npu = library.drives_npu
        self.simulated = simulated
        self.name = "HTP" if library.is_htp else "QNN's CPU backend"
        self.restart: str | None = None
        self.contexts = Contexts(has_little_room=library.drives_npu)
        with self.call(lambda cause: DeviceError(f"{library.path}: {cause}")):
            native.open(simulated.soc)
            logger.debug("opened %s, build %s", library.path, native.build_id())
            found = native.chips() if library.drives_npu else {0: simulated}
        self.chips = {index: Chip(*pair) for index, pair in found.items()}
        self.ballots = {index: Ballot(native, index, chip) for index, chip in self.chips.items()}

    @property
    def target(self) -> str:
        """What a context binary is good for. QNN itself refuses one from a newer release."""
        return "HTP" if self.is_htp else "CPU"

    @contextlib.contextmanager
    def call(self, error: Callable[[str], Exception]) -> Iterator[None]:
        """Pass on what QNN logs meanwhile, and raise its failure as `error`, or as a restart."""
        if self.restart is not None:
            raise DeviceRestarted(self.restart)
        try:
            yield
        except _native.Failure as failure:
            cause = explain(failure)
            if failure.args[1] in RESTARTED and self.restart is None:
                self.restart = f"the NPU has restarted: {cause}"
            raise (DeviceRestarted(self.restart) if self.restart else error(cause)) from None
        forward_messages()

    def abandon(self) -> None:
        """QNN frees a device only once its contexts are gone, though idle sessions hold some."""
        self.contexts.close()
        for ballot in self.ballots.values():
            ballot.abandon()


def open_backend(library: Library, chip: Chip) -> Backend:
    """`chip` is for the simulator. A real NPU says what it is."""
    global _opened_in
    if _opened_in not in (None, os.getpid()):
        raise DeviceError("QNN was opened before this process was forked; start it with `spawn`")
    _opened_in = os.getpid()
    simulated = chip if library.is_htp and not library.drives_npu else NO_CHIP
    with _lock:
        backend = _opened.get(library.path)
        if backend is None or backend.restart is not None:
            if backend is not None:
                backend.abandon()
            if library.drives_npu:
                library.expose_skels()
            with _stdout_to_stderr():
                backend = _opened[library.path] = Backend(library, _load(library), simulated)
    if backend.simulated != simulated:
        raise InvalidOption(
            f"option 'soc' is {simulated.name}, but this process has already chosen "
            f"{backend.simulated.name}, and QNN allows one choice for each process; use the same, "
            "or another process"
        )
    return backend


def set_log_level(level: int) -> None:
    global _log_level
    _log_level = qnn_level_for(level)
    if _opened_in == os.getpid():
        for native in list(_loaded.values()):
            native.set_log_level(_log_level)


def _load(library: Library) -> _native.Backend:
    if library.path not in _loaded:
        backend_id = _HTP_ID if library.is_htp else _CPU_ID
        try:
            native = _native.Backend(os.fsencode(library.path), backend_id, _log_level)
        except _native.Failure as failure:
            raise DeviceError(f"{library.path}: {explain(failure)}") from None
        _loaded[library.path] = native
        native.set_log_level(_log_level)  # It may have changed meanwhile.
    return _loaded[library.path]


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
