"""Running a compiled graph."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np

from epkit.sdk import Array, DeviceError, InvalidInput, ProfileLevel, RunContext
from epkit_qnn import _native, _profiling, _storage
from epkit_qnn._backend import qnn_call
from epkit_qnn._interface import Check, Interface, Port, Result
from epkit_qnn._program import FLOAT, INT
from epkit_qnn._session import Session
from epkit_qnn._values import flip_sign

# HTP's float16 has no infinity. It spends that exponent on numbers, and saturates at this one.
_SATURATED = 131008


class QnnExecutable:
    """`graph` is `None` if every result is a constant."""

    def __init__(self, session: Session, graph: _native.Graph | None, interface: Interface) -> None:
        self._session = session
        self._graph = graph
        self._interface = interface

    def __call__(self, inputs: Sequence[Array], context: RunContext, /) -> list[Array]:
        interface = self._interface
        _enforce(interface.input_checks, inputs)
        sources = zip(interface.sources, interface.inputs, strict=True)
        feeds = [_to_device(inputs[position], port) for position, port in sources]
        outputs = [np.empty(port.shape, port.dtype) for port in interface.outputs]
        if self._graph is not None:
            level = self._session.profile_level if context.profiling >= ProfileLevel.KERNELS else 0
            start = time.perf_counter_ns()
            with qnn_call(DeviceError):
                events = self._graph.execute(feeds, outputs, level)
            if events:
                elapsed = time.perf_counter_ns() - start
                context.record(*_profiling.spans_of(events, interface.steps, start, elapsed))
        _enforce(interface.output_checks, outputs)

        constants, used = iter(interface.constants), set()
        results = []
        for result in interface.results:
            if result.source is None:
                results.append(next(constants).astype(result.dtype, order="C"))
                continue
            array = outputs[result.source]
            results.append(self._to_host(array.copy() if result.source in used else array, result))
            used.add(result.source)
        return results

    def serialize(self) -> bytes:
        with qnn_call(DeviceError):
            binary = b"" if self._graph is None else self._graph.binary()
        return _storage.pack(self._session.backend.target, self._interface, binary)

    def close(self) -> None:
        if self._graph is not None:
            with qnn_call(DeviceError):
                self._graph.close()

    def _to_host(self, array: Array, result: Result) -> Array:
        array, dtype = array.reshape(result.shape), np.dtype(result.dtype)
        if array.dtype.kind == "u":
            return flip_sign(array, dtype)
        if array.dtype != FLOAT:
            return array.astype(dtype, copy=False)
        if self._session.backend.is_htp and max(array.max(), -array.min()) >= _SATURATED:
            array[np.floor(np.abs(array)) == _SATURATED] *= np.inf
        with np.errstate(over="ignore"):
            return array.astype(dtype, copy=False)


def _to_device(array: Array, port: Port) -> Array:
    dtype = np.dtype(port.dtype)
    if port.quantization:
        return flip_sign(array, dtype)
    narrow = array.astype(dtype, copy=False)
    if dtype == INT and not np.can_cast(array.dtype, INT) and not np.array_equal(narrow, array):
        raise DeviceError(f"an input of type {array.dtype} does not fit in QNN's int32")
    return narrow


def _enforce(checks: Sequence[Check], arrays: Sequence[Array]) -> None:
    for check in checks:
        array, guard = arrays[check.position], check.guard
        for extreme in (int(array.min()), int(array.max())):
            if guard.low <= extreme <= guard.high:
                continue
            limits = f"the range from {guard.low} to {guard.high}"
            if guard.of_indices:
                raise InvalidInput(f"the index {extreme} is outside {limits}", node=guard.node)
            raise DeviceError(f"an integer left {limits}, in which QNN is exact", node=guard.node)
