"""The cache of single partitions, for providers whose compiling is slow."""

from __future__ import annotations

import functools
from typing import Any

from epkit._artifacts.cache_folder import CacheFolder
from epkit._artifacts.container import Container, Damaged, Writer
from epkit._artifacts.keys import key_of, local_target_of
from epkit._artifacts.weight_store import WeightStore
from epkit._events import core_logger
from epkit._planning.compilation import Loaded
from epkit._plugins.provider import Provider
from epkit.errors import CompileError, DeviceError, Error
from epkit.sdk import Executable
from epkit_graph.support.interruptions import reraise_interruption

_KIND = "partition"
_LAYOUT = "pieces"


class PartitionCache:
    """The `ExecutableCache` in the compile cache.

    A per-shape partition has an entry for each shape, and those share a `WeightStore`.
    """

    def __init__(self, cache: CacheFolder, subject: str) -> None:
        self._cache = cache
        self._subject = subject

    def load(self, provider: Provider, digest: str) -> Loaded | None:
        key = _key(provider, digest)
        entry = self._cache.open(key)
        if entry is None:
            return None
        try:
            executable = _load(provider, self._bytes_in(entry, provider, may_map=True))
            watch = None if _LAYOUT in entry.contents else entry.watch(0)
            loaded = Loaded(executable, functools.partial(self._read, key, provider), watch)
        except (Damaged, OSError) as error:
            self._cache.log_unusable(key, error)
            return None
        finally:
            entry.close_unless_watched()
        self._cache.mark_used(key)
        return loaded

    def save(
        self, provider: Provider, digest: str, executable: Executable, is_specialized: bool
    ) -> None:
        try:
            chunks = provider.serialize(executable)
        except Error as error:  # If the device has failed, the first run will report that.
            reraise_interruption()
            core_logger.warning("a partition is not cached: %s", error)
            return
        if chunks is None:
            return
        contents: dict[str, Any] = {"subject": self._subject, "providers": [provider.name]}
        if is_specialized:
            split = WeightStore(self._cache, provider.name).split(chunks, self._subject)
            if split is None:
                return
            chunks, contents[_LAYOUT] = split

        def write(writer: Writer) -> dict[str, Any]:
            writer.add(chunks)
            return contents

        self._cache.save(_key(provider, digest), _KIND, write)

    def _bytes_in(self, entry: Container, provider: Provider, *, may_map: bool) -> memoryview:
        if _LAYOUT not in entry.contents:
            return entry.section(0, may_map=may_map)
        small = entry.section(0, may_map=False)
        return WeightStore(self._cache, provider.name).join(small, entry.contents[_LAYOUT])

    def _read(self, key: str, provider: Provider) -> memoryview:
        entry = self._cache.open(key)
        if entry is None:
            raise CompileError("a partition has left the cache since it was loaded")
        try:
            return self._bytes_in(entry, provider, may_map=False)
        except (Damaged, OSError) as error:
            raise CompileError(f"a partition's entry cannot be read again: {error}") from error
        finally:
            entry.close()


class Stale(Damaged):
    """The file is intact, but was made for other providers, devices or options."""


def load_executable(
    provider: Provider, container: Container, section: int, *, may_map: bool = True
) -> Executable:
    """Raises `Damaged`, `Stale` or a `DeviceError`."""
    return _load(provider, container.section(section, may_map=may_map))


def _load(provider: Provider, data: memoryview) -> Executable:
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
