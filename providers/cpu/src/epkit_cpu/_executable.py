"""A native program, as core calls it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from epkit.sdk import ProfileLevel, RunContext, Span, get_logger
from epkit_cpu import _native

_log = get_logger("cpu")
_KERNELS = ProfileLevel.KERNELS
_NO_DETAILS = Span("", 0, 0).details
# Calling Span itself runs Python code, which adds up over hundreds of steps a run.
_new_span = functools.partial(tuple.__new__, Span)


class CpuExecutable:
    __slots__ = ("_program", "_workspace")

    def __init__(self, program: _native.Program, workspace: _native.Workspace) -> None:
        self._program = program
        self._workspace = workspace

    def __call__(self, inputs: Sequence[Any], context: RunContext, /) -> Sequence[Any]:
        recorder = functools.partial(_record, context) if context.profiling >= _KERNELS else None
        return self._program.run(self._workspace, tuple(inputs), context.cancel_flag, recorder)

    def close(self) -> None:
        del self._program


def _record(context: RunContext, records: list[_native.Record], dropped: int) -> None:
    context.record(
        *[
            _new_span((kernel, start, duration, nodes, inputs, outputs, _NO_DETAILS))
            for (kernel, nodes), start, duration, inputs, outputs in records
        ]
    )
    if dropped:
        _log.warning("run %d: %d kernel events were past a run's limit", context.run_id, dropped)
