"""onnxruntime as a second oracle. This module alone imports it, and only when it is asked for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import epkit
from epkit.sdk import Array
from epkit_tools._errors import UsageError
from epkit_tools.conformance._graphs.evaluation import STRICT, permitted
from epkit_tools.conformance._graphs.expectation import Expectation
from epkit_tools.conformance._graphs.graph import EXAMPLES, Tensor
from epkit_tools.conformance._results import NotPassed, Outcome
from epkit_tools.conformance._spy import describe

Answers: TypeAlias = Sequence[Sequence[Array]]
"""The outputs of each example."""

_FATAL_ERRORS_ONLY = 4
# By default its integer sums can saturate, and it quantizes the input of low-bit weights.
_EXACT_MODE = {"session.x64quantprecision": "1", "session.qdq_matmulnbits_accuracy_level": "1"}


def answers_of(session: Any, expectation: Expectation) -> Answers:
    return [session.run(None, expectation.feeds(example)) for example in range(EXAMPLES)]


class OnnxRuntime:
    def __init__(self) -> None:
        try:
            import onnxruntime
        except ImportError as error:
            raise UsageError(f"this needs `pip install onnxruntime`: {error}") from error
        if issubclass(onnxruntime.InferenceSession, epkit.InferenceSession):
            raise UsageError("`onnxruntime` is epkit's stand-in here, and the real one is needed")
        self.module = onnxruntime

    def options(self, optimize: bool) -> Any:
        options = self.module.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = _FATAL_ERRORS_ONLY
        if optimize:
            for entry in _EXACT_MODE.items():
                options.add_session_config_entry(*entry)
        else:
            options.graph_optimization_level = self.module.GraphOptimizationLevel.ORT_DISABLE_ALL
        return options

    def answers(self, expectation: Expectation, optimize: bool) -> Answers:
        options, providers = self.options(optimize), ["CPUExecutionProvider"]
        session = self.module.InferenceSession(
            expectation.model, options, providers, enable_fallback=False
        )
        return answers_of(session, expectation)


class Opinion:
    """onnxruntime's results on one graph.

    They are checked against the same bounds as a provider's. If they fail, the bounds might be at
    fault. So onnxruntime is called wrong only if a second run meets them: onnxruntime without its
    optimiser, or else onnx.reference.

    Attributes:
        note: Empty if onnxruntime is right, else what it gets wrong and which run confirms that.
    """

    def __init__(self, runtime: OnnxRuntime, expectation: Expectation) -> None:
        self._expectation = expectation
        self._answers: Answers = ()
        self.note = ""
        fault = self._hear(functools.partial(runtime.answers, expectation, True))
        if fault is None:
            return
        if self._hear(functools.partial(runtime.answers, expectation, False)) is None:
            witness = "itself without its optimiser"
        elif (dissent := self._hear(functools.partial(_by_reference, expectation))) is None:
            self._answers, witness = (), "onnx.reference"
        else:
            detail = f"nothing confirms the kit's bounds. onnxruntime: {fault}. "
            raise NotPassed(Outcome.WRONG, f"{detail}onnx.reference: {dissent}")
        self.note = f"onnxruntime is wrong, as {witness} shows: {fault}"

    def shortfall(self, answers: Answers) -> str | None:
        """An output on which onnxruntime meets the strict standard, and `answers` do not."""
        for example, (ours, theirs) in enumerate(zip(answers, self._answers, strict=False)):
            for tensor, own, other in zip(
                self._expectation.graph.outputs, ours, theirs, strict=True
            ):
                found = self._strict_mismatch(example, tensor, own)
                if found and not self._strict_mismatch(example, tensor, other):
                    return f"{found}. ONNX allows that, but onnxruntime does as expected"
        return None

    def _strict_mismatch(self, example: int, tensor: Tensor, actual: Array) -> str | None:
        return self._expectation.mismatch_in(example, tensor, actual, STRICT)

    def _hear(self, answer: Callable[[], Answers]) -> str | None:
        """Store a runtime's answers, and return what is wrong with them, if anything."""
        try:
            self._answers = answer()
        except Exception as error:
            return f"it raised {describe(error)}"
        for example, outputs in enumerate(self._answers):
            if found := self._expectation.mismatch(example, outputs, permitted()):
                return found
        return None


def _by_reference(expectation: Expectation) -> Answers:
    options = epkit.SessionOptions(
        graph_optimization_level=epkit.GraphOptimizationLevel.ORT_DISABLE_ALL
    )
    with epkit.InferenceSession(expectation.model, options, ["reference"], strict=True) as session:
        return answers_of(session, expectation)
