"""`InferenceSession`."""

from __future__ import annotations

import contextlib
import copy
import os
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from epkit._api import optimized_file
from epkit._api.async_runs import Pool
from epkit._api.binding import IOBinding
from epkit._api.description import describe_session
from epkit._api.node_arg import NodeArg
from epkit._api.options import RunOptions, SessionOptions, checked_copy, context_of
from epkit._api.overridable import overridable
from epkit._api.values import OrtValue
from epkit._artifacts.model_file import as_path_or_bytes
from epkit._events import SessionDiagnostics, core_logger
from epkit._planning.interface import Input, ModelMetadata
from epkit._planning.placement import PartitionTiming, Placement
from epkit._planning.plan import Slot
from epkit._plugins import registry
from epkit._plugins.plugin import suggest
from epkit._plugins.provider import Provider
from epkit._plugins.requests import Providers, Requests, files_named_in, read_requests
from epkit._runtime.bound_outputs import NO_TARGETS, BoundOutputs
from epkit._runtime.engine import Engine
from epkit._runtime.model import open_model
from epkit._runtime.statistics import ProviderStats, RunInfo
from epkit._warnings import warn_user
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
    from epkit._api.bridge import OrtEpAssignedSubgraph
    from epkit.diagnostics import Profile
    from epkit_graph.load.model import ModelSource

