"""The one place where partitions become executables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import monotonic_ns
from typing import Any

from epkit._cache.keys import digest_of
from epkit._cache.partitions import Loaded, Shelf
from epkit._events import PartitionInfo, SessionDiagnostics, core_logger
from epkit._plugins.provider import Provider
from epkit.sdk import Executable, Partition, RunContext, TensorType, ValueType
from epkit_graph.support.concurrency import Lock

_PAUSE_NS = 25_000
_MAX_UNCHECKED_NS = 2_000_000


class Compiled:
    """An executable, with all that core must know to call it. It holds nothing of the graph.

    Attributes:
        call: The executable, behind a lock unless its provider is concurrent, and behind a check
            of the file that it has mapped.
        device_inputs: For each input, whether it is wanted in the provider's device memory.
            Likewise `device_outputs`.
        read_again: Gives the bytes that the executable was loaded from, if it came off a shelf.
    """

    def __init__(
        self,
        name: str,
        provider: Provider,
        loaded: Loaded,
        info: PartitionInfo,
        input_count: int,
        output_types: Sequence[ValueType | None],
    ) -> None:
        self.name = name
        self.provider = provider
        self.executable = loaded.executable
        self.info = info
        self.read_again = loaded.read_again
        self.output_types = tuple(output_types)
        self.output_dtypes = tuple(
            each.dtype.numpy if isinstance(each, TensorType) else None for each in output_types
        )
        self.call = loaded.executable
        if loaded.require_intact is not None:
            self.call = _checked(self.call, loaded.require_intact)
        if not provider.description.concurrent:
            self.call = _locked(self.call)
        self.device_inputs = self._on_device("host_inputs", input_count)
        self.device_outputs = self._on_device("host_outputs", len(output_types))

    def close(self) -> None:
        self.provider.close_quietly(self.executable)

    def _on_device(self, exceptions: str, count: int) -> tuple[bool, ...]:
        if self.provider.memory is None:
            return (False,) * count
        with self.provider.guard(f"reading {exceptions}"):
            on_host = set(getattr(self.executable, exceptions, ()))
        return tuple(position not in on_host for position in range(count))


def _checked(executable: Executable, check: Callable[[], None]) -> Executable:
    """`check` asks the system about a file, which takes longer than a tiny model's run.

    So calls that follow each other with no pause in which to write a file share one check.
    """
    checked_at = ended_at = 0

    def call(inputs: Sequence[Any], context: RunContext, /) -> Sequence[Any]:
        nonlocal checked_at, ended_at
        now = monotonic_ns()
        if now - ended_at > _PAUSE_NS or now - checked_at > _MAX_UNCHECKED_NS:
            check()
            checked_at = now
        outputs = executable(inputs, context)
        ended_at = monotonic_ns()
        return outputs

    return call


def _locked(executable: Executable) -> Executable:
    lock = Lock()

    def call(inputs: Sequence[Any], context: RunContext, /) -> Sequence[Any]:
        with lock:
            return executable(inputs, context)

    return call


class Compiler:
    """Compiles the partitions of one session, or finds them on a shelf."""

    def __init__(self, diagnostics: SessionDiagnostics, shelves: Sequence[Shelf]) -> None:
        self._diagnostics = diagnostics
        self._shelves = shelves

    def compile(self, provider: Provider, partition: Partition) -> Compiled:
        with self._diagnostics.phase("compile", provider=provider.name, partition=partition.name):
            loaded = self._executable(provider, partition)
        return Compiled(
            partition.name,
            provider,
            loaded,
            PartitionInfo.of(partition.name, provider.name, partition.nodes),
            len(partition.inputs),
            [value.type for value in partition.outputs],
        )

    def _executable(self, provider: Provider, partition: Partition) -> Loaded:
        is_slow = provider.plugin.has("epkit_load") and not provider.description.quick_compile
        if not (self._shelves and is_slow):
            return Loaded(_compile(provider, partition))
        digest = digest_of(partition)
        for shelf in self._shelves:
            if (loaded := shelf.load(provider, digest)) is not None:
                core_logger.info("%s is loaded, not compiled", partition.name)
                return loaded
        executable = _compile(provider, partition)
        for shelf in self._shelves:
            shelf.save(provider, digest, executable)
        return Loaded(executable)


def _compile(provider: Provider, partition: Partition) -> Executable:
    core_logger.debug("compiling %s: %d nodes", partition.name, len(partition.nodes))
    return provider.compile(partition)
