"""`InferenceSession`."""

from __future__ import annotations

import copy
import dataclasses
import os
import threading
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from epkit._events import SessionDiagnostics, core_logger
from epkit._planning.placement import Placement
from epkit._plugins import registry
from epkit._plugins.plugin import suggest
from epkit._plugins.provider import Provider
from epkit._plugins.requests import ProviderList, Requests, files_named_in, read_requests
from epkit._session.async_runs import Pool
from epkit._session.binding import IOBinding
from epkit._session.engine import Engine, Shared
from epkit._session.opening import as_path_or_bytes, open_source
from epkit._session.options import RunOptions, SessionOptions, checked_copy, is_strict, store_of
from epkit._session.records import Ledger, ProviderStats, RunInfo
from epkit._session.signature import ModelMetadata, NodeArg
from epkit._session.stored_source import Context
from epkit._session.values import OrtValue
from epkit.errors import (
    DeviceError,
    Error,
    InvalidInput,
    InvalidModel,
    InvalidOption,
    SessionClosed,
)
from epkit.sdk import ProfileLevel
from epkit_graph.support.concurrency import Lock
from epkit_graph.support.interruptions import reraise_interruption, unwraps_interruptions
from epkit_graph.support.lifetime import when_collected

if TYPE_CHECKING:
    from epkit_diagnostics._profile import Profile
    from epkit_graph.load.model import ModelSource

_IGNORED_KEYWORDS = ("disabled_optimizers", "read_config_from_model")
_KEYWORDS = ("sess_options", "providers", "provider_options", "strict", "enable_fallback")

_DESCRIBED_REFUSALS = 20


