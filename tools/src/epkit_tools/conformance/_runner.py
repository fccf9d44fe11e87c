"""Running cases on a provider in a child process."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from epkit_tools._errors import UsageError
from epkit_tools._process import WorkerDied, WorkerProcess
from epkit_tools.conformance import _catalog
from epkit_tools.conformance._case import Case
from epkit_tools.conformance._known_failures import KnownFailures
from epkit_tools.conformance._results import Outcome, Report, Result
from epkit_tools.conformance._subjects import subjects_for

_START_TIMEOUT = 300.0
_EXIT_TIMEOUT = 10.0


class Runner:
    """Tests one provider in a child process, so that a crash or a hang costs one case.

    Args:
        provider: An installed provider's name, or the path of a `.py` file with hooks.
        known_failures: By default `known_failures.toml` beside the provider's module, if any.
        timeout: The seconds that one case may take.
        oracle: `"onnxruntime"` compares the suites `fusion` and `graphs` with that too.
        inside_onnxruntime: Run the cases in onnxruntime, with the provider as its plugin.

    Attributes:
        known_failures: The list that is in force, if any.
    """

    def __init__(
        self,
        provider: str | os.PathLike[str],
        options: Mapping[str, object] | None = None,
        *,
        known_failures: str | os.PathLike[str] | None = None,
        timeout: float = 60.0,
        oracle: str | None = None,
        inside_onnxruntime: bool = False,
    ) -> None:
        if oracle not in (None, "onnxruntime"):
            raise UsageError(f"the only oracle beside the kit's own is onnxruntime, not {oracle!r}")
        if oracle and inside_onnxruntime:
            raise UsageError("onnxruntime cannot be both the host and the oracle")
        if not 0 < timeout <= 86_400:
            raise UsageError(f"the timeout must be above 0 s and at most a day, not {timeout}")
        self._provider = os.fspath(provider)
        self._options = dict(options or {})
        self._timeout = timeout
        self._oracle = oracle
        self._inside = inside_onnxruntime
        self._worker: WorkerProcess | None = None
        self._results: dict[str, Result] = {}
        names = [case.name for case in _catalog.cases()]  # This fills the cache for the worker.
        try:
            introduction = self._start()
            path = known_failures or introduction["known_failures"]
            self.known_failures = Path(path) if path else None
            self._known = KnownFailures(self.known_failures, names)
        except BaseException:
            self.close()
            raise
        self._device: str = introduction["device"]

    def run(self, case: Case) -> Result:
        """The result of one case, which is run only once however often it is asked for."""
        if case.name not in self._results:
            result = self._examine(case)
            # The list is about epkit alone, so inside onnxruntime it only excuses failures.
            is_unlisted = self._inside and result.verdict != "failed"
            self._results[case.name] = result if is_unlisted else self._known.judge(result)
        return self._results[case.name]

    def report(self, cases: Iterable[Case] | None = None) -> Report:
        """Run `cases`, by default every suite but `graphs`."""
        chosen = _catalog.cases() if cases is None else cases
        results = {case.name: self.run(case) for case in chosen}
        return Report(self._provider, self._device, list(results.values()))

    def close(self) -> None:
        self._stop(_EXIT_TIMEOUT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _examine(self, case: Case) -> Result:
        subjects = subjects_for(case.name, lambda each: self.run(each).outcome is Outcome.PASSED)
        if self._worker is None:
            self._start()
        assert self._worker is not None
        request = {"case": case.name, "subjects": subjects}
        try:
            reply = self._worker.ask(request, self._timeout * max(1, len(subjects)))
        except WorkerDied as death:
            self._stop()
            return Result(case, Outcome.CRASHED, str(death))
        except BaseException:  # A late reply would be mistaken for the next case's.
            self._stop()
            raise
        if reply["spent"]:
            self._stop()
        return Result(case, Outcome(reply["outcome"]), reply["detail"])

    def _start(self) -> Any:
        # The suite `graphs` fills and empties the compile cache, which must not be the user's.
        # On Windows, a killed worker may hold its files for a moment longer.
        self._cache = tempfile.TemporaryDirectory(prefix="epkit-test-", ignore_cleanup_errors=True)
        variables = {
            "EPKIT_CACHE_DIR": self._cache.name,
            "EPKIT_CACHE_SIZE": "4G",
            "EPKIT_CHECK_PROVIDERS": "0",  # The kit says which of its sessions are checked.
            "ORT_DISABLE_TELEMETRY": "1",
        }
        self._worker = WorkerProcess("epkit_tools.conformance._worker", variables)
        request = {
            "provider": self._provider,
            "options": self._options,
            "oracle": self._oracle,
            "inside": self._inside,
        }
        try:
            reply = self._worker.ask(request, _START_TIMEOUT)
        except WorkerDied as death:
            reply = {"error": f"provider {self._provider!r} cannot be loaded: {death}"}
        if "error" in reply:
            self._stop()
            raise UsageError(reply["error"])
        return reply

    def _stop(self, timeout: float = 0) -> None:
        if self._worker is not None:
            self._worker.stop(timeout)
            self._worker = None
            self._cache.cleanup()
