"""Events as Chrome trace events, one line of JSON each: the format of files and of the channel.

Where onnxruntime's profiles have a field, it has the same name and type here.
"""

from __future__ import annotations

import functools
import json
import logging
import math
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from epkit.sdk import DataType, events
from epkit_graph.support.interruptions import reraise_interruption
from epkit_graph.support.json_values import MAX_TEXT_LENGTH, to_json_value

TRACE_VERSION = 1
HEADER_NAME = "epkit_trace"
DROPPED_NAME = "events_dropped"

_MAX_CACHED = 8_192
_MAX_OPS_IN_NAME = 3

TraceEvent: TypeAlias = dict[str, Any]
_Tensors: TypeAlias = Sequence[tuple[int, Sequence[int]]]
_Work: TypeAlias = tuple[Sequence[str], Sequence[Any], Sequence[_Tensors], Sequence[_Tensors]]
"""The names, nodes, inputs and outputs of a call's kernels."""

_encode = json.JSONEncoder(separators=(",", ":")).encode


class TraceFormatter:
    """Formats the events of one trace, whose time starts now.

    Formatting competes with inference for the GIL and for a CPU core. So the lines of runs are
    assembled from cached fragments of JSON, instead of being encoded from dictionaries.

    Attributes:
        dropped: How many events the trace has reported as lost.
    """

    def __init__(self) -> None:
        self.start_ns = time.perf_counter_ns()
        self.dropped = 0
        self._start_unix_ns = time.time_ns()
        self._pid = os.getpid()
        self._last_work: dict[events.PartitionInfo, tuple[_Work, list[str]]] = {}

    def header(self) -> str:
        arguments = {
            "version": TRACE_VERSION,
            "start_monotonic_ns": self.start_ns,
            "start_unix_ns": self._start_unix_ns,
        }
        return self._instant("Trace", HEADER_NAME, events.Event(time_ns=self.start_ns), arguments)

    def lines(self, batch: Iterable[events.Event]) -> list[str]:
        lines: list[str] = []
        for event in batch:
            try:
                self._add(event, lines)
            except Exception:  # A provider's malformed span must not end the trace.
                reraise_interruption()
                lines.append(self._report_dropped(event.weight))
        return lines

    def dropped_line(self, count: int) -> str:
        return self._instant("Trace", DROPPED_NAME, events.Event(), {"count": count})

    def _report_dropped(self, count: int) -> str:
        self.dropped += count
        return self.dropped_line(count)

    def _add(self, event: events.Event, lines: list[str]) -> None:
        if isinstance(event, events.TimedEvent | events.KernelsFinished):
            if event.time_ns < self.start_ns:  # It began before this trace did.
                return
            if isinstance(event, events.KernelsFinished):
                lines += self._kernels(event)
            else:
                lines.append(self._timed(event))
        elif isinstance(event, events.EventsDropped):
            lines.append(self._report_dropped(event.count))
        else:
            category, name, arguments = _describe_instant(event)
            lines.append(self._instant(category, name, event, arguments))

    def _instant(
        self, category: str, name: str, event: events.Event, arguments: Mapping[str, Any]
    ) -> str:
        elapsed_ns = event.time_ns - self.start_ns
        unix_time = round((self._start_unix_ns + elapsed_ns) / 1e9, 6)
        return _encode(
            {
                "cat": category,
                "name": name,
                "ph": "i",
                "pid": self._pid,
                "tid": event.thread,
                "ts": max(elapsed_ns // 1000, 0),  # Viewers reject a negative time.
                "dur": 0,
                "args": to_json_value({"session": event.session, "time": unix_time, **arguments}),
            }
        )

    def _timed(self, event: events.TimedEvent) -> str:
        match event:
            case events.PartitionFinished():
                category, name = "Partition", event.partition.name
                more = f'"run_id":{event.run_id},"provider":{_quote(event.partition.provider)}'
            case events.RunFinished():
                category, name = "Session", "model_run"
                providers = ",".join(map(_quote, event.providers))
                more = f'"run_id":{event.run_id},"providers":[{providers}]'
                if event.error is not None:
                    more += f',"error":{_encode(event.error[:MAX_TEXT_LENGTH])}'
            case events.CopyFinished():
                category, name = "Copy", f"{event.source} to {event.target}"
                more = (
                    f'"run_id":{event.run_id},"value":{_quote(event.value)},"size":{event.size},'
                    f'"source":{_quote(event.source)},"target":{_quote(event.target)}'
                )
            case events.PhaseFinished():
                category, name = "Session", event.name
                more = f'"details":{_encode(to_json_value(event.details))}'
            case _:
                raise TypeError(event)
        # Both ends are rounded down, so that what nests in nanoseconds nests in microseconds.
        start_ns = event.time_ns - self.start_ns
        start = start_ns // 1000
        return (
            f'{{"cat":"{category}","name":{_quote(name)},"ph":"X","pid":{self._pid},'
            f'"tid":{event.thread},"ts":{start},'
            f'"dur":{(start_ns + event.duration_ns) // 1000 - start},'
            f'"args":{{"session":{event.session},"duration_ns":{event.duration_ns},{more}}}}}'
        )

    def _kernels(self, event: events.KernelsFinished) -> list[str]:
        names, starts, durations, nodes, inputs, outputs, details = zip(*event.spans, strict=True)
        texts = self._describe_work(event.partition, (names, nodes, inputs, outputs))
        if any(details):
            texts = list(map(_with_details, texts, details))
        run = f',"session":{event.session},"run_id":{event.run_id}}},'
        run += f'"ph":"X","pid":{self._pid},"tid":{event.thread},"ts":'
        origin_ns, lines = self.start_ns, []
        for text, start_ns, duration_ns in zip(texts, starts, durations, strict=True):
            start, rest_ns = divmod(start_ns - origin_ns, 1000)
            duration = (rest_ns + duration_ns) // 1000
            lines.append(f'{text},"duration_ns":{duration_ns}{run}{start},"dur":{duration}}}')
        return lines

    def _describe_work(self, partition: events.PartitionInfo, work: _Work) -> list[str]:
        """Each kernel's line without its times. Cached, as most calls repeat the previous one."""
        known = self._last_work.get(partition)
        if known is not None and known[0] == work:
            return known[1]
        names, nodes, inputs, outputs = work
        # Copies, since a provider may change the lists that it gave.
        nodes = tuple(map(tuple, nodes))
        inputs, outputs = tuple(map(_hashable, inputs)), tuple(map(_hashable, outputs))
        labels = map(functools.partial(_label, partition), names, nodes)
        texts = list(map("{},{}".format, labels, map(_shapes, inputs, outputs)))
        if len(self._last_work) >= _MAX_CACHED:
            self._last_work.clear()
        if len(texts) <= _MAX_CACHED:
            self._last_work[partition] = (names, nodes, inputs, outputs), texts
        return texts


def _with_details(text: str, details: Mapping[str, Any]) -> str:
    return f'{text},"details":{_encode(to_json_value(details))}' if details else text


@functools.lru_cache(maxsize=_MAX_CACHED)
def _label(partition: events.PartitionInfo, kernel: str, nodes: Sequence[str]) -> str:
    """The start of a kernel's line, up to the arguments that depend on its inputs."""
    arguments: dict[str, Any] = {
        "provider": partition.provider,
        "partition": partition.name,
        "kernel": kernel,
    }
    category, name = "Kernel", kernel
    if nodes:
        category, name = "Node", f"{nodes[0]}_kernel_time"
        ops = dict.fromkeys(partition.ops[node] for node in nodes if node in partition.ops)
        arguments["op_name"] = "+".join(ops) if 0 < len(ops) <= _MAX_OPS_IN_NAME else kernel
        arguments["nodes"] = list(dict.fromkeys(partition.origins.get(n, n) for n in nodes))
        arguments["node_index"] = str(_node_indices(partition).get(nodes[0], -1))
    return _encode({"cat": category, "name": name, "args": arguments}).removesuffix("}}")


def _describe_instant(event: events.Event) -> tuple[str, str, dict[str, Any]]:
    """The category, name and arguments of an event that takes no time."""
    match event:
        case events.Log():
            level = logging.getLevelName(event.level)
            arguments = {"level": level, "message": event.message, "replayed": event.replayed}
            return "Log", event.logger, arguments
        case events.SessionState():
            return "State", "session", {"reason": event.reason, **event.description}
        case events.SessionEnded():
            return "State", "session_ended", {}
        case events.Fallback():
            return "Fallback", "fallback", _fields(event, "message", "replayed")
        case events.Failover():
            arguments = _fields(event, "provider", "cause", "run_id", "to", "lost", "replayed")
            return "Fallback", "failover", arguments
        case events.Recovered():
            return "Fallback", "recovered", _fields(event, "provider", "replayed")
    raise TypeError(event)


def _fields(event: events.Event, *names: str) -> dict[str, Any]:
    return {name: getattr(event, name) for name in names}


@functools.lru_cache(maxsize=_MAX_CACHED)
def _quote(text: str) -> str:
    return _encode(text)


@functools.lru_cache(maxsize=8)
def _node_indices(partition: events.PartitionInfo) -> dict[str, int]:
    return {name: index for index, name in enumerate(partition.ops)}


def _hashable(tensors: _Tensors) -> _Tensors:
    """Convert lists to tuples. A tuple is returned as it is, which makes comparing it fast."""
    try:
        hash(tensors)
    except TypeError:
        return tuple([(dtype, tuple(shape)) for dtype, shape in tensors])
    return tensors


@functools.lru_cache(maxsize=_MAX_CACHED)
def _shapes(inputs: _Tensors, outputs: _Tensors) -> str:
    return (
        f'"input_type_shape":{_type_shapes(inputs)},"output_type_shape":{_type_shapes(outputs)},'
        f'"activation_size":"{_bytes_in(inputs)}","output_size":"{_bytes_in(outputs)}"'
    )


def _type_shapes(tensors: _Tensors) -> str:
    return _encode([{str(DataType(dtype)): list(map(int, shape))} for dtype, shape in tensors])


def _bytes_in(tensors: _Tensors) -> int:
    return sum(DataType(dtype).numpy.itemsize * math.prod(shape) for dtype, shape in tensors)
