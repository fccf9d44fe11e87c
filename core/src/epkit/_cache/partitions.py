"""The cache of single partitions, for providers whose compiling is slow."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from epkit._cache.container import Container, Damaged, Writer
from epkit._cache.keys import key_of, local_target_of
from epkit._cache.store import Store
from epkit._events import core_logger
from epkit._plugins.provider import Provider
from epkit.errors import CompileError, DeviceError, Error
from epkit.sdk import Executable
from epkit_graph.support.interruptions import reraise_interruption

_KIND = "partition"


class Loaded(NamedTuple):
    """An executable, and its ties to the file that it came from, if any.

    Attributes:
        read_again: Gives its bytes. Not every vendor can save what it has loaded.
        require_intact: Raises if the file that it has mapped was overwritten.
    """

    executable: Executable
    read_again: Callable[[], memoryview] | None = None
    require_intact: Callable[[], None] | None = None


class Shelf(Protocol):
    """Somewhere to find executables, by their provider and the digest of their partition."""

    def load(self, provider: Provider, digest: str) -> Loaded | None: ...

    def save(self, provider: Provider, digest: str, executable: Executable) -> None: ...


class PartitionCache:
    """The shelf on disk."""

    def __init__(self, store: Store, subject: str) -> None:
        self._store = store
        self._subject = subject

    def load(self, provider: Provider, digest: str) -> Loaded | None:
        key = _key(provider, digest)
        entry = self._store.open(key)
        if entry is None:
            return None
        try:
            executable = load_executable(provider, entry, 0)
            loaded = Loaded(executable, functools.partial(self._read, key), entry.watch(0))
        except (Damaged, OSError) as error:
            self._store.pass_over(key, error)
            return None
        finally:
            entry.close_unless_watched()
        self._store.mark_used(key)
        return loaded

    def save(self, provider: Provider, digest: str, executable: Executable) -> None:
        try:
            chunks = provider.serialize(executable)
        except Error as error:  # A device that has failed will say so again in the first run.
            reraise_interruption()
            core_logger.warning("a partition is not cached: %s", error)
            return
        if chunks is None:
            return

        def write(writer: Writer) -> dict[str, Any]:
            writer.add(chunks)
            return {"subject": self._subject, "providers": [provider.name]}

        self._store.save(_key(provider, digest), _KIND, write)

    def _read(self, key: str) -> memoryview:
        entry = self._store.open(key)
        if entry is None:
            raise CompileError("a partition has left the cache since it was loaded")
        try:
            return entry.section(0, may_map=False)
        except (Damaged, OSError) as error:
            raise CompileError(f"a partition's entry cannot be read again: {error}") from error
        finally:
            entry.close()


class Stale(Damaged):
    """The file is intact, but of no use here."""


def load_executable(
    provider: Provider, container: Container, section: int, *, may_map: bool = True
) -> Executable:
    """Raises `Damaged`, `Stale` or a `DeviceError`."""
    data = container.section(section, may_map=may_map)
    try:
        return provider.load(data)
    except DeviceError:
        raise
    except Error as error:
        raise Stale(
            f"holds bytes that provider {provider.name!r} refuses: {error.cause}"
        ) from error


def _key(provider: Provider, digest: str) -> str:
    return key_of(_KIND, local_target_of(provider), digest)
