"""What is expected of a provider on one graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from epkit.sdk import Array
from epkit_tools.conformance._graphs.bounds import Bounds
from epkit_tools.conformance._graphs.evaluation import STRICT, Evaluation, Standard
from epkit_tools.conformance._graphs.generator import Generated
from epkit_tools.conformance._graphs.graph import EXAMPLES, Tensor


class Expectation:
    """Outputs are counted in the model's order."""

    @np.errstate(all="ignore")
    def __init__(self, name: str, generate: Callable[[], Generated]) -> None:
        self.summary, self.graph, strict = generate()
        self.model: bytes = self.graph.to_onnx(name).SerializeToString()
        self._evaluations = {(example, STRICT): strict[example] for example in range(EXAMPLES)}

    def feeds(self, example: int) -> dict[str, Array]:
        return {tensor.name: values[example].copy() for tensor, values in self.graph.feeds.items()}

    @np.errstate(all="ignore")
    def bounds(self, example: int, output: Tensor, standard: Standard) -> Bounds:
        if (example, standard) not in self._evaluations:
            self._evaluations[example, standard] = Evaluation.of(self.graph, example, standard)
        return self._evaluations[example, standard].output(output)

    @np.errstate(all="ignore")
    def outputs(self, example: int) -> dict[str, Array]:
        """One set of right answers."""
        answers = {}
        for tensor in self.graph.outputs:
            bounds = self.bounds(example, tensor, STRICT)
            answers[tensor.name] = np.asarray(bounds.middle).astype(tensor.dtype)
        return answers

    def mismatch(self, example: int, outputs: Sequence[Any], standard: Standard) -> str | None:
        for tensor, actual in zip(self.graph.outputs, outputs, strict=True):
            if found := self.mismatch_in(example, tensor, actual, standard):
                return found
        return None

    def mismatch_in(
        self, example: int, output: Tensor, actual: Array, standard: Standard
    ) -> str | None:
        # A result that meets the strict standard meets the others too, so skip evaluating those.
        found = _mismatch(actual, output, self.bounds(example, output, STRICT))
        if found and standard != STRICT:
            found = _mismatch(actual, output, self.bounds(example, output, standard))
        return found and f"feeds {example}, output {output.name!r}: {found}"


@np.errstate(all="ignore")
def _mismatch(actual: Array, output: Tensor, bounds: Bounds) -> str | None:
    if (actual.dtype, actual.shape) != (output.dtype, bounds.shape):
        expected = f"{output.dtype}{list(bounds.shape)}"
        return f"expected {expected}, got {actual.dtype}{list(actual.shape)}"
    wrong = np.flatnonzero(~bounds.holds(actual))
    if not wrong.size:
        return None
    worst = int(wrong[np.argmax(np.ravel(np.abs(actual - bounds.middle))[wrong])])
    position = [int(index) for index in np.unravel_index(worst, actual.shape)]
    low, high = (f"{end.flat[worst]:.8g}" for end in (bounds.low, bounds.high))
    expected = low if low == high else f"{low} to {high}"
    return (
        f"{wrong.size} of {actual.size} values are wrong; at {position} "
        f"expected {expected}, got {actual.item(worst):.8g}"
    )
