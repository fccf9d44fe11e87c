"""A native program, as core calls it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from epkit.sdk import CompileError, ProfileLevel, RunContext, Span, get_logger
from epkit_cpu import _native

_log = get_logger("cpu")
_KERNELS = ProfileLevel.KERNELS


class CpuExecutable:
    """A compiled partition.

    `save` refers to the model's constants, including those that kernels have packed and no longer
    need. The first run drops it, so that they can be freed.
    """

    __slots__ = (
        "_program",
        "_save",
        "_workspace",
        "append_only_outputs",
        "direct_outputs",
        "in_place_outputs",
    )

    def __init__(
        self,
        program: _native.Program,
        workspace: _native.Workspace,
        save: Callable[[], list[Any]] | None,
    ) -> None:
        self._save = save
        self._program = program
        self._workspace = workspace
        in_place = program.in_place_outputs()
        self.direct_outputs = range(program.output_count())
        self.in_place_outputs = {output: source for output, source, _ in in_place}
        self.append_only_outputs = [output for output, _, append_only in in_place if append_only]

    def __call__(self, inputs: Sequence[Any], context: RunContext, /) -> Sequence[Any]:
        self._save = None
        recorder = functools.partial(_record, context) if context.profiling >= _KERNELS else None
        buffers = context.output_buffers or None
        return self._program.run(
            self._workspace, tuple(inputs), context.cancel_flag, recorder, buffers
        )

    def serialize(self) -> list[Any]:
        if self._save is None:
            raise CompileError("a program can be saved only between compiling and its first run")
        return self._save()

    def close(self) -> None:
        self._save = None
        del self._program


def _record(context: RunContext, spans: list[Span], dropped: int) -> None:
    context.record(*spans)
    if dropped:
        _log.warning("run %d: %d kernel events were past a run's limit", context.run_id, dropped)
