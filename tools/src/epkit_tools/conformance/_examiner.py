"""Running one case on a provider, in this process."""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import epkit
from epkit.sdk import Device
from epkit_tools._errors import UsageError
from epkit_tools.conformance import _known_failures
from epkit_tools.conformance._buffers import buffer_trials
from epkit_tools.conformance._case import Case, Example
from epkit_tools.conformance._results import NotPassed, Outcome
from epkit_tools.conformance._spy import CachingSpy, Observations, Spy, describe

_CONTROL_FLOW = ("If", "Loop", "Scan")


class Examiner:
    """`provider` is an installed provider's name, or the path of a Python file with hooks."""

    def __init__(self, provider: str, options: Mapping[str, object]) -> None:
        status = epkit.provider_status(provider, options)
        if status.device is None or status.description is None:
            assert status.unavailable is not None
            cause, remedy = status.unavailable.cause, status.unavailable.remedy
            raise UsageError(f"provider {provider!r} cannot be tested: {cause}; {remedy}")
        self.status = status
        self.device = status.device
        self.description = status.description
        self.spy = Spy(status.plugin, status.description)
        self._name = f"{status.name}-under-test"
        self._caching_spy = CachingSpy(status.plugin, status.description)
        self._caching_name = f"{status.name}-with-cache"
        self._options = options
        self._has_reference = "ReferenceExecutionProvider" in epkit.get_all_providers()
        epkit.register_provider(self._name, self.spy)
        epkit.register_provider(self._caching_name, self._caching_spy)

    def close(self) -> None:
        epkit.unregister_provider(self._name)
        epkit.unregister_provider(self._caching_name)

    def known_failures_path(self) -> Path | None:
        """The list that the provider ships, in the folder of its module."""
        plugin = self.status.plugin
        module = plugin if inspect.ismodule(plugin) else inspect.getmodule(plugin)
        path = Path(getattr(module, "__file__", None) or "").parent / _known_failures.FILE_NAME
        return path if path.is_absolute() and path.is_file() else None

    def is_spent(self) -> bool:
        """Whether the device was lost, so that the next case needs a new process."""
        return bool(self.spy.seen.faults) and not all(
            epkit.provider_status(name, self._options).usable
            for name in (self._name, self._caching_name)
        )

    def examine(self, case: Case, seen: Observations | None = None) -> None:
        """Return if the provider passes `case`, else raise `NotPassed`."""
        seen = seen or Observations()
        alone = True
        with self.session(case, seen) as session:
            # A second run shows whether outputs are reused.
            for example in [*case.examples, *case.examples][: max(2, len(case.examples))]:
                self.check(session, case, example)
                alone &= self.served_alone(session)
            if seen.around_call is None:
                self.check_buffers(session, case, seen)
        if not seen.calls:
            raise declined(seen, "there was nothing for it to run")
        if not alone:
            raise declined(seen, "it ran a part, rightly")
        compiled = {node.op for node in seen.compiled}
        if case.operator in _CONTROL_FLOW and case.operator not in compiled:
            raise declined(seen, f"core drove the {case.operator}")

    def check(self, session: epkit.InferenceSession, case: Case, example: Example) -> None:
        outputs = session.run(None, copy.deepcopy(dict(example.feeds)))
        if found := case.mismatch(example, outputs, self.spy.seen.precisions):
            raise NotPassed(Outcome.WRONG if self.spy.seen.calls else Outcome.DECLINED, found)

    def check_buffers(
        self, session: epkit.InferenceSession, case: Case, seen: Observations
    ) -> None:
        for member, trial in buffer_trials(seen).items():
            seen.around_call = trial
            try:
                self.check(session, case, case.examples[0])
            except NotPassed as failure:
                raise NotPassed(failure.outcome, f"{member}: {failure.detail}") from failure

    def session(
        self, case: Case, seen: Observations
    ) -> contextlib.AbstractContextManager[epkit.InferenceSession]:
        return self.open(case.model, seen, helped=case.suite in ("model", "fusion"))

    @contextlib.contextmanager
    def open(
        self,
        model: bytes,
        seen: Observations,
        level: epkit.GraphOptimizationLevel = epkit.GraphOptimizationLevel.ORT_ENABLE_ALL,
        *,
        helped: bool,
    ) -> Iterator[epkit.InferenceSession]:
        """Open a session. Any exception becomes `NotPassed`, for the provider's first fault if any.

        If `helped`, `reference` takes the other nodes, so that partial claims are tested too.
        """
        self.spy.seen = self._caching_spy.seen = seen
        options = epkit.SessionOptions(
            graph_optimization_level=level,
            enable_compile_cache=seen.cached,
            check_providers=seen.checked and not seen.cached,  # It would plan anew.
        )
        providers: list[Any] = [(self._caching_name if seen.cached else self._name, self._options)]
        if helped and self._has_reference:
            providers.append("reference")
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                epkit.InferenceSession(model, options, providers, strict=not helped) as session,
            ):
                yield session
        except Exception as error:
            raise (seen.faults[0] if seen.faults else _outcome_of(error, seen)) from error
        if seen.faults:
            raise seen.faults[0]

    def served_alone(self, session: epkit.InferenceSession) -> bool:
        """Whether no other provider had a part in the session's last run."""
        served = set(session.last_run.providers if session.last_run else ())
        return served in ({self._name}, {self._caching_name})


def device_title(device: Device) -> str:
    return f"{device.name} (emulated)" if device.emulated else device.name


def _outcome_of(error: Exception, seen: Observations) -> NotPassed:
    if isinstance(error, NotPassed):
        return error
    if isinstance(error, epkit.FallbackError | epkit.UnsupportedModel):
        return declined(seen, "not claimed")
    if isinstance(error, epkit.InvalidModel | epkit.InvalidInput) and not seen.calls:
        return NotPassed(Outcome.DECLINED, f"epkit refused the case: {error}")
    if isinstance(error, epkit.ProviderError) and error.__cause__ is None:
        return NotPassed(Outcome.WRONG, error.cause)
    return NotPassed(Outcome.CRASHED, describe(error))


def declined(seen: Observations, what: str) -> NotPassed:
    reasons = dict.fromkeys(itertools.chain(seen.vetoes, *seen.refusals.values()))
    return NotPassed(Outcome.DECLINED, "; ".join([what, *list(reasons)[:4]]))
