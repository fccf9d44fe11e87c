"""`epkit trace`."""

import contextlib
import enum
import json
import logging
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from epkit_platform import programs
from epkit_tools import _arguments as shared, _terminal
from epkit_tools._errors import UsageError

if TYPE_CHECKING:
    from epkit.diagnostics import Attachment, TraceEvent, TraceFile

_BATCH_SECONDS = 0.1


class Level(enum.StrEnum):
    VERBOSE = "verbose"
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"
    OFF = "off"


_LOG_LEVELS = {
    Level.VERBOSE: logging.DEBUG,
    Level.DEBUG: logging.DEBUG,
    Level.INFO: logging.INFO,
    Level.WARNING: logging.WARNING,
    Level.ERROR: logging.ERROR,
    Level.OFF: None,
}


def trace(
    pid: Annotated[int, typer.Argument(metavar="PID", help="A process that `epkit ps` lists.")],
    level: Annotated[
        Level, typer.Option(case_sensitive=False, help="The least log level to show.")
    ] = Level.INFO,
    profile: Annotated[
        bool, typer.Option("--profile", help="Time runs, partitions, copies and kernels too.")
    ] = False,
    seconds: Annotated[
        float | None, typer.Option(min=0, help="Leave after so long. [default: on Ctrl-C]")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE.json", help="Write a trace for Perfetto."),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print every event as a line of JSON.")
    ] = False,
) -> None:
    """Follow the logs and the profile of a live process, then leave it as it was."""
    from epkit.diagnostics import ProfileLevel, attach, summarize
    from epkit_tools._event_lines import event_lines
    from epkit_tools._summary import show_summary

    if seconds is not None and math.isnan(seconds):
        raise UsageError("--seconds must be a number")
    depth = ProfileLevel.KERNELS if profile else ProfileLevel.OFF
    with (
        attach(pid, log_level=_LOG_LEVELS[level], profile=depth) as attachment,
        _trace_file(output, attachment) as file,
        _interruptions() as interrupted,
    ):

        def passed_on() -> Iterator["TraceEvent"]:
            for batch in _batches(attachment, seconds, interrupted):
                if file:
                    file.write(batch)
                for event in batch:
                    if as_json:
                        print(json.dumps(event, separators=(",", ":")))
                    elif not (file and event["ph"] == "X"):
                        for line in event_lines(event):
                            print(_terminal.printable(line))
                sys.stdout.flush()
                yield from batch

        if not as_json:
            command = programs.command_line(attachment.command)
            _terminal.say((f"process {pid}", "bold"), f": {command}")
        summary = summarize(passed_on())

    if profile and not as_json:
        _terminal.say()
        show_summary(summary)
    if output:
        _terminal.say(f"wrote {output}", stderr=True)


def _trace_file(
    output: Path | None, attachment: "Attachment"
) -> contextlib.AbstractContextManager["TraceFile | None"]:
    from epkit.diagnostics import TraceFile

    if output is None:
        return contextlib.nullcontext()
    for model in {str(session["model"]) for session in attachment.sessions}:
        shared.refuse_to_overwrite(output, shared.files_read(model))
    return TraceFile(output)


def _batches(
    attachment: "Attachment", seconds: float | None, interrupted: list[int]
) -> Iterator[list["TraceEvent"]]:
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    yield attachment.rundown
    while not interrupted and (remaining := deadline - time.monotonic()) > 0:
        yield list(attachment.events(min(remaining, _BATCH_SECONDS)))
        if attachment.ended:
            _terminal.say(f"process {attachment.pid} holds no session any more", stderr=True)
            break
    yield attachment.detach()


@contextlib.contextmanager
def _interruptions() -> Iterator[list[int]]:
    """Record the first Ctrl-C or request to stop, so that the trace can be finished.

    A second one goes to the previous handler.
    """
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def note(number: int, _frame: object) -> None:
        received.append(number)
        restore()

    numbers = (signal.Signals[name] for name in programs.STOP_SIGNALS)
    previous = {number: signal.getsignal(number) for number in numbers}
    for number in previous:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()