_IGNORED_KEYWORDS = ("disabled_optimizers", "read_config_from_model")
_KEYWORDS = ("sess_options", "providers", "provider_options", "strict", "enable_fallback")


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

    # Private names are mangled, since subclasses written for onnxruntime may use any others.
    __has_started = False

    @unwraps_interruptions
    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        strict: bool = False,
        enable_fallback: bool = True,
        **kwargs: Any,
    ) -> None:
        for keyword in kwargs.keys() - _IGNORED_KEYWORDS:
            raise InvalidOption(f"unknown argument {keyword!r}{suggest(keyword, _KEYWORDS)}")
        self.__options = options = checked_copy(sess_options)
        if providers and options._providers:
            warn_user("the argument `providers` replaces those of `sess_options`", UserWarning)
        requests = read_requests(providers or options._providers, provider_options)
        self.__lock = Lock()
        self.__pools: dict[bool, Pool] = {}
        self.__diagnostics = diagnostics = SessionDiagnostics(
            describe=self.__describe,
            on_profile=self.__profile_changed,
            profile_prefix=options.profile_file_prefix,
            enable_profiling=options.enable_profiling,
        )
        with contextlib.ExitStack() as on_error:
            on_error.callback(diagnostics.close, quiet=True)
            self.__context = context_of(
                options, path_or_bytes, diagnostics, strict=strict, fails_over=enable_fallback
            )
            self._model_path = (
                os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
            )
            is_path = self._model_path is not None
            with diagnostics.phase("model_loading_uri" if is_path else "model_loading_array"):
                self.__contents = as_path_or_bytes(path_or_bytes)
                edit = options._weights.edit(options._config, seeded=True)
                self.__model = open_model(
                    path_or_bytes, self.__contents, edit, requests, self.__context
                )
            self.__retire_model = when_collected(self, self.__model.lease.retire)
            on_error.callback(self.__retire_model)
            diagnostics.inputs.update(self.__model.files)
            if options.optimized_model_filepath:
                disabled = kwargs.get("disabled_optimizers") or ()
                optimized_file.write(self.__contents, options, disabled)
            self.__start_engine(requests)
            on_error.pop_all()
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
        if run_options is None:
            cancel_flag = None
        elif type(run_options) is RunOptions and not run_options._config:
            cancel_flag = run_options._cancel_flag
        else:
            return self.__run(output_names, input_feed, run_options)
        engine = self.__engine
        try:
            outputs = engine.fast_path(output_names, input_feed, cancel_flag)
        except DeviceError as error:
            reraise_interruption()
            return self.__run(output_names, input_feed, run_options, failure=(engine, error))
        return self.__run(output_names, input_feed, run_options) if outputs is None else outputs

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Like `run`, but each result stays on the device that computed it."""
        names = self.__model.signature.read_names(output_names)
        with self.__current_engine() as engine:
            results = self.__run_on(engine, names, input_dict_ort_values, run_options, set(names))
            return list(map(OrtValue, results))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if not isinstance(iobinding, IOBinding) or not iobinding._targets:
            raise InvalidInput("run_with_iobinding needs an IOBinding with an output bound")
        names, may_stay, bound = iobinding._outputs()
        with self.__current_engine() as engine:  # Results on a device need their provider open.
            feeds = iobinding._inputs
            iobinding._store(self.__run_on(engine, names, feeds, run_options, may_stay, bound))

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
        feeds, held = copy.copy(input_feed), contextlib.ExitStack()
        engine = held.enter_context(self.__current_engine())

        def work() -> None:
            try:
                with held:
                    results, message = self.__run_on(engine, names, feeds, run_options), ""
            except Exception as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        # A thread is a daemon if its starter is. A daemon's runs must not delay the exit.
        is_daemon = threading.current_thread().daemon
        pool = self.__pools.get(is_daemon) or self.__pools.setdefault(is_daemon, Pool())
        try:
            pool.submit(work)
        except RuntimeError:
            held.close()
            raise

    @overridable
    def placement(self) -> Placement:
        """Where each node runs now, and why."""
        return self.__engine.placement

    def wait_for_placement(self, timeout: float | None = None) -> bool:
        """Wait for the measuring that the policy `"fastest"` starts after the first run.

        Gives whether the placement is final. Before the first run it is not, and nothing waits.
        """
        return self.__engine.wait_for_placement(timeout)

    @unwraps_interruptions
    def time_partitions(self, input_feed: Mapping[str, Any]) -> list[PartitionTiming]:
        """Time each partition alone, with its copies, against the providers after its own."""
        with self.__current_engine() as engine:
            if engine is None:
                raise SessionClosed("the session is closed")
            request = self.__model.signature.read(None, input_feed, engine.adopt)
            return engine.time_partitions(request)

    @overridable
    def last_run(self) -> RunInfo | None:
        """Who served the last successful run on this thread."""
        return self.__context.statistics.last_run()

    @overridable
    def stats(self) -> dict[str, ProviderStats]:
        """Runs, time and failovers by provider, since the session was created."""
        statistics = self.__context.statistics
        names = (
            *(provider.name for provider in self._epkit_providers()),
            *statistics.counters.copy(),
        )
        return {name: statistics.of(name) for name in names}

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg._of(each) for each in self.__model.interface.inputs if not each.has_default]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [NodeArg._of(each) for each in self.__model.interface.inputs if each.has_default]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg._of(slot) for slot in self.__engine.outputs]

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self.__model.interface.metadata)

    def get_session_options(self) -> SessionOptions:
        return checked_copy(self.__options)

    def get_providers(self) -> list[str]:
        """The long names of the providers in use, in order of priority."""
        return list(self.__options_by_long_name())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Each provider's options, as text that `set_providers` takes back."""
        return {
            long_name: {
                name: str(int(value) if isinstance(value, bool) else value)
                for name, value in options.items()
                if value is not None
            }
            for long_name, options in self.__options_by_long_name().items()
        }

    def get_provider_graph_assignment_info(self) -> list[OrtEpAssignedSubgraph]:
        """The partitions of `placement`, in onnxruntime's form. It needs no config entry."""
        from epkit._api.bridge import assigned_subgraphs

        return assigned_subgraphs(self.__engine.placement)

    @unwraps_interruptions
    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Move to other providers. Runs under way are not affected. An error changes nothing."""
        requests = read_requests(providers or self.__options._providers, provider_options)
        with self.__lock:
            retire_previous = self.__retire_engine
            self.__start_engine(requests)
        retire_previous()
        self.__diagnostics.changed()

    def enable_fallback(self) -> None:
        """Redo a run on the next providers when a device fails. This is the default."""
        self.__context.fails_over = True

    def disable_fallback(self) -> None:
        """Raise a device's error, rather than redo the run on the next providers."""
        self.__context.fails_over = False

    def profile(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        level: ProfileLevel = ProfileLevel.KERNELS,
    ) -> Profile:
        """Record into `path`, or else into memory, until the `with` block ends."""
        profile: Profile = self.__diagnostics.profile(path, level=level)
        return profile

    def start_profiling(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        level: ProfileLevel = ProfileLevel.KERNELS,
    ) -> None:
        """Record into `path`, or else into a new file named after `profile_file_prefix`."""
        self.__diagnostics.start_profiling(path, level=level)

    def end_profiling(self) -> str:
        """Finish the file and give its path, or `""` if none was being written."""
        return self.__diagnostics.end_profiling()

    def get_profiling_start_time_ns(self) -> int:
        return self.__diagnostics.profiling_start_ns

    def close(self) -> None:
        """Free the executables, devices and files, as soon as the runs under way have ended."""
        with self.__lock:
            self.__retire_model()
            self.__retire_engine()
            self.__contents = None
        self.__diagnostics.close()

    # With `_model_path`, the private attributes of onnxruntime's sessions, which libraries read.
    _inputs_meta = overridable(get_inputs)
    _outputs_meta = overridable(get_outputs)
    _overridable_initializers = overridable(get_overridable_initializers)
    _model_meta = overridable(get_modelmeta)
    _providers = overridable(get_providers)
    _provider_options = overridable(get_provider_options)
    _sess_options = overridable(get_session_options)
    _sess_options_initial = overridable(get_session_options)
    _profiling_start_time_ns = overridable(get_profiling_start_time_ns)

    @overridable
    def _model_bytes(self) -> bytes | None:
        return self.__contents if isinstance(self.__contents, bytes) else None

    @overridable
    def _sess(self) -> object:
        from epkit._api.bridge import NativeSession

        return NativeSession(self)

    @property
    def _enable_fallback(self) -> bool:
        return self.__context.fails_over

    @_enable_fallback.setter
    def _enable_fallback(self, value: bool) -> None:
        self.__context.fails_over = bool(value)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the session's arguments, so the copy opens the model and its providers anew."""
        if type(self).__getstate__ is not object.__getstate__:
            # A subclass has its own way, since onnxruntime's sessions cannot be pickled.
            return object.__new__, (type(self),), self.__getstate__()
        context, model, engine = self.__context, self.__contents, self.__engine
        if engine.lease.retired and engine is self.__engine:
            raise SessionClosed("the session is closed")
        if model is None:
            raise InvalidModel("to pickle a session of over 2 GiB, create it from the model's path")
        listed = engine.providers.listed.items()
        providers = [(registry.long_name(name), options) for name, options in listed]
        arguments = model, self.__options, providers, context.strict, context.fails_over
        return _reopen, (type(self), *arguments)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        type(self).close(self)  # The instance may have an attribute of that name.

    def __repr__(self) -> str:
        if not self.__has_started:
            return "<InferenceSession>"
        state = "closed" if self.__engine.lease.retired else self.__engine.placement.counts
        return f"<InferenceSession {self.__model.name!r}: {state}>"

    def __run(
        self,
        output_names: Iterable[str] | None,
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        failure: tuple[Engine, DeviceError] | None = None,
    ) -> list[Any]:
        with self.__current_engine() as engine:
            return self.__run_on(engine, output_names, feeds, options, failure=failure)

    @contextlib.contextmanager
    def __current_engine(self) -> Iterator[Engine | None]:
        """The engine that serves now, kept open for the block; `None` if the session is closed."""
        engine = None
        while engine is not self.__engine:  # `set_providers` may replace it at any moment.
            engine = self.__engine
            with engine.lease as is_open:
                if is_open:
                    yield engine
                    return
        yield None

    def __run_on(
        self,
        engine: Engine | None,
        output_names: Iterable[str] | None,
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        may_stay: Container[str] = (),
        bound: BoundOutputs | None = None,
        failure: tuple[Engine, DeviceError] | None = None,
    ) -> list[Any]:
        """Call this within `__current_engine`, with what that gave."""
        if engine is None:
            raise SessionClosed("the session is closed")
        try:
            if options is not None and not isinstance(options, RunOptions):
                raise InvalidOption(f"run_options must be an epkit.RunOptions, not {options!r}")
            request = self.__model.signature.read(output_names, feeds, engine.adopt)
            if may_stay or bound:
                targets = bound.targets(request.inputs, request.positions) if bound else NO_TARGETS
                request = request._replace(may_stay=may_stay, targets=targets)
            error = failure[1] if failure is not None and failure[0] is engine else None
            if options is None:
                return engine.run(request, None, None, error)
            return engine.run(request, options._cancel_flag, options._config.copy(), error)
        except Error:
            reraise_interruption()
            raise
        finally:
            if isinstance(options, RunOptions) and options._shrinks:
                for provider in engine.providers.opened():
                    provider.trim()

    def __options_by_long_name(self) -> dict[str, dict[str, Any]]:
        named = map(self.__engine.providers.options_by_long_name, self._epkit_providers())
        return {name: options for each in named for name, options in each.items()}

    def __start_engine(self, requests: Requests) -> None:
        with self.__diagnostics.phase("session_initialization"):
            engine = Engine(self.__model, requests, self.__context)
        self.__engine, self.__has_started = engine, True
        self.__diagnostics.inputs.update(files_named_in(engine.providers.requests))
        self.__retire_engine = when_collected(self, engine.lease.retire)
        # The level may have changed while the engine started.
        engine.providers.set_profiling(self.__diagnostics.profiling)
        core_logger.info("placed %r: %s", self.__model.name, engine.placement.counts)

    def _epkit_providers(self) -> list[Provider]:
        """The first fallback provider always counts, and a later one only if it has work."""
        engine = self.__engine
        providers = engine.providers
        with engine.lease as is_open:
            if is_open and providers.fallbacks:
                providers.get(providers.fallbacks[0])
        names = {*providers.rivals, *engine.placement.counts}
        return [provider for provider in providers.opened() if provider.name in names]

    def _epkit_ports(self) -> tuple[Sequence[Input], Sequence[Slot]]:
        """The inputs and outputs with their whole types, which a `NodeArg` does not have."""
        return self.__model.interface.inputs, self.__engine.outputs

    def __profile_changed(self, level: ProfileLevel) -> None:
        if self.__has_started:  # Else the first engine is still starting, and will ask.
            with self.__current_engine() as engine:
                if engine is not None:
                    engine.providers.set_profiling(level)

    def __describe(self) -> dict[str, Any]:
        return describe_session(self.__model, self.__engine, self.__options, self.__context)


def _reopen(
    kind: type[InferenceSession],
    model: str | bytes,
    options: SessionOptions,
    providers: Providers,
    strict: bool,
    fails_over: bool,
) -> InferenceSession:
    """Pickles name this function, so its place and its arguments must stay."""
    session = kind.__new__(kind)
    InferenceSession.__init__(
        session, model, options, providers, strict=strict, enable_fallback=fails_over
    )
    return session
