"""A session's side of the event bus: it publishes events, and asks a listener for profiles."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from epkit._events import listeners, rundown
from epkit._events.bus import Subscription, bus
from epkit._events.logs import core_logger
from epkit._events.rundown import publish_and_keep
from epkit.errors import ProfileError, SessionClosed
from epkit.sdk import ProfileLevel, RunContext, Span, events
from epkit_graph.support.concurrency import Lock
from epkit_graph.support.exit import at_exit
from epkit_graph.support.interruptions import ignoring, reraise_interruption
from epkit_graph.support.json_values import to_json_value
from epkit_platform import absolute, after_fork

if TYPE_CHECKING:
    from concurrent.futures import Future

_ids = itertools.count(1)
_open: dict[int, SessionDiagnostics] = {}
_exit_hook_pid = os.getpid()


class SessionDiagnostics:
    """Publishes one session's events, and starts its profiles.

    `describe` and `on_profile` are methods of the session. They are held weakly, and this object
    closes itself when the session is collected.

    Attributes:
        profiling: The highest level that any listener wants. While it is `OFF`, a run only reads
            this attribute, and publishes nothing.
        inputs: The files that the session was made from, which a trace must not overwrite.
    """

    def __init__(
        self,
        *,
        describe: Callable[[], Mapping[str, Any]],
        on_profile: Callable[[ProfileLevel], None],
        profile_prefix: str | os.PathLike[str] = "epkit_profile",
        enable_profiling: bool = False,
    ) -> None:
        self.id = next(_ids)
        self.profiling = ProfileLevel.OFF
        self.profiling_start_ns = 0
        self.inputs: set[str] = set()
        self._describe = weakref.WeakMethod(describe, self._session_collected)
        self._on_profile: weakref.WeakMethod[Callable[[ProfileLevel], None]] | None = None
        self._profile_prefix = os.fspath(profile_prefix)
        self._started: Any = None
        self._unfinished: set[Callable[[], None]] = set()
        self._level_lock = Lock()
        self._started_lock = Lock()
        listeners.start_automatic()
        _close_with_multiprocessing_child()
        _open[self.id] = self
        self._follow_level()
        if enable_profiling:
            try:
                self.start_profiling()
            except BaseException:
                self.close(quiet=True)
                raise
        self._on_profile = weakref.WeakMethod(on_profile)

    def _session_collected(
        self, _: object, exiting: Callable[[], bool] = sys.is_finalizing
    ) -> None:
        # `exiting` is bound early, since globals may be gone when Python collects its last objects.
        if not exiting():
            self.close(quiet=True)

    def ready(self) -> None:
        """The session has been created."""
        rundown.live_sessions[self.id] = self._state
        listeners.announce_opened(self.id)
        self._publish_state("created")

    def changed(self) -> None:
        """The session's providers or placement changed."""
        self._publish_state("changed")

    def close(self, *, quiet: bool = False) -> None:
        """End all profiles. Unless `quiet`, raise if one of them could not be written."""
        if _open.pop(self.id, None) is None:
            return
        self.profiling = ProfileLevel.OFF
        self._finish_late_spans()
        if rundown.live_sessions.pop(self.id, None) is not None:
            bus.publish(events.SessionEnded(session=self.id))
        listeners.announce_closed(self.id, explicit=not quiet)

    @contextlib.contextmanager
    def phase(self, name: str, **details: object) -> Iterator[None]:
        """Time a step of loading or compiling."""
        start_ns = time.perf_counter_ns()
        try:
            yield
        finally:
            if self.profiling:
                bus.publish(
                    events.PhaseFinished(
                        session=self.id,
                        time_ns=start_ns,
                        duration_ns=time.perf_counter_ns() - start_ns,
                        name=name,
                        details=details,
                    )
                )

    def partition(self, context: RunContext, start_ns: int, info: events.PartitionInfo) -> None:
        """An executable has returned. Publish its time, and the spans that it recorded."""
        duration_ns = time.perf_counter_ns() - start_ns
        if context.spans:
            spans, context.spans = context.spans, []
            bus.publish(self._kernels(context, start_ns, info, spans))
        late, context.late_spans = context.late_spans, ()
        for future, finish in late:
            self._unfinished.add(finish)
            waiting = self._kernels(context, start_ns, info, ())  # It takes this thread's id.
            future.add_done_callback(functools.partial(_publish_with_spans, waiting))
        bus.publish(
            events.PartitionFinished(
                session=self.id,
                time_ns=start_ns,
                duration_ns=duration_ns,
                run_id=context.run_id,
                partition=info,
            )
        )

    def copy(
        self, context: RunContext, start_ns: int, value: str, source: str, target: str, size: int
    ) -> None:
        bus.publish(
            events.CopyFinished(
                session=self.id,
                time_ns=start_ns,
                duration_ns=time.perf_counter_ns() - start_ns,
                run_id=context.run_id,
                value=value,
                source=source,
                target=target,
                size=size,
            )
        )

    def run(
        self,
        context: RunContext,
        start_ns: int,
        providers: Iterable[str],
        error: BaseException | None = None,
    ) -> None:
        bus.publish(
            events.RunFinished(
                session=self.id,
                time_ns=start_ns,
                duration_ns=time.perf_counter_ns() - start_ns,
                run_id=context.run_id,
                providers=tuple(providers),
                error=None if error is None else f"{type(error).__name__}: {error}",
            )
        )

    def fallback(self, message: str) -> None:
        publish_and_keep(events.Fallback(session=self.id, message=message))

    def failover(
        self,
        provider: str,
        cause: str,
        *,
        run_id: int | None = None,
        to: Iterable[str] = (),
        lost: bool = False,
    ) -> None:
        publish_and_keep(
            events.Failover(
                session=self.id,
                provider=provider,
                cause=cause,
                run_id=run_id,
                to=tuple(to),
                lost=lost,
            )
        )

    def recovered(self, provider: str) -> None:
        publish_and_keep(events.Recovered(session=self.id, provider=provider))

    def profile(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        level: ProfileLevel = ProfileLevel.KERNELS,
    ) -> Any:
        """Have a listener start a recording, and return its object for it. Several may overlap."""
        if self.id not in _open:
            raise SessionClosed("The session is closed, so it cannot be profiled.")
        _close_with_multiprocessing_child()
        start = listeners.profile_hook()
        started = start(session=self.id, path=path, level=level, inputs=tuple(self.inputs))
        if self.id not in _open:  # Another thread closed the session meanwhile.
            with ignoring(ProfileError):
                started.end()
        return started

    def start_profiling(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        level: ProfileLevel = ProfileLevel.KERNELS,
    ) -> None:
        """Start a recording into `path`, or else into a new file named after the prefix."""
        with self._started_lock:
            if self._started is not None and self.id in _open:
                raise ProfileError(
                    f"The session is already being profiled into {self._started.path!r}. "
                    "Call end_profiling() first, or use profile(), which may overlap."
                )
            listeners.profile_hook()  # If there is none, fail before a file is created.
            self._started = self.profile(path or _new_path(self._profile_prefix), level=level)
            self.profiling_start_ns = self._started.start_ns

    def end_profiling(self) -> str:
        """End what `start_profiling` began. Gives the file's path, or `""` if there is none."""
        with self._started_lock:
            started, self._started = self._started, None
        if started is None:
            return ""
        started.end()
        return started.path or ""

    def _kernels(
        self, context: RunContext, start_ns: int, info: events.PartitionInfo, spans: Sequence[Span]
    ) -> events.KernelsFinished:
        return events.KernelsFinished(
            session=self.id, time_ns=start_ns, run_id=context.run_id, partition=info, spans=spans
        )

    def _finish_late_spans(self) -> None:
        unfinished, self._unfinished = self._unfinished, set()
        for finish in unfinished.copy():
            try:
                finish()
            except Exception as error:  # Profiling never fails the program.
                reraise_interruption()
                core_logger.warning("Session %d has lost kernel times: %s", self.id, error)

    def _state(
        self, reason: Literal["created", "changed", "rundown"] = "rundown"
    ) -> events.SessionState | None:
        describe = self._describe()
        if describe is None or self.id not in rundown.live_sessions:
            return None
        try:
            description = to_json_value(describe())
        except Exception:
            reraise_interruption()
            core_logger.exception("Session %d cannot describe itself.", self.id)
            return None
        return events.SessionState(session=self.id, reason=reason, description=description)

    def _publish_state(self, reason: Literal["created", "changed"]) -> None:
        if bus.subscriptions and (state := self._state(reason)) is not None:
            bus.publish(state)

    def _follow_level(self) -> None:
        with self._level_lock:
            level = ProfileLevel(bus.profile_level(self.id))
            if level == self.profiling or self.id not in _open:
                return
            self.profiling = level
            on_profile = None if self._on_profile is None else self._on_profile()
            if on_profile is None:
                return
            try:
                on_profile(level)
            except Exception as error:
                reraise_interruption()
                core_logger.warning("Session %d cannot change profiling: %s", self.id, error)


