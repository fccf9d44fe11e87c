"""Passing cancellation on: epkit's flag is a byte, and onnxruntime's is set by a call."""

from __future__ import annotations

import threading
import time
from typing import Any

from epkit_toolkit import after_fork

_POLL_SECONDS = 0.01
_IDLE_POLLS = 100


class Watcher:
    """Polls the flags of the runs under way, on a thread that ends when there have been none."""

    _is_polling: bool

    def __init__(self) -> None:
        self._reset()
        after_fork(self._reset)

    def watch(self, run_options: Any, flag: bytearray) -> None:
        with self._lock:
            self._flags[run_options] = flag
            self._idle_polls = 0
            if not self._is_polling:
                threading.Thread(target=self._poll, name="epkit-ort-cancel", daemon=True).start()
                self._is_polling = True

    def forget(self, run_options: Any) -> None:
        self._flags.pop(run_options, None)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._flags: dict[Any, bytearray] = {}
        self._idle_polls = 0
        self._is_polling = False

    def _poll(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            with self._lock:
                flags = self._flags.copy()
                self._idle_polls = 0 if flags else self._idle_polls + 1
                if self._idle_polls > _IDLE_POLLS:
                    self._is_polling = False
                    return
            for run_options, flag in flags.items():
                if flag[0]:
                    run_options.terminate = True


watcher = Watcher()
