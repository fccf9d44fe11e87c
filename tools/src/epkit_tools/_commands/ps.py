"""`epkit ps`."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

from epkit_platform import programs
from epkit_tools import _arguments as shared, _terminal

if TYPE_CHECKING:
    from epkit.diagnostics import Process

_COMMAND_WIDTH = 60


def ps(as_json: shared.AsJson = False) -> None:
    """List your processes that hold sessions."""
    from epkit.diagnostics import processes

    found = processes()
    if as_json:
        _terminal.print_json({"processes": [dataclasses.asdict(process) for process in found]})
    elif not found:
        _terminal.say("None of your processes holds a session.")
    else:
        columns = [">pid", ">session", "model", "nodes", "runs", ">failovers", "command"]
        _terminal.table(columns, (row for process in found for row in _rows(process)))
        for process in found:
            if process.problem:
                _terminal.warn(process.problem)


def _rows(process: "Process") -> Iterator[list[str]]:
    command = programs.command_line(process.command)
    if len(command) > _COMMAND_WIDTH:
        command = command[: _COMMAND_WIDTH - 3] + "..."
    if not process.sessions:
        yield [str(process.pid), "?", "?", "", "", "", command]
    for session in process.sessions:
        counts, stats = session["placement"]["counts"], session["stats"]
        yield [
            str(process.pid),
            str(session["session"]),
            str(session["model"]),
            ", ".join(f"{name} {count}" for name, count in counts.items()),
            ", ".join(f"{name} {each['runs']}" for name, each in stats.items() if each["runs"]),
            str(sum(each["failovers"] for each in stats.values())),
            command,
        ]
