"""`OrtSession`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import epkit
from epkit.errors import InvalidInput
from epkit.sdk import Array
from epkit_onnxruntime._c_api.callbacks import Callback
from epkit_onnxruntime._c_api.logs import session_sink
from epkit_onnxruntime._c_api.options import Options
from epkit_onnxruntime._c_api.values import Described, describe

Feeds = dict[str, Any]


class Session:
    """A session, with what the C API keeps beside it.

    Attributes:
        run: Like `InferenceSession.run`, and that very method unless fallbacks are watched.
    """

    def __init__(
        self, model: str | bytes, options: Options, shared_threads: int, flushes_denormals: bool
    ) -> None:
        settings = options.settings
        if not settings.use_per_session_threads:
            settings = options.copy().settings
            settings.intra_op_num_threads = shared_threads
            if flushes_denormals:
                settings.add_session_config_entry("session.set_denormal_as_zero", "1")
        with contextlib.ExitStack() as held:
            if sink := session_sink(options.log, settings.log_severity_level, settings.logid):
                held.callback(sink.close)
            session = epkit.InferenceSession(model, settings, strict=options.strict)
            self.inner = held.enter_context(session)
            self._bindings = _Binding(session)
            self._watch = options.on_fallback and _FallbackWatch(session, options.on_fallback)
            self.run = self._watch.around(session.run) if self._watch else session.run
            self.close = held.pop_all().close

    def ports(self) -> list[list[tuple[str, Described]]]:
        """The inputs, the outputs and the overridable initializers."""
        inputs, outputs = self.inner._epkit_ports()
        required = [each for each in inputs if not each.has_default]
        optional = [each for each in inputs if each.has_default]
        return [
            [(port.name, describe(port.type)) for port in ports]
            for ports in (required, outputs, optional)
        ]

    def run_into(self, *arguments: Any) -> list[Any]:
        """`run`, and then a buffer or `None` for each output."""
        run = self._bindings.run
        return (self._watch.around(run) if self._watch else run)(*arguments)

    def last_run(self) -> tuple[str, bool]:
        last = self.inner.last_run
        if last is None:
            raise InvalidInput("no run of this session has succeeded on this thread")
        return ",".join(last.providers), bool(last.fallbacks)


class _Binding(threading.local):
    """Kept from run to run, since a decoder gives the same dozens of buffers for every token."""

    def __init__(self, session: epkit.InferenceSession) -> None:
        self._session = session
        self._binding = session.io_binding()
        self._bound: dict[str, Array | None] = {}

    def run(
        self,
        names: list[str],
        feeds: Feeds,
        options: epkit.RunOptions | None,
        buffers: Sequence[Array | None],
    ) -> list[Any]:
        binding, bound = self._binding, self._bound
        if list(bound) != names:
            if len(set(names)) < len(names):
                raise InvalidInput(f"an output is asked for twice, among {names}")
            binding.clear_binding_outputs()
            bound.clear()
        for name, buffer in zip(names, buffers, strict=True):
            if name not in bound or bound[name] is not buffer:
                if buffer is None:
                    binding.bind_output(name)
                else:
                    binding.bind_ortvalue_output(name, epkit.OrtValue(buffer))
                bound[name] = buffer
        try:
            binding._inputs = feeds
            self._session.run_with_iobinding(binding, options)
            return [value._value for value in binding.get_outputs()]
        finally:
            binding._inputs, binding._results = {}, None  # They are the program's to free.


class _FallbackWatch:
    """Tells the program of each fallback and recovery once, on its own thread."""

    def __init__(self, session: epkit.InferenceSession, tell: Callback) -> None:
        self._session, self._tell = session, tell
        self._told: set[tuple[str, str]] = set()
        self._lock = threading.RLock()  # The callback may run the session.
        self._look()

    def around(self, run: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        def watched(*arguments: Any) -> list[Any]:
            try:
                return run(*arguments)
            finally:
                self._look()

        return watched

    def _look(self) -> None:
        last = self._session.last_run
        if not (self._told or self._session.placement.fallbacks or (last and last.fallbacks)):
            return
        with self._lock:
            # A run's own failovers may be over by now, which the placement knows.
            of_shapes = [each for each in last.fallbacks if each.kind != "failover"] if last else []
            now = {
                (each.kind, each.provider): each
                for each in (*self._session.placement.fallbacks, *of_shapes)
            }
            ended = {key for key in self._told - now.keys() if key[0] == "failover"}
            new = [fallback for key, fallback in now.items() if key not in self._told]
            self._told = (self._told - ended) | now.keys()
            for _, provider in sorted(ended):
                self._tell("recovered", provider, f"provider {provider!r} works again")
            for fallback in new:
                self._tell(fallback.kind, fallback.provider, str(fallback))
