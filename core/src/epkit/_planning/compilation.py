"""The one place where partitions become executables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter_ns
from types import MethodType
from typing import Any, NamedTuple, Protocol

from epkit._events import PartitionInfo, SessionDiagnostics, core_logger
from epkit._planning.digest import digest_of
from epkit._plugins.provider import Provider
from epkit.errors import ProviderError
from epkit.sdk import Executable, Partition, RunContext, TensorType, ValueType
from epkit_graph.support.concurrency import Lock

_PAUSE_NS = 25_000
_MAX_UNCHECKED_NS = 2_000_000


class Loaded(NamedTuple):
    """An executable, and its ties to the file that it came from, if any.

    Attributes:
        read_again: Gives its bytes. Not every vendor can serialize what it has loaded.
        require_intact: Raises if the file that it has mapped was overwritten.
    """

    executable: Executable
    read_again: Callable[[], memoryview] | None = None
    require_intact: Callable[[], None] | None = None


class ExecutableCache(Protocol):
    """Somewhere to find executables, by their provider and the digest of their partition."""

    def load(self, provider: Provider, digest: str) -> Loaded | None: ...

    def save(
        self, provider: Provider, digest: str, executable: Executable, is_specialized: bool
    ) -> None: ...


class Compiled:
    """An executable, with all that core must know to call it. It holds nothing of the graph.

    Attributes:
        call: Calls the executable. It takes a lock unless the provider is concurrent, and first
            checks the file that the executable has mapped, if any.
        device_inputs: For each input, whether it is wanted in the provider's device memory.
            Likewise `device_outputs`.
        read_again: Gives the bytes that the executable was loaded from, if it came from a cache.
        digest: Of its partition, if one was computed.
        checked_shapes: For each output, the last shape that was found to fit its type.
        direct_outputs: As the executable declares them. Likewise `in_place_outputs` and
            `append_only_outputs`.
    """

    def __init__(
        self,
        name: str,
        provider: Provider,
        loaded: Loaded,
        info: PartitionInfo,
        input_count: int,
        outputs: Sequence[tuple[str, ValueType | None]],
        digest: str | None = None,
    ) -> None:
        self.name = name
        self.provider = provider
        self.executable = loaded.executable
        self.info = info
        self.digest = digest
        self.read_again = loaded.read_again
        self.output_names = tuple(name for name, _ in outputs)
        self.output_types = output_types = tuple(declared for _, declared in outputs)
        self.checked_shapes: list[tuple[int, ...] | None] = [None] * len(outputs)
        tensors = [each if isinstance(each, TensorType) else None for each in output_types]
        self.output_element_types = tuple(each.dtype if each else None for each in tensors)
        self.output_dtypes = tuple(each.dtype.numpy if each else None for each in tensors)
        self.output_shapes = tuple(each.shape if each else None for each in tensors)
        self.call = _direct(loaded.executable)
        if loaded.require_intact is not None:
            self.call = _checked(self.call, loaded.require_intact)
        if not provider.description.concurrent:
            self.call = _locked(self.call)
        self.device_inputs = self._on_device("host_inputs", input_count)
        self.device_outputs = self._on_device("host_outputs", len(output_types))
        self._read_declarations(input_count)

    def close(self) -> None:
        self.provider.close_quietly(self.executable)

    def _read_declarations(self, input_count: int) -> None:
        with self.provider.guard("reading which outputs it writes into buffers"):
            self.direct_outputs = frozenset(getattr(self.executable, "direct_outputs", ()))
            self.in_place_outputs = dict(getattr(self.executable, "in_place_outputs", {}))
            self.append_only_outputs = frozenset(
                getattr(self.executable, "append_only_outputs", ())
            )
        outputs = range(len(self.output_types))
        for member, positions, valid in (
            ("direct_outputs", self.direct_outputs, outputs),
            ("in_place_outputs", self.in_place_outputs.keys(), outputs),
            ("in_place_outputs", self.in_place_outputs.values(), range(input_count)),
            ("append_only_outputs", self.append_only_outputs, self.in_place_outputs),
        ):
            if wrong := [position for position in positions if position not in valid]:
                raise ProviderError(
                    f"the {member} of {self.name} has {wrong[0]!r}, which is not in {list(valid)}",
                    provider=self.provider.name,
                )

    def _on_device(self, exceptions: str, count: int) -> tuple[bool, ...]:
        if self.provider.memory is None:
            return (False,) * count
        with self.provider.guard(f"reading {exceptions}"):
            on_host = set(getattr(self.executable, exceptions, ()))
        return tuple(position not in on_host for position in range(count))


def _direct(executable: Executable) -> Executable:
    """Python calls a method a few tenths of a microsecond sooner than an object with `__call__`."""
    method = executable.__call__
    return method if isinstance(method, MethodType) else executable


def _checked(executable: Executable, check: Callable[[], None]) -> Executable:
    """Runs `check` before the executable.

    The check is a system call, which takes longer than a tiny model's run. So it is skipped, for
    a limited time, while calls follow each other too closely for a file to be written in between.
    """
    checked_at = ended_at = 0

    def call(inputs: Sequence[Any], context: RunContext, /) -> Sequence[Any]:
        nonlocal checked_at, ended_at
        now = perf_counter_ns()
        if now - ended_at > _PAUSE_NS or now - checked_at > _MAX_UNCHECKED_NS:
            check()
            checked_at = now
        outputs = executable(inputs, context)
        ended_at = perf_counter_ns()
        return outputs

    return call


def _locked(executable: Executable) -> Executable:
    lock = Lock()

    def call(inputs: Sequence[Any], context: RunContext, /) -> Sequence[Any]:
        with lock:
            return executable(inputs, context)

    return call


class Compiler:
    """Compiles the partitions of one session, or finds their executables in its caches.

    Args:
        keep_digests: Compute the partitions' digests even if there is no cache.
        stand_in: Gives what is to be called in place of each executable.
    """

    def __init__(
        self,
        diagnostics: SessionDiagnostics,
        caches: Sequence[ExecutableCache] = (),
        *,
        keep_digests: bool = False,
        stand_in: Callable[[Provider, Partition, Executable], Executable] | None = None,
    ) -> None:
        self._stand_in = stand_in
        self.diagnostics = diagnostics
        self._caches = caches
        self._needs_digests = keep_digests or bool(caches)

    def compile(self, provider: Provider, partition: Partition, is_specialized: bool) -> Compiled:
        is_slow = provider.plugin.has("epkit_load") and not provider.description.quick_compile
        with self.diagnostics.phase("compile", provider=provider.name, partition=partition.name):
            if is_slow and self._needs_digests:
                digest = digest_of(partition)
                loaded = self._load_or_compile(provider, partition, digest, is_specialized)
            else:
                digest, loaded = None, Loaded(_compile(provider, partition))
        if self._stand_in is not None:
            stand_in = self._stand_in(provider, partition, loaded.executable)
            loaded = loaded._replace(executable=stand_in)
        return Compiled(
            partition.name,
            provider,
            loaded,
            PartitionInfo.of(partition.name, provider.name, partition.nodes),
            len(partition.inputs),
            [(value.name, value.type) for value in partition.outputs],
            digest,
        )

    def _load_or_compile(
        self, provider: Provider, partition: Partition, digest: str, is_specialized: bool
    ) -> Loaded:
        for cache in self._caches:
            if (loaded := cache.load(provider, digest)) is not None:
                core_logger.info("%s is loaded, not compiled", partition.name)
                return loaded
        executable = _compile(provider, partition)
        for cache in self._caches:
            cache.save(provider, digest, executable, is_specialized)
        return Loaded(executable)


def _compile(provider: Provider, partition: Partition) -> Executable:
    core_logger.debug("compiling %s: %d nodes", partition.name, len(partition.nodes))
    return provider.compile(partition)