def _publish_with_spans(event: events.KernelsFinished, spans: Future[Sequence[Span]]) -> None:
    if spans.result():
        bus.publish(dataclasses.replace(event, spans=spans.result()))


def _new_path(prefix: str) -> str:
    """Name a trace as onnxruntime does, and create the file so that no other session takes it."""
    now = time.time()
    stem = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S', time.localtime(now))}"
    stem += f"_{int(now % 1 * 1000):03}"
    path = f"{stem}.json"
    for attempt in itertools.count(1):
        try:
            with open(absolute(path), "xb"):
                break
        except FileExistsError:
            path = f"{stem}_{attempt}.json"
        except (OSError, ValueError):  # The profile gets the same error, and reports it.
            reraise_interruption()
            break
    return path


def _follow_levels() -> None:
    for session in list(_open.values()):
        session._follow_level()


def _publish_what_is_owed(reader: Subscription) -> None:
    for session in list(_open.values()):
        if reader.covers(session.id) and reader.interest.profile >= ProfileLevel.KERNELS:
            session._finish_late_spans()


def _close_all() -> None:
    for session in list(_open.values()):
        session.close(quiet=True)
    listeners.close_for_exit()


def _close_with_multiprocessing_child() -> None:
    """Complete traces in a forked child of `multiprocessing`, which does not run `atexit` hooks.

    `Finalize` is undocumented, but it is the only hook that such a child runs when it ends.
    """
    global _exit_hook_pid
    if _exit_hook_pid != os.getpid() and "multiprocessing.util" in sys.modules:
        _exit_hook_pid = os.getpid()
        sys.modules["multiprocessing.util"].Finalize(None, _close_all, exitpriority=-1)


def _reset_in_child() -> None:
    for session in list(_open.values()):
        session._started = None
        session._unfinished = set()
    _follow_levels()


bus.watch(_follow_levels)
bus.before_leaving(_publish_what_is_owed)
at_exit(_close_all)
after_fork(_reset_in_child)
