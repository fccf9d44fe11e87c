"""Checking what an executable declares about writing its outputs into buffers.

Each trial takes the place of an ordinary call, and gives outputs that the kit then compares with
the case's right answers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from epkit import sdk
from epkit_tools.conformance._results import Outcome
from epkit_tools.conformance._spy import Observations

_JUNK = 0x5A

Trial: TypeAlias = Callable[[Any, sdk.Partition | None, Sequence[Any], sdk.RunContext], Any]


def buffer_trials(seen: Observations) -> dict[str, Trial]:
    """A trial for each declaration that the session's executables make, by what it checks."""
    tester = _Tester(seen)
    trials: dict[str, Trial] = {
        "direct_outputs": tester.direct,
        "in_place_outputs": tester.in_place,
        "append_only_outputs": tester.repeated,
    }
    return {member: trial for member, trial in trials.items() if member in seen.declared}


class _Tester:
    def __init__(self, seen: Observations) -> None:
        self._seen = seen

    def direct(
        self, executable: Any, _: object, inputs: Sequence[Any], context: sdk.RunContext
    ) -> Any:
        usual = executable(inputs, context)
        buffers = {
            output: self._like(usual[output], junk=True)
            for output in getattr(executable, "direct_outputs", ())
            if _is_numeric_tensor(usual[output])
        }
        return self._call(executable, inputs, context, buffers)

    def in_place(
        self, executable: Any, _: object, inputs: Sequence[Any], context: sdk.RunContext
    ) -> Any:
        outputs = getattr(executable, "in_place_outputs", {})
        return self._in_place(executable, inputs, context, outputs, calls=1)

    def repeated(
        self, executable: Any, _: object, inputs: Sequence[Any], context: sdk.RunContext
    ) -> Any:
        """A second call on the overwritten inputs must give the right answers too."""
        outputs = getattr(executable, "append_only_outputs", ())
        return self._in_place(executable, inputs, context, outputs, calls=2)

    def _in_place(
        self,
        executable: Any,
        given: Sequence[Any],
        context: sdk.RunContext,
        outputs: Iterable[int],
        calls: int,
    ) -> Any:
        inputs, buffers = list(given), {}
        for output in outputs:
            source = executable.in_place_outputs[output]
            if inputs[source] is given[source] and _is_numeric_tensor(given[source]):
                inputs[source] = buffers[output] = self._like(given[source], junk=False)
        return [self._call(executable, inputs, context, buffers) for _ in range(calls)][-1]

    def _call(
        self,
        executable: Any,
        inputs: Sequence[Any],
        context: sdk.RunContext,
        buffers: dict[int, Any],
    ) -> Any:
        own = sdk.RunContext(context.run_id, context.profiling, context.cancel_flag)
        own.output_buffers = buffers
        results = executable(inputs, own)
        for output, buffer in buffers.items():
            result = results[output]
            fits = (result.dtype, tuple(result.shape)) == (buffer.dtype, tuple(buffer.shape))
            if fits and result is not buffer:
                self._seen.fault(Outcome.WRONG, f"it did not return the buffer for output {output}")
        return results

    def _like(self, tensor: Any, *, junk: bool) -> Any:
        """A new tensor in the same memory, with the same contents or with junk."""
        memory = self._seen.memory
        if isinstance(tensor, np.ndarray | np.generic):
            array, memory = np.array(tensor, order="C"), None
        else:
            assert memory is not None
            array = np.zeros(tensor.shape, tensor.dtype.numpy)
            memory.download(tensor, array)
        if junk:
            array.reshape(-1).view(np.uint8).fill(_JUNK)
        if memory is None:
            return array
        copy = memory.allocate(tensor.dtype, tuple(tensor.shape))
        memory.upload(array, copy)
        return copy


def _is_numeric_tensor(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return not value.dtype.hasobject and value.size > 0
    return isinstance(value, sdk.DeviceTensor) and 0 not in value.shape
