"""Running one case on a provider inside onnxruntime, in this process."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import epkit
import epkit_onnxruntime
from epkit_tools.conformance._case import Case, Example
from epkit_tools.conformance._examiner import Examiner, declined
from epkit_tools.conformance._graphs.oracle import OnnxRuntime
from epkit_tools.conformance._results import NotPassed, Outcome
from epkit_tools.conformance._spy import Observations, describe


class HostedExaminer:
    """onnxruntime's CPU provider runs what the provider declines. Its own faults fail no case."""

    def __init__(self, examiner: Examiner, options: Mapping[str, object]) -> None:
        self._runtime, self._spy = OnnxRuntime(), examiner.spy
        self._name = f"{examiner.status.name}-in-onnxruntime"
        self._options = {key: str(value) for key, value in options.items()}
        self._options["epkit.check_providers"] = "1"
        epkit.register_provider(self._name, self._spy)
        module, path = self._runtime.module, epkit_onnxruntime.get_library_path()
        module.register_execution_provider_library(self._name, path)
        module.set_default_logger_severity(self._runtime.options(False).log_severity_level)
        self._devices = [each for each in module.get_ep_devices() if each.ep_name == self._name]

    def examine(self, case: Case) -> None:
        """Return if the provider passes `case`, else raise `NotPassed`."""
        if case.suite == "contract":
            raise NotPassed(Outcome.DECLINED, "the contract is checked in epkit alone")
        if any(map(_has_narrow_type, case.examples)):
            raise NotPassed(Outcome.DECLINED, "onnxruntime's Python API lacks one of its types")
        seen = self._spy.seen = Observations()
        alone, failure = False, None
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                session = self._open(case, self._devices)
                groups = session.get_provider_graph_assignment_info()
                alone = all(group.ep_name == self._name for group in groups)
                found = _mismatch(session, case, seen)
                del session, groups  # Closing is tested too.
            alone &= not any(each.category is epkit.FallbackWarning for each in caught)
            failure = NotPassed(Outcome.WRONG, found) if found else None
        except Exception as error:
            alone, failure = False, NotPassed(Outcome.CRASHED, describe(error))
        if seen.faults:
            raise seen.faults[0]
        if failure is not None:
            if not (alone and seen.calls) and (own := self._fault_of_onnxruntime(case)):
                raise NotPassed(Outcome.DECLINED, f"onnxruntime fails it by itself: {own}")
            raise failure
        if not seen.calls:
            raise declined(seen, "not claimed")
        if not alone:
            raise declined(seen, "it ran a part, rightly")

    def _open(self, case: Case, devices: Sequence[object]) -> Any:
        options = self._runtime.options(optimize=False)  # It would rewrite what is to be tested.
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if devices:
            options.add_provider_for_devices(devices, self._options)
        return self._runtime.module.InferenceSession(case.model, options, enable_fallback=False)

    def _fault_of_onnxruntime(self, case: Case) -> str | None:
        try:
            return _mismatch(self._open(case, ()), case, Observations())
        except Exception as error:
            return describe(error)


def _has_narrow_type(example: Example) -> bool:
    values = (*example.feeds.values(), *example.outputs.values())
    arrays = (value for value in values if isinstance(value, np.ndarray | np.generic))
    return any(array.dtype.type.__module__ != "numpy" for array in arrays)


def _mismatch(session: Any, case: Case, seen: Observations) -> str | None:
    for example in [*case.examples, *case.examples][: max(2, len(case.examples))]:
        outputs = session.run(None, copy.deepcopy(dict(example.feeds)))
        if found := case.mismatch(example, outputs, seen.precisions):
            return found
    return None
