"""All that a session does to be observable."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

from epkit._events import logs, rundown, workers
from epkit._events.bus import bus
from epkit._events.history import publish_and_keep
from epkit._events.logs import core_logger
from epkit.errors import ProfileError, SessionClosed
from epkit.sdk import ProfileLevel, RunContext, events
from epkit_diagnostics import _channel as channel
from epkit_diagnostics._trace_format import to_json_value
from epkit_graph.support.concurrency import Lock
from epkit_graph.support.interruptions import reraise_interruption

if TYPE_CHECKING:
    from epkit_diagnostics._profile import Profile

_QUIET_CLOSE_PATIENCE = 10.0

last_at_exit: list[Callable[[], None]] = []
"""Called at exit, once every session has published its end."""

_ids = itertools.count(1)
_open: dict[int, SessionDiagnostics] = {}
_exit_hook_pid = os.getpid()


class SessionDiagnostics:
    """One session's events, profiles, and place in the rundown.

    `describe` and `on_profile` are methods of the session. They are held weakly, and this object
    closes itself when the session is collected.

    Attributes:
        profiling: The highest level that anyone wants. While it is `OFF`, reading it is all that
            a run has to do.
        inputs: The files that the session was made from, which no trace may replace.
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
        self._describe = weakref.WeakMethod(describe, lambda _: self.close(quiet=True))
        self._on_profile: weakref.WeakMethod[Callable[[ProfileLevel], None]] | None = None
        self._profile_prefix = os.fspath(profile_prefix)
        self._profiles: list[Profile] = []
        self._started: Profile | None = None
        self._level_lock = Lock()
        self._profiles_lock = Lock()
        if "EPKIT_LISTENERS" in os.environ:
            from epkit._events.listeners import start_from_environment

            start_from_environment()
        _close_with_multiprocessing_child()
        _open[self.id] = self
        self._follow_level()
        if enable_profiling:
            self.start_profiling()
        self._on_profile = weakref.WeakMethod(on_profile)

    def ready(self) -> None:
        """The session has been created."""
        rundown.describers[self.id] = self._state
        channel.follow_sessions()
        self._publish_state("created")

    def changed(self) -> None:
        """The session's providers or placement changed."""
        self._publish_state("changed")

    def close(self, *, quiet: bool = False) -> None:
        """End all profiles. Unless `quiet`, raise if one of them could not be written."""
        if _open.pop(self.id, None) is None:
            return
        self.profiling = ProfileLevel.OFF
        if rundown.describers.pop(self.id, None) is not None:
            bus.publish(events.SessionEnded(session=self.id))
            channel.follow_sessions()
        profiles, self._profiles = self._profiles, []
        for each in profiles:
            each._stop(_QUIET_CLOSE_PATIENCE if quiet else None)
        if not quiet:
            for each in profiles:
                each.end()

    @contextlib.contextmanager
    def phase(self, name: str, **details: object) -> Iterator[None]:
        """Time a step of loading or compiling."""
        start_ns = time.monotonic_ns()
        try:
            yield
        finally:
            if self.profiling:
                bus.publish(
                    events.PhaseFinished(
                        session=self.id,
                        time_ns=start_ns,
                        duration_ns=time.monotonic_ns() - start_ns,
                        name=name,
                        details=details,
                    )
                )

    def partition(self, context: RunContext, start_ns: int, info: events.PartitionInfo) -> None:
        """An executable returned. Takes the spans that it recorded."""
        duration_ns = time.monotonic_ns() - start_ns
        if context.spans:
            spans, context.spans = context.spans, []
            bus.publish(
                events.KernelsFinished(
                    session=self.id,
                    time_ns=start_ns,
                    run_id=context.run_id,
                    partition=info,
                    spans=spans,
                )
            )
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
                duration_ns=time.monotonic_ns() - start_ns,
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
                duration_ns=time.monotonic_ns() - start_ns,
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
    ) -> Profile:
        """Start a recording, into `path` or else into memory. Several may overlap."""
        from epkit_diagnostics._profile import Profile

        if self.id not in _open:
            raise SessionClosed("The session is closed, so it cannot be profiled.")
        _close_with_multiprocessing_child()
        state = self._state()
        started = Profile(
            self.id, path, level, first=[] if state is None else [state], inputs=tuple(self.inputs)
        )
        with self._profiles_lock:
            self._profiles = [*(each for each in self._profiles if not each._ended), started]
        if self.id not in _open:  # Another thread closed the session meanwhile.
            started._stop(None)
        return started

    def start_profiling(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        level: ProfileLevel = ProfileLevel.KERNELS,
    ) -> None:
        """Start a recording into `path`, or else into a new file named after the prefix."""
        with self._profiles_lock:
            if self._started is not None and not self._started._ended:
                raise ProfileError(
                    f"The session is already being profiled into {self._started.path!r}. "
                    "Call end_profiling() first, or use profile(), which may overlap."
                )
            self._started = self.profile(path or _new_path(self._profile_prefix), level=level)
            self.profiling_start_ns = self._started.start_ns

    def end_profiling(self) -> str:
        """End what `start_profiling` began. Gives the file's path, or `""` if there is none."""
        with self._profiles_lock:
            started, self._started = self._started, None
        if started is None:
            return ""
        started.end()
        return started.path or ""

    def _state(
        self, reason: Literal["created", "changed", "rundown"] = "rundown"
    ) -> events.SessionState | None:
        describe = self._describe()
        if describe is None or self.id not in rundown.describers:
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


def _new_path(prefix: str) -> str:
    """Name a trace as onnxruntime does, and reserve the name against other sessions."""
    now = time.time()
    stem = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S', time.localtime(now))}"
    stem += f"_{int(now % 1 * 1000):03}"
    path = f"{stem}.json"
    for attempt in itertools.count(1):
        try:
            with open(path, "x"):
                break
        except FileExistsError:
            path = f"{stem}_{attempt}.json"
        except (OSError, ValueError):  # The profile meets this again, and reports it.
            reraise_interruption()
            break
    return path


def _follow_levels() -> None:
    for session in list(_open.values()):
        session._follow_level()


def _close_all() -> None:
    for session in list(_open.values()):
        session.close(quiet=True)
    channel.close_for_exit()
    for close in last_at_exit:
        close()


def _close_with_multiprocessing_child() -> None:
    """A forked child of `multiprocessing` skips `atexit`, and has exit hooks of its own."""
    global _exit_hook_pid
    if _exit_hook_pid != os.getpid() and "multiprocessing.util" in sys.modules:
        _exit_hook_pid = os.getpid()
        sys.modules["multiprocessing.util"].Finalize(None, _close_all, exitpriority=-1)


def _reset_in_child() -> None:
    for session in list(_open.values()):
        session._started = None
    workers.resume_in_child()
    channel.reset_in_child()
    logs.reset_in_child()
    _follow_levels()


bus.watch(_follow_levels)
atexit.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=workers.pause_for_fork,
        after_in_parent=workers.resume_in_parent,
        after_in_child=_reset_in_child,
    )
