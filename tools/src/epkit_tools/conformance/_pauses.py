"""Pausing a thread just after each instruction of a provider's that may change shared state.

A call of native code counts as one instruction.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, TypeAlias

Place: TypeAlias = tuple[CodeType, int]

_WRITING = ("CALL", "STORE_", "DELETE_", "BINARY_OP")
_NOT_THE_PROVIDERS = {"epkit", "epkit_graph", "epkit_tools", "numpy", *sys.stdlib_module_names}
_MONITORING_TOOL = 4  # Python reserves this number for no kind of tool.

_thread = threading.local()


@contextlib.contextmanager
def pausing(pause: Callable[[Place], None]) -> Iterator[None]:
    """Call `pause` at each such place that this thread comes to. Use it within `watching`."""
    _thread.pause = pause
    try:
        yield
    finally:
        _thread.pause = None


def _reach(code: CodeType, offset: int) -> None:
    if pause := getattr(_thread, "pause", None):
        pause((code, offset))


def _places_in(frame: FrameType | None) -> frozenset[int]:
    assert frame is not None
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return frozenset() if package in _NOT_THE_PROVIDERS else _after_writes(frame.f_code)


@functools.cache
def _after_writes(code: CodeType) -> frozenset[int]:
    return frozenset(
        following.offset
        for instruction, following in itertools.pairwise(dis.get_instructions(code))
        if instruction.opname.startswith(_WRITING) and "FAST" not in instruction.opname
    )


# From Python 3.12 on, a trace function misses instructions, and can crash with several threads.
if sys.version_info >= (3, 12):

    @contextlib.contextmanager
    def watching() -> Iterator[None]:
        """Lets the threads that start within the block use `pausing`."""
        monitoring, event = sys.monitoring, sys.monitoring.events.INSTRUCTION

        def follow(code: CodeType, offset: int) -> Any:
            own = inspect.currentframe()
            if offset not in _places_in(own and own.f_back):
                return monitoring.DISABLE
            return _reach(code, offset)

        monitoring.use_tool_id(_MONITORING_TOOL, "epkit test")
        monitoring.register_callback(_MONITORING_TOOL, event, follow)
        monitoring.set_events(_MONITORING_TOOL, event)
        try:
            yield
        finally:
            monitoring.set_events(_MONITORING_TOOL, 0)
            monitoring.free_tool_id(_MONITORING_TOOL)

else:

    @contextlib.contextmanager
    def watching() -> Iterator[None]:
        """Lets the threads that start within the block use `pausing`."""

        def enter(frame: FrameType, *_: object) -> Any:
            places = _places_in(frame) if getattr(_thread, "pause", None) else ()
            if not places:
                return None
            frame.f_trace_opcodes = True

            def follow(frame: FrameType, event: str, _: object) -> Any:
                if event == "opcode" and frame.f_lasti in places:
                    _reach(frame.f_code, frame.f_lasti)
                return follow

            return follow

        usual = threading.gettrace()
        threading.settrace(enter)
        try:
            yield
        finally:
            threading.settrace(usual)
