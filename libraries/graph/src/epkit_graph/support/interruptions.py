"""Letting exceptions from the program's own signal handlers pass through epkit.

Python runs a handler wherever the main thread happens to be. A handler's `TimeoutError`, say, can
therefore come out of a provider or a file read, and be mistaken for a failure of that code. The
functions here recognise such an exception by its traceback, and call it an interruption.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


def reraise_interruption() -> None:
    """Raise the exception being handled, or one that it wraps, if a signal handler raised that.

    Call it first in each `except` block that would hide an exception that it did not expect.
    """
    if threading.current_thread() is not threading.main_thread():
        return
    for error in _chain(sys.exception()):
        if _comes_from_handler(error):
            context = error.__context__
            try:
                raise error
            finally:
                error.__context__ = context  # `raise` replaced it with the wrapping exception.


@contextlib.contextmanager
def ignoring(*kinds: type[Exception]) -> Iterator[None]:
    """Like `contextlib.suppress`, but not for what a signal handler raised."""
    try:
        yield
    except kinds:
        reraise_interruption()


def unwraps_interruptions(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorates a public function, to raise an interruption itself if it has been wrapped."""

    @functools.wraps(function)
    def call(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        try:
            return function(*arguments, **keywords)
        except Exception:
            reraise_interruption()
            raise

    return call


def _chain(latest: BaseException | None) -> Iterator[BaseException]:
    """An exception and those that led to it, but not one that our callers are still handling."""
    if latest is None:
        return
    yield latest
    error, seen = latest, {id(latest)}
    while (earlier := error.__context__ or error.__cause__) is not None and id(earlier) not in seen:
        callers = set(_stack()).difference(_frames(latest))
        if not callers.isdisjoint(_frames(earlier)[:1]):
            return
        seen.add(id(earlier))
        yield (error := earlier)


def _stack() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _frames(error: BaseException) -> list[FrameType]:
    """The traceback's frames, from the one that caught the error to the one that raised it."""
    frames, entry = [], error.__traceback__
    while entry is not None:
        frames.append(entry.tb_frame)
        entry = entry.tb_next
    return frames


def _comes_from_handler(error: BaseException) -> bool:
    """Whether the traceback has an installed handler, or a frame with a handler's arguments.

    Both tests are needed: a handler may have uninstalled itself, or deleted its arguments.
    """
    frames = _frames(error)[1:]
    if not frames:
        return False
    installed = _installed_handlers()
    return any(frame.f_code in installed or _has_handler_arguments(frame) for frame in frames)


def _has_handler_arguments(frame: FrameType) -> bool:
    """A handler is given a signal's number, and the frame that it interrupts."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if rest is not None and isinstance(values.get(rest), tuple):
        arguments += values[rest]
    return frame.f_back is not None and any(
        isinstance(first, int) and second is frame.f_back
        for first, second in itertools.pairwise(arguments)
    )


def _installed_handlers() -> list[CodeType]:
    import signal  # Only an error needs it.

    handlers = map(signal.getsignal, range(1, signal.NSIG))
    return [code for handler in handlers if (code := getattr(handler, "__code__", None))]
