"""Forcing two runs to interleave inside a provider's Python code.

A trace function pauses a run just after each instruction that may have changed shared state. What
the other run does meanwhile is then the kit's choice, not the scheduler's. A call of native code
counts as one instruction.
"""

from __future__ import annotations

import contextlib
import dis
import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from types import CodeType, FrameType
from typing import Any, TypeAlias

Run: TypeAlias = Callable[[], object]

_Place: TypeAlias = tuple[CodeType, int]

_WRITING = frozenset(
    code
    for name, code in dis.opmap.items()
    if name.startswith(("CALL", "STORE_", "DELETE_", "BINARY_OP")) and "FAST" not in name
)
_NOT_THE_PROVIDERS = {"epkit", "epkit_graph", "epkit_tools", "numpy", *sys.stdlib_module_names}
_VISITS = 2
"""How often an instruction is tried for one purpose, so the time follows the code's size."""
_PATIENCE = 2.0
"""The seconds after which the other run is taken to be waiting for a lock of the provider's."""
_PATIENCE_WITH_LOCKS = 0.02


class Interleaver:
    """Runs pairs of functions on two threads. An exception in either is raised."""

    def __init__(self) -> None:
        self._visits: Counter[tuple[str, _Place]] = Counter()
        self._patience = _PATIENCE

    def interrupt(self, run: Run, intruder: Run, purpose: str) -> None:
        """At each pause of `run`, do all of `intruder`."""
        intrusions: list[Future[object]] = []

        def pause(place: _Place) -> None:
            if self._visits[purpose, place] < _VISITS and (not intrusions or intrusions[-1].done()):
                self._visits[purpose, place] += 1
                intrusions.append(pool.submit(intruder))
                if wait(intrusions[-1:], self._patience).not_done:
                    self._patience = _PATIENCE_WITH_LOCKS

        with ThreadPoolExecutor(1) as pool, _pausing(pause):
            run()
        for intrusion in intrusions:
            intrusion.result()

    def in_step(self, first: Run, second: Run) -> None:
        """At each pause, wait until the other run has come to its own."""
        barrier = threading.Barrier(2, timeout=self._patience)

        def keeping_step(run: Run) -> Counter[tuple[str, _Place]]:
            visits = self._visits.copy()

            def pause(place: _Place) -> None:
                visits["in step", place] += 1
                if visits["in step", place] <= _VISITS:
                    with contextlib.suppress(threading.BrokenBarrierError):
                        barrier.wait()

            try:
                with _pausing(pause):
                    run()
            finally:
                barrier.abort()
            return visits

        with ThreadPoolExecutor(2) as pool:
            self._visits, _ = pool.map(keeping_step, (first, second))


@contextlib.contextmanager
def _pausing(pause: Callable[[_Place], None]) -> Iterator[None]:
    """Call `pause` on this thread after each instruction of the provider's that may write."""

    def enter(frame: FrameType, *_: object) -> Any:
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _NOT_THE_PROVIDERS:
            return None
        frame.f_trace_opcodes = True
        code, previous = frame.f_code, -1

        def follow(frame: FrameType, event: str, _: object) -> Any:
            nonlocal previous
            if event == "opcode":
                if previous >= 0 and code.co_code[previous] in _WRITING:
                    pause((code, previous))
                previous = frame.f_lasti
            return follow

        return follow

    # Python 3.12 reports instructions only if some frame asked for them before tracing began.
    if own := inspect.currentframe():
        own.f_trace_opcodes = True
    usual = sys.gettrace()
    sys.settrace(enter)
    try:
        yield
    finally:
        sys.settrace(usual)
