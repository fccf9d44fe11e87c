"""What each of epkit's events is called in ETW, with its level, keyword and fields."""

from __future__ import annotations

import enum
import json
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from epkit.sdk import DataType, events
from epkit_etw._tracelogging import Fields


class Keyword(enum.IntFlag):
    """The values are onnxruntime's, so that its users' masks carry over."""

    ALWAYS = 0
    SESSION = 0x1
    LOGS = 0x2
    PROFILING = 0x100


class Level(enum.IntEnum):
    CRITICAL = 1
    ERROR = 2
    WARNING = 3
    INFO = 4
    VERBOSE = 5


LOG_LEVELS = {level: logging.CRITICAL - 10 * (level - 1) for level in Level}


class Record(NamedTuple):
    name: str
    level: Level
    keyword: Keyword
    fields: Fields


def records(event: events.Event) -> Iterator[Record]:
    """ETW stamps a record when it is written, so each also has the event's own time and thread."""
    origin = {"Session": event.session or 0, "TimeNs": event.time_ns, "Thread": event.thread}
    if isinstance(event, events.TimedEvent):
        origin["DurationNs"] = event.duration_ns
    for record in _records(event):
        yield record._replace(fields={**origin, **record.fields})


def _records(event: events.Event) -> Iterator[Record]:
    def session(name: str, level: Level, **fields: str | int) -> Record:
        return Record(name, level, Keyword.SESSION, fields)

    def profiling(name: str, level: Level = Level.INFO, **fields: str | int) -> Record:
        return Record(name, level, Keyword.PROFILING, fields)

    match event:
        case events.SessionState(description=description):
            parts = ("options", "providers", "placement", "stats")
            encoded = {part.title(): json.dumps(description[part]) for part in parts}
            model = description["model"]
            yield session("Session", Level.INFO, Reason=event.reason, Model=model, **encoded)
        case events.SessionEnded():
            yield session("SessionEnded", Level.INFO)
        case events.Fallback():
            yield session("Fallback", Level.WARNING, Message=event.message, Replayed=event.replayed)
        case events.Failover():
            yield session(
                "Failover",
                Level.WARNING,
                Provider=event.provider,
                Cause=event.cause,
                To=",".join(event.to),
                Lost=event.lost,
                Replayed=event.replayed,
            )
        case events.Recovered():
            yield session("Recovered", Level.INFO, Provider=event.provider, Replayed=event.replayed)
        case events.Log():
            level = next((each for each in Level if event.level >= LOG_LEVELS[each]), Level.VERBOSE)
            log = {"Logger": event.logger, "Message": event.message}
            yield Record("Log", level, Keyword.LOGS, {**log, "Replayed": event.replayed})
        case events.PhaseFinished():
            yield profiling("Phase", Name=event.name)
        case events.RunFinished():
            providers = ",".join(event.providers)
            yield profiling("Run", RunId=event.run_id, Providers=providers, Error=event.error or "")
        case events.PartitionFinished(partition=partition):
            yield profiling(
                "Partition", RunId=event.run_id, Name=partition.name, Provider=partition.provider
            )
        case events.CopyFinished():
            yield profiling(
                "Copy",
                RunId=event.run_id,
                Value=event.value,
                Source=event.source,
                Target=event.target,
                Bytes=event.size,
            )
        case events.KernelsFinished():
            for span in event.spans:
                yield profiling(
                    "Kernel",
                    Level.VERBOSE,
                    TimeNs=span.start_ns,
                    DurationNs=span.duration_ns,
                    RunId=event.run_id,
                    Name=span.name,
                    Provider=event.partition.provider,
                    Nodes=",".join(span.nodes),
                    Inputs=_tensors(span.inputs),
                    Outputs=_tensors(span.outputs),
                )
        case events.EventsDropped():
            yield Record("EventsDropped", Level.CRITICAL, Keyword.ALWAYS, {"Count": event.count})


def _tensors(tensors: Sequence[tuple[int, Sequence[int]]]) -> str:
    return " ".join(f"{DataType(dtype)}{list(shape)}" for dtype, shape in tensors)
