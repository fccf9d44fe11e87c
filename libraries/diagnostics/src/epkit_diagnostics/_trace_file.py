"""Writing a trace so that it is always readable, and reading one back."""

from __future__ import annotations

import contextlib
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self, TextIO

from epkit.errors import ProfileError
from epkit_diagnostics._trace_format import HEADER_NAME, TRACE_VERSION, TraceEvent
from epkit_graph.support.files import whole_file
from epkit_graph.support.interruptions import reraise_interruption
from epkit_platform import absolute

_TRAILER = b"\n]\n"
_READ_SIZE = 1 << 20
_MAX_EVENT_SIZE = 16 << 20
_UNFINISHED_TOKEN = r"|t|tr|tru|f|fa|fal|fals|n|nu|nul|-|\.|[eE][+-]?|\\?u[0-9a-fA-F]{0,4}"
"""What the JSON decoder stops at, in text that is valid but truncated."""


class TraceFile:
    """A JSON array with one event a line. Methods raise `ProfileError`.

    Each write overwrites the closing bracket and ends with a new one, so a regular file is valid
    JSON between any two writes. A pipe gets its bracket on `close`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self._length = 0
        with _explained(self.path):
            self._file = open(absolute(path), "wb", buffering=0)  # noqa: SIM115 - see `close`
            self._regular = stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def write(self, events: Iterable[TraceEvent]) -> None:
        """Append events. On failure the earlier ones survive."""
        self.write_lines(list(map(_encode, events)))

    def write_lines(self, lines: Sequence[str]) -> None:
        """Append events that are already encoded, each as one line of JSON."""
        if not lines:
            return
        data = ((",\n" if self._length else "[\n") + ",\n".join(lines)).encode()
        with _explained(self.path):
            if self._regular:
                self._overwrite_trailer(data)
            else:
                self._write_all(data)
        self._length += len(data)

    def close(self) -> None:
        with _explained(self.path), self._file:
            if not self._length:
                self._write_all(b"[" + _TRAILER)
            elif not self._regular:
                self._write_all(_TRAILER)

    def abandon(self) -> None:
        """Close without writing more: after a failure, or in the child of the writing process."""
        with contextlib.suppress(OSError):
            self._file.close()

    def _overwrite_trailer(self, data: bytes) -> None:
        try:
            self._file.seek(self._length)
            self._write_all(data + _TRAILER)
        except OSError:
            with contextlib.suppress(OSError):
                self._file.truncate(self._length)
                if self._length:
                    self._file.seek(self._length)
                    self._write_all(_TRAILER)
            raise

    def _write_all(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]


def save_trace(path: str | os.PathLike[str], events: Iterable[TraceEvent]) -> None:
    """Write a finished trace, which appears whole or not at all."""
    with _explained(path), whole_file(path) as file:
        file.write(("[\n" + ",\n".join(map(_encode, events))).encode() + _TRAILER)


def unwritable(path: str | os.PathLike[str], reason: object) -> ProfileError:
    return ProfileError(f"The trace {os.fspath(path)!r} cannot be written: {reason}.")


def _encode(event: TraceEvent) -> str:
    return json.dumps(event, separators=(",", ":"))


@contextlib.contextmanager
def _explained(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reraise_interruption()
        failure = unwritable(path, getattr(error, "strerror", None) or error)
        failure.errno = getattr(error, "errno", None)
        raise failure from error


def read_trace(path: str | os.PathLike[str]) -> Iterator[TraceEvent]:
    """The events of a trace written by epkit or onnxruntime, read incrementally.

    A file whose writer was killed gives the events that are whole. Other damage is an error.
    """
    try:
        with open(absolute(path), encoding="utf-8-sig") as file:
            for event in _array_items(file):
                _check(event)
                yield event
    except (OSError, ValueError, RecursionError) as error:
        reraise_interruption()
        reason = getattr(error, "strerror", None) or error
        if isinstance(error, RecursionError):
            reason = "it is nested too deeply"
        raise ProfileError(f"The trace {os.fspath(path)!r} cannot be read: {reason}.") from error


def _check(event: Any) -> None:
    if not isinstance(event, dict) or not isinstance(event.get("args", {}), dict):
        raise ValueError("it holds something other than trace events")
    if event.get("name") == HEADER_NAME and event.get("cat") == "Trace":
        version = event.get("args", {}).get("version")
        if version != TRACE_VERSION:
            raise ValueError(f"it has version {version!r}, and this epkit reads {TRACE_VERSION}")


def _array_items(file: TextIO) -> Iterator[Any]:
    decode = json.JSONDecoder().raw_decode
    size = os.fstat(file.fileno()).st_size
    text = file.read(_READ_SIZE).lstrip()
    if not text.startswith("["):
        raise ValueError("it is not a JSON array" if text else "it is empty")
    position, starts_line = 1, False
    while True:
        while position < len(text) and text[position] in ", \t\r\n":
            starts_line |= text[position] == "\n"
            position += 1
        if text.startswith("]", position):
            break
        try:
            item, position = decode(text, position)
        except json.JSONDecodeError as error:
            text, position = text[position:], 0
            more = file.read(_READ_SIZE)
            if not more and _is_cut_short(text.strip(), starts_line):
                return
            if not more or len(text) > _MAX_EVENT_SIZE:
                raise ValueError(f"it is damaged at {text[:40]!r}") from error
            text += more
        else:
            starts_line = False
            yield item

    rest = (text[position + 1 :] + file.read(_READ_SIZE)).strip()
    # Text after the bracket is no damage if the file is still being written, and has grown.
    if rest and os.fstat(file.fileno()).st_size == size:
        raise ValueError(f"it is damaged: it goes on after its closing bracket, at {rest[:40]!r}")


def _is_cut_short(text: str, starts_line: bool) -> bool:
    """Whether the end of a file is the valid beginning of one event, and nothing else."""
    # If events share a line, a missing quote or brace can make all the rest look like one event.
    if "\n" in text or text[:1] not in "{" or (text.endswith("]") and not starts_line):
        return False
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        within_string = error.msg.startswith("Unterminated string")
        return within_string or re.fullmatch(_UNFINISHED_TOKEN, text[error.pos :]) is not None
    return False
