"""The tested side. It runs in a child process, so that a crash or a hang can be reported."""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import epkit
from epkit_tools import _terminal
from epkit_tools._process import WorkerDied, WorkerProcess
from epkit_tools._verify.sessions import Outcome, Providers, Values

_START_TIMEOUT = 60.0
_EXIT_TIMEOUT = 10.0


class Died(Exception):
    """The child crashed or hung. `stage` says what it was doing."""

    def __init__(self, stage: str, cause: str) -> None:
        super().__init__(cause)
        self.stage = stage
        self.cause = cause


class Tested:
    """Any method may raise `Died`. The next call then starts another process.

    Args:
        providers: As given to `-p`. Only the child imports them.
        folder: A private one, through which calls and results pass.
        timeout: The seconds that one call may take.

    Attributes:
        first: The provider under test: the first that is listed, or else the first with nodes.
        placement: Of the whole model, once that is loaded.
    """

    def __init__(self, providers: Iterable[str], folder: Path, timeout: float) -> None:
        self._providers = list(providers)
        self._message = folder / "message"
        self._timeout = timeout
        self._worker: WorkerProcess | None = None
        self._implied: Providers = []
        self.first: str | None = None
        self.placement: epkit.Placement | None = None

    def load(self, model: Path, options: epkit.SessionOptions) -> None:
        placement: epkit.Placement = self._call("compiling", "load", model, options)
        self.placement = placement
        self.first = self.first or next(iter(placement.counts), None)

    def run(self, feeds: Values) -> Outcome:
        """Run the whole model."""
        outcome: Outcome = self._call("running", "run", feeds)
        self._implied = list(outcome.options.items())  # A compiled file brings its own list.
        return outcome

    def kernels(self, feeds: Values) -> list[tuple[str, ...]]:
        """The nodes that each kernel of the whole model computes, where providers report that."""
        return list(self._call("profiling", "kernels", feeds))

    def unload(self) -> None:
        self._call("closing", "unload")

    def run_piece(self, model: Path, feeds: Values) -> Outcome:
        outcome: Outcome = self._call("running pieces", "run_piece", model, feeds, self._implied)
        return outcome

    def close(self, timeout: float = _EXIT_TIMEOUT) -> None:
        if self._worker is not None:
            self._worker.stop(timeout)
            self._worker = None

    def _call(self, stage: str, *call: Any) -> Any:
        if self._worker is None:
            self._worker = WorkerProcess("epkit_tools._verify.worker")
            timeout = max(self._timeout, _START_TIMEOUT)
            self.first = self._ask("starting", timeout, "choose", self._providers) or self.first
        return self._ask(stage, self._timeout, *call)

    def _ask(self, stage: str, timeout: float, method: str, *arguments: Any) -> Any:
        assert self._worker is not None
        self._message.write_bytes(pickle.dumps((method, arguments)))
        try:
            reply = self._worker.ask(str(self._message), timeout)
        except WorkerDied as death:
            self.close(0)
            raise Died(stage, str(death)) from None
        except KeyboardInterrupt:
            self.close(0)
            raise
        for message in reply["warnings"]:
            _terminal.warn(message)
        if reply["error"]:
            raise epkit.Error(reply["error"])
        return pickle.loads(self._message.read_bytes())
