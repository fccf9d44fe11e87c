"""A partition that onnxruntime runs."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, NamedTuple

from epkit import sdk
from epkit_ort import _logs, _tensors
from epkit_ort._assignment import Assignment
from epkit_ort._backend import Backend
from epkit_ort._cancellation import watcher
from epkit_ort._errors import running_error
from epkit_ort._model import Model

if TYPE_CHECKING:
    from epkit_ort._profiling import Recording

_KERNELS = sdk.ProfileLevel.KERNELS


class _Session(NamedTuple):
    run: _tensors.Run
    assignment: Assignment
    recording: Recording | None


class Executable:
    """Holds one of onnxruntime's sessions, and replaces it to switch the profiler on or off."""

    def __init__(self, model: Model, backend: Backend) -> None:
        self._model = model
        self._backend = backend
        self._inputs = list(model.inputs)
        self._outputs = list(model.outputs)
        self._lock = threading.Lock()
        self._can_reopen = True
        self._session = self._open(profiling=backend.is_profiling)
        self.runs_on = self._session.assignment.runs_on

    def __call__(self, inputs: Sequence[Any], context: sdk.RunContext, /) -> list[Any]:
        session = self._session
        if session.recording is None and context.profiling < _KERNELS:
            return self._run(session, inputs, context)
        session = self._session_for(profiling=context.profiling >= _KERNELS)
        start_ns = perf_counter_ns()
        try:
            return self._run(session, inputs, context)
        finally:
            if session.recording is not None:
                session.recording.add_run(context, start_ns)

    def serialize(self) -> list[bytes | memoryview]:
        return self._model.to_bytes(self.runs_on)

    def close(self) -> None:
        if self._session.recording is not None:
            self._session.recording.finish()
        del self._session, self._model

    def _run(self, session: _Session, inputs: Sequence[Any], context: sdk.RunContext) -> list[Any]:
        flag, options = context.cancel_flag, _logs.run_options
        if type(flag) is bytearray:  # Any other never changes.
            options = _logs.new_run_options()
            watcher.watch(options, flag)
        try:
            return session.run(self._outputs, dict(zip(self._inputs, inputs, strict=True)), options)
        except Exception as error:
            sdk.reraise_interruption()
            if options.terminate:
                raise sdk.Cancelled("the run was stopped by RunOptions.terminate") from error
            raise running_error(error, session.assignment) from error
        finally:
            if type(flag) is bytearray:
                watcher.forget(options)

    def _session_for(self, *, profiling: bool) -> _Session:
        with self._lock:
            recording = self._session.recording
            if profiling and (recording is None or recording.is_finished):
                self._reopen(profiling=True)
            elif not profiling and recording is not None and not self._backend.is_profiling:
                recording.finish()
                self._session = self._session._replace(recording=None)
                if self._backend.has_profiling_options():
                    self._reopen(profiling=False)
            return self._session

    def _reopen(self, *, profiling: bool) -> None:
        if not self._can_reopen:
            return
        _logs.logger.info(
            "opening a partition again, with profiling %s", "on" if profiling else "off"
        )
        try:
            self._session = self._open(profiling=profiling)
        except (sdk.Error, OSError) as error:  # Profiling never fails an inference.
            sdk.reraise_interruption()
            _logs.logger.warning("onnxruntime's profiler cannot be switched: %s", error)
            self._can_reopen = False

    def _open(self, *, profiling: bool) -> _Session:
        recording = None
        if profiling:
            from epkit_ort._profiling import Recording  # Its imports would slow every start.

            recording = Recording()
        session = self._backend.open(self._model, recording.prefix if recording else None)
        assignment = Assignment(session, self._model.nodes)
        if recording is not None:
            recording.start(session, assignment)
        return _Session(_tensors.runner(session, self._model), assignment, recording)