class InferenceSession:
    """A model, placed on providers and ready to run. Any number of threads may use it at once.

    Args:
        path_or_bytes: A model's path, its bytes, or an `onnx.ModelProto`. A file from
            `epkit.compile` will do too, and brings its own list of providers.
        providers: In order of priority, each a name or a name and its options. The installed
            fallback providers come after them. With no list, epkit chooses.
        provider_options: The options, as a list beside `providers`.
        strict: Raise `FallbackError` wherever there would be a `FallbackWarning`.
        enable_fallback: False raises a device's error rather than redo the run elsewhere.
    """

    @unwraps_interruptions
    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: ProviderList | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        strict: bool = False,
        enable_fallback: bool = True,
        **kwargs: Any,
    ) -> None:
        for keyword in kwargs.keys() - _IGNORED_KEYWORDS:
            raise InvalidOption(f"unknown argument {keyword!r}{suggest(keyword, _KEYWORDS)}")
        options = checked_copy(sess_options)
        requests = read_requests(providers, provider_options)
        strict, store = is_strict(strict, options), store_of(options)
        self._lock = Lock()
        self._pools: dict[bool, Pool] = {}
        self._diagnostics = diagnostics = SessionDiagnostics(
            describe=self._describe,
            on_profile=self._profile_changed,
            profile_prefix=options.profile_file_prefix,
            enable_profiling=options.enable_profiling,
        )
        try:
            # Libraries read this on onnxruntime's sessions.
            self._model_path = (
                os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
            )
            is_path = self._model_path is not None
            with diagnostics.phase("model_loading_uri" if is_path else "model_loading_array"):
                self._model = as_path_or_bytes(path_or_bytes)
                context = Context(options, strict, diagnostics, store)
                source = open_source(path_or_bytes, self._model, requests, context)
            diagnostics.inputs.update(source.files)
            self._shared = Shared(source, options, strict, enable_fallback, Ledger(), diagnostics)
            self._release_source = when_collected(self, source.lease.retire)
            try:
                if options.optimized_model_filepath:
                    from epkit._session.model_copy import write_model_copy  # Slow: it imports onnx.

                    write_model_copy(self._model, options)
                self._start_engine(requests)
            except BaseException:
                self._release_source()
                raise
        except BaseException:
            diagnostics.close(quiet=True)
            raise
        diagnostics.ready()

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Compute the named outputs, or with `None` all of them. The results are the caller's.

        Any inner value may be named too, at the cost of compiling another plan.
        """
        engine = self._engine
        try:
            outputs = engine.shortcut(output_names, input_feed, run_options)
        except DeviceError as error:
            reraise_interruption()
            return self._run(output_names, input_feed, run_options, failure=(engine, error))
        return self._run(output_names, input_feed, run_options) if outputs is None else outputs

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Like `run`, but each result stays on the device that computed it."""
        names = self._shared.source.signature.read_names(output_names)
        return self._run(names, input_dict_ort_values, run_options, may_stay=set(names))

    def io_binding(self) -> IOBinding:
        return IOBinding(self._providers)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if not isinstance(iobinding, IOBinding) or not iobinding._targets:
            raise InvalidInput("run_with_iobinding needs an IOBinding with an output bound")
        names, may_stay = list(iobinding._targets), iobinding._device_outputs()
        iobinding._store(self._run(names, iobinding._inputs, run_options, may_stay=may_stay))

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Queue a run. Its thread then calls `callback(results, user_data, error_message)`.

        The run counts as under way from now on, so `close` and `set_providers` let it end.
        """
        names = list(output_names) if isinstance(output_names, list) else output_names
        feeds, engine = copy.copy(input_feed), self._acquire_engine()

        def work() -> None:
            try:
                results, message = self._run_on(engine, names, feeds, run_options), ""
            except Exception as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        # Threads take after the one that starts them, and a daemon's calls must not delay the exit.
        is_daemon = threading.current_thread().daemon
        pool = self._pools.get(is_daemon) or self._pools.setdefault(is_daemon, Pool())
        try:
            pool.submit(work)
        except RuntimeError:
            if engine is not None:
                engine.lease.release()
            raise

    @property
    def placement(self) -> Placement:
        """Where each node runs now, and why."""
        return self._engine.placement

    @property
    def last_run(self) -> RunInfo | None:
        """Who served the last successful run on this thread."""
        return self._shared.ledger.last_run()

    @property
    def stats(self) -> dict[str, ProviderStats]:
        """Runs, time and failovers by provider, since the session was created."""
        ledger = self._shared.ledger
        names = (*(provider.name for provider in self._providers()), *ledger.tallies.copy())
        return {name: ledger.stats(name) for name in names}

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg._of(check) for check in self._shared.source.signature.required.values()]

    def get_overridable_initializers(self) -> list[NodeArg]:
        checks = self._shared.source.signature.inputs.values()
        return [NodeArg._of(check) for check in checks if check.has_default]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg._of(slot) for slot in self._engine.outputs]

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._shared.source.metadata)

    def get_session_options(self) -> SessionOptions:
        return copy.deepcopy(self._shared.options)

    def get_providers(self) -> list[str]:
        """The long names of the providers in use, in order of priority."""
        return [registry.long_name(provider.name) for provider in self._providers()]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Each provider's options, as text that `set_providers` takes back."""
        return {
            registry.long_name(provider.name): {
                name: str(int(value) if isinstance(value, bool) else value)
                for name, value in provider.option_values().items()
                if value is not None
            }
            for provider in self._providers()
        }

    @unwraps_interruptions
    def set_providers(
        self,
        providers: ProviderList | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Move to other providers. Runs under way end on the old; if this raises, they all stay."""
        requests = read_requests(providers, provider_options)
        with self._lock:
            retire_previous = self._retire_engine
            self._start_engine(requests)
        retire_previous()
        self._diagnostics.changed()

    def enable_fallback(self) -> None:
        """Redo a run on the next providers when a device fails. This is the default."""
        self._shared.fails_over = True

    def disable_fallback(self) -> None:
        """Raise a device's error, rather than redo the run on the next providers."""
        self._shared.fails_over = False

    def profile(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        level: ProfileLevel = ProfileLevel.KERNELS,
    ) -> Profile:
        """Record into `path`, or else into memory, until the `with` block ends."""
        return self._diagnostics.profile(path, level=level)

    def start_profiling(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        level: ProfileLevel = ProfileLevel.KERNELS,
    ) -> None:
        """Record into `path`, or else into a new file named after `profile_file_prefix`."""
        self._diagnostics.start_profiling(path, level=level)

    def end_profiling(self) -> str:
        """Finish the file and give its path, or `""` if none was being written."""
        return self._diagnostics.end_profiling()

    def get_profiling_start_time_ns(self) -> int:
        return self._diagnostics.profiling_start_ns

    def close(self) -> None:
        """Free the executables, devices and files, as soon as the runs under way have ended."""
        with self._lock:
            self._release_source()
            self._retire_engine()
            self._model = None
        self._diagnostics.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A session pickles as its recipe: the copy opens the model and its providers anew."""
        shared, model, engine = self._shared, self._model, self._engine
        if engine.lease.retired and engine is self._engine:
            raise SessionClosed("the session is closed")
        if model is None:
            raise InvalidModel("to pickle a session of over 2 GiB, create it from the model's path")
        providers = list(engine.lineup.requests.items())
        return _reopen, (
            type(self),
            model,
            shared.options,
            providers,
            shared.strict,
            shared.fails_over,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if not hasattr(self, "_engine"):
            return "<InferenceSession>"
        state = "closed" if self._engine.lease.retired else self.placement.counts
        return f"<InferenceSession {self._model_name()!r}: {state}>"

    def _run(
        self,
        output_names: Iterable[str] | None,
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        may_stay: Container[str] | None = None,
        failure: tuple[Engine, DeviceError] | None = None,
    ) -> list[Any]:
        """With `may_stay`, the results are `OrtValue`s, and those named may be on a device."""
        return self._run_on(self._acquire_engine(), output_names, feeds, options, may_stay, failure)

    def _acquire_engine(self) -> Engine | None:
        """The engine that serves now, with its lease held; `None` if the session is closed."""
        engine = self._engine
        while not engine.lease.acquire():
            if self._engine is engine:
                return None
            engine = self._engine
        return engine

    def _run_on(
        self,
        engine: Engine | None,
        output_names: Iterable[str] | None,
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        may_stay: Container[str] | None = None,
        failure: tuple[Engine, DeviceError] | None = None,
    ) -> list[Any]:
        """Takes what `_acquire_engine` gave, and releases it."""
        if engine is None:
            raise SessionClosed("the session is closed")
        try:
            if options is not None and not isinstance(options, RunOptions):
                raise InvalidOption(f"run_options must be an epkit.RunOptions, not {options!r}")
            request = self._shared.source.signature.read(output_names, feeds, engine.adopt)
            error = failure[1] if failure is not None and failure[0] is engine else None
            results = engine.run(request, options, may_stay or (), error)
            return results if may_stay is None else list(map(OrtValue, results))
        except Error:
            reraise_interruption()
            raise
        finally:
            if isinstance(options, RunOptions) and options._shrinks:
                for provider in engine.lineup.opened():
                    provider.trim()
            engine.lease.release()

    def _start_engine(self, requests: Requests) -> None:
        if not self._shared.source.lease.acquire():
            raise SessionClosed("the session is closed")
        with self._diagnostics.phase("session_initialization"):
            engine = Engine(self._shared, self._shared.source.complete(requests))
        self._engine = engine
        self._diagnostics.inputs.update(files_named_in(engine.lineup.requests))
        self._retire_engine = when_collected(self, engine.lease.retire)
        engine.lineup.set_profiling(self._diagnostics.profiling)  # It may have changed meanwhile.
        core_logger.info("placed %r: %s", self._model_name(), engine.placement.counts)

    def _providers(self) -> list[Provider]:
        """The first fallback provider always counts, and a later one only if it has work."""
        engine = self._engine
        lineup = engine.lineup
        if lineup.fallbacks and engine.lease.acquire():
            try:
                lineup.get(lineup.fallbacks[0])
            finally:
                engine.lease.release()
        names = {*lineup.first, *lineup.fallbacks[:1], *engine.placement.counts}
        return [provider for provider in lineup.opened() if provider.name in names]

    def _model_name(self) -> str:
        source = self._shared.source
        return source.metadata.graph_name if source.path is None else source.path

    def _profile_changed(self, level: ProfileLevel) -> None:
        engine: Engine | None = getattr(self, "_engine", None)
        if engine is not None and engine.lease.acquire():
            try:
                engine.lineup.set_profiling(level)
            finally:
                engine.lease.release()

    def _describe(self) -> dict[str, Any]:
        """The session for listeners, who must not make it open a provider or wait for a lock."""
        shared, engine = self._shared, self._engine
        options = {
            each.name.lstrip("_"): getattr(shared.options, each.name)
            for each in dataclasses.fields(shared.options)
        }
        return {
            "model": self._model_name(),
            "options": options | {"strict": shared.strict},
            "providers": [
                {"name": each.name, "options": each.option_values(), "device": each.device.name}
                for each in engine.lineup.opened()
            ],
            "placement": {
                "counts": engine.placement.counts,
                "partitions": len(engine.placement.partitions),
                "fallbacks": list(map(str, engine.placement.fallbacks)),
                "refusals": [
                    {"provider": group.provider, "reason": group.reason, "nodes": len(group.nodes)}
                    for group in engine.placement.refusals[:_DESCRIBED_REFUSALS]
                ],
            },
            "stats": {
                name: dataclasses.asdict(shared.ledger.stats(name))
                for name in shared.ledger.tallies.copy()
            },
        }


def _reopen(
    kind: type[InferenceSession],
    model: str | bytes,
    options: SessionOptions,
    providers: ProviderList,
    strict: bool,
    fails_over: bool,
) -> InferenceSession:
    """Pickles name this function, so its place and its arguments must stay."""
    session = kind.__new__(kind)
    InferenceSession.__init__(
        session, model, options, providers, strict=strict, enable_fallback=fails_over
    )
    return session
