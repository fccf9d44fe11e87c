"""Running a compiled graph."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np

from epkit.sdk import Array, DeviceError, InvalidInput, OutOfRange, ProfileLevel, RunContext
from epkit_qnn import _profiling, _storage
from epkit_qnn._contexts import Context
from epkit_qnn._encoding import as_buffer
from epkit_qnn._floats import BFLOAT16, FLOAT16
from epkit_qnn._interface import Check, Interface, Port, Result
from epkit_qnn._log import forward_messages
from epkit_qnn._program import FLOAT, INT
from epkit_qnn._session import Session
from epkit_qnn._values import flip_sign

# HTP's float16 has no infinity. It spends that exponent on numbers, and saturates at this one.
_SATURATED = 131008


class QnnExecutable:
    """`graph` is `None` if every result is a constant."""

    def __init__(self, session: Session, graph: Context | None, interface: Interface) -> None:
        self._session = session
        self._graph = graph
        self._interface = interface

    def __call__(self, inputs: Sequence[Array], context: RunContext, /) -> list[Array]:
        interface = self._interface
        _enforce(interface.input_checks, inputs)
        for switch in map(inputs.__getitem__, interface.switches):
            if not np.all((switch == 0) | (switch == 1)):
                raise OutOfRange("an input that switches a mask for QNN is neither 0 nor 1")
        feeds = [
            self._to_device(inputs[position], port, position in interface.masks)
            for position, port in zip(interface.sources, interface.inputs, strict=True)
        ]
        outputs = [] if self._graph is None else self._execute(self._graph, feeds, context)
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
        session = self._session
        with session.backend.call(DeviceError):
            binary = memoryview(b"") if self._graph is None else self._graph.binary()
        return _storage.pack(session.backend.target, session.chip, self._interface, binary)

    def close(self) -> None:
        if self._graph is not None:
            self._graph.free()
            forward_messages()

    def _execute(self, compiled: Context, feeds: list[Array], context: RunContext) -> list[Array]:
        session, interface = self._session, self._interface
        is_bfloat16 = [session.floats is BFLOAT16 and x.dtype == FLOAT for x in interface.outputs]
        outputs = [
            np.empty(port.shape, np.uint16 if as_bits else port.dtype)
            for port, as_bits in zip(interface.outputs, is_bfloat16, strict=True)
        ]
        is_profiled = context.profiling >= ProfileLevel.KERNELS or session.event_file is not None
        with session.running(compiled, interface, context.config) as graph:
            start = time.perf_counter_ns()
            events = graph.execute(feeds, outputs, session.profiling if is_profiled else 0)
            elapsed = time.perf_counter_ns() - start
        if events:
            context.record(*_profiling.spans_of(events, interface.steps, start, elapsed))
            if session.event_file is not None:
                session.event_file.write(context.run_id, events, interface.steps)
        return [
            array.view(BFLOAT16.dtype.numpy).astype(FLOAT) if as_bits else array
            for array, as_bits in zip(outputs, is_bfloat16, strict=True)
        ]

    def _to_device(self, array: Array, port: Port, is_mask: bool) -> Array:
        dtype, floats = np.dtype(port.dtype), self._session.floats
        if port.quantization:
            return flip_sign(array, dtype)
        narrow = array.astype(dtype, copy=False)
        if dtype == INT and not np.can_cast(array.dtype, INT) and not np.array_equal(narrow, array):
            raise OutOfRange(f"an input of type {array.dtype} does not fit in QNN's int32")
        if dtype == FLOAT and floats and not floats.holds(narrow):
            hides = is_mask and narrow.max() <= floats.largest
            if (saturated := floats.saturated(narrow) if hides else None) is None:
                cause = f"an input is NaN or beyond {floats.largest:g}, which {floats} cannot hold"
                raise OutOfRange(cause)
            narrow = saturated
        return as_buffer(narrow, floats)

    def _to_host(self, array: Array, result: Result) -> Array:
        array, dtype = array.reshape(result.shape), np.dtype(result.dtype)
        if array.dtype.kind == "u":
            return flip_sign(array, dtype)
        if array.dtype != FLOAT:
            return array.astype(dtype, copy=False)
        if self._session.floats is FLOAT16 and max(array.max(), -array.min()) >= _SATURATED:
            array[np.floor(np.abs(array)) == _SATURATED] *= np.inf
        with np.errstate(over="ignore"):
            return array.astype(dtype, copy=False)


def _enforce(checks: Sequence[Check], arrays: Sequence[Array]) -> None:
    for check in checks:
        guard = check.guard
        if (number := guard.breach(arrays[check.position])) is None:
            continue
        if guard.of_indices:
            raise InvalidInput(f"the index {number} is outside {guard}", node=guard.node)
        raise OutOfRange(f"a number left {guard}, in which QNN is right", node=guard.node)
