"""The cache of single partitions, for providers whose compiling is slow."""

from __future__ import annotations

from typing import Any

from epkit._cache.container import Container, Damaged, Writer
from epkit._cache.keys import key_of, local_target_of
from epkit._cache.store import Store
from epkit._diagnostics import core_logger
from epkit._plugins.provider import Provider
from epkit.errors import DeviceError, Error
from epkit.sdk import Executable

_KIND = "partition"


class PartitionCache:
    """Entries are found by their provider and the digest of their partition."""

    def __init__(self, store: Store, subject: str) -> None:
        self._store = store
        self._subject = subject

    def load(self, provider: Provider, digest: str) -> Executable | None:
        return self._store.load(
            _key(provider, digest), lambda entry: load_executable(provider, entry, 0)
        )

    def save(self, provider: Provider, digest: str, executable: Executable) -> None:
        try:
            chunks = provider.serialize(executable)
        except Error as error:  # A device that has failed will say so again in the first run.
            core_logger.warning("a partition is not cached: %s", error)
            return
        if chunks is None:
            return

        def write(writer: Writer) -> dict[str, Any]:
            writer.add(chunks)
            return {"subject": self._subject, "providers": [provider.name]}

        self._store.save(_key(provider, digest), _KIND, write)


class Stale(Damaged):
    """The file is intact, but of no use here."""


def load_executable(provider: Provider, container: Container, section: int) -> Executable:
    """Raises `Damaged`, `Stale` or a `DeviceError`."""
    data = container.section(section)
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
