"""Running a compiled graph."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from epkit.sdk import Array, DeviceError, InvalidInput, OutOfRange, ProfileLevel, RunContext
from epkit_qnn import _profiling, _storage
from epkit_qnn._contexts import Context
from epkit_qnn._encoding import as_buffer
from epkit_qnn._floats import BFLOAT16, FLOAT16, Floats
from epkit_qnn._interface import Check, Interface, Port, Result
from epkit_qnn._log import forward_messages
from epkit_qnn._program import FLOAT, INT
from epkit_qnn._session import Session
from epkit_qnn._values import flip_sign

# HTP's float16 has no infinity. It spends that exponent on numbers, and saturates at this one.
_SATURATED = 131008
# Stands in for what is out of range in a cache. float16 and bfloat16 both hold it exactly.
_MARKER = 65280.0

_Suspects: TypeAlias = dict[tuple[int, bool], list[Array]]
"""The garbage that may get into a result, by its position and whether it is computed with."""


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
        suspects: _Suspects = {}
        feeds = [
            self._to_device(inputs[position], position, port, suspects)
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
            array = array.copy() if result.source in used else array
            results.append(self._to_host(array, result, interface.restored.get(len(results))))
            used.add(result.source)
        for (position, is_used), garbage in suspects.items():
            self._settle(results[position], np.unique(np.concatenate(garbage)), is_used=is_used)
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

    def _to_device(self, array: Array, position: int, port: Port, suspects: _Suspects) -> Array:
        dtype, floats, interface = np.dtype(port.dtype), self._session.floats, self._interface
        if port.quantization:
            return flip_sign(array, dtype)
        narrow = array.astype(dtype, copy=False)
        if dtype == INT and not np.can_cast(array.dtype, INT) and not np.array_equal(narrow, array):
            raise OutOfRange(f"an input of type {array.dtype} does not fit in QNN's int32")
        if dtype != FLOAT or floats is None or floats.holds(narrow):
            return as_buffer(narrow, floats)
        if position in interface.caches:
            is_held = np.abs(narrow) <= floats.largest
            for result, is_used in interface.caches[position]:
                suspects.setdefault((result, is_used), []).append(narrow[~is_held])
            return as_buffer(np.where(is_held, narrow, _MARKER), floats)
        ceiling = interface.masks.get(position)
        is_mask = ceiling is not None and all(each <= ceiling for each in floats.excess(narrow))
        if not is_mask or (saturated := floats.saturated(narrow)) is None:
            raise _out_of_range(floats)
        return as_buffer(saturated, floats)

    def _settle(self, result: Array, garbage: Array, *, is_used: bool) -> None:
        """Fail if a cache's garbage was used. A NaN or an infinity that only passes is put back."""
        floats, is_marked = self._session.floats, np.isclose(result, _MARKER, rtol=1e-4)
        if floats is None or not is_marked.any():
            return
        is_plain = floats is FLOAT16 and garbage.size == 1 and not np.isfinite(garbage[0])
        if is_used or not is_plain:
            raise _out_of_range(floats)
        result[is_marked] = garbage[0]

    def _to_host(self, array: Array, result: Result, mask: float | None) -> Array:
        array, dtype = array.reshape(result.shape), np.dtype(result.dtype)
        if array.dtype.kind == "u":
            return flip_sign(array, dtype)
        if array.dtype != FLOAT:
            return array.astype(dtype, copy=False)
        floats = self._session.floats
        if floats and mask is not None:
            saturated = np.float32(math.copysign(floats.largest, mask)).astype(floats.dtype.numpy)
            array = np.where(np.isclose(array, float(saturated), rtol=1e-4), mask, array)
        if floats is FLOAT16 and max(array.max(), -array.min()) >= _SATURATED:
            array[np.floor(np.abs(array)) == _SATURATED] *= np.inf
        with np.errstate(over="ignore"):
            return array.astype(dtype, copy=False)


def _out_of_range(floats: Floats) -> OutOfRange:
    return OutOfRange(f"an input is NaN or beyond {floats.largest:g}, which {floats} cannot hold")


def _enforce(checks: Sequence[Check], arrays: Sequence[Array]) -> None:
    for check in checks:
        guard = check.guard
        if (number := guard.breach(arrays[check.position])) is None:
            continue
        if guard.of_indices:
            raise InvalidInput(f"the index {number} is outside {guard}", node=guard.node)
        raise OutOfRange(f"a number left {guard}, in which QNN is right", node=guard.node)
