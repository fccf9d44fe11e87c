"""Opening a file that `epkit.compile` wrote."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from epkit._cache.container import Damaged, expecting_damage
from epkit._cache.embedded import EmbeddedFiles, SectionStorage
from epkit._cache.keys import target_of
from epkit._cache.partitions import Loaded, Shelf, Stale, load_executable
from epkit._planning.plan import Plan
from epkit._plugins.lineup import Lineup
from epkit._plugins.options import EMULATE
from epkit._plugins.provider import Provider
from epkit._plugins.requests import Requests
from epkit._session.interface import Sizes
from epkit._session.notices import warn_user
from epkit._session.origin import Origin, open_container, unusable_file
from epkit._session.signature import PLAIN
from epkit._session.snapshot import Snapshot
from epkit._session.stored_source import Context, StoredSource
from epkit.errors import CompileWarning, InvalidModel
from epkit.sdk import Executable
from epkit_graph.support.interruptions import reraise_interruption

KIND = "compiled model"


class CompiledFile:
    """The parts of the file, each read when it is needed.

    Attributes:
        origin: The source model.
        requests: The providers that it was compiled for, as they were listed.
        partitions: The section of each partition of a slow compiler, by provider and digest.
    """

    def __init__(self, model: str | bytes) -> None:
        path = model if isinstance(model, str) else None
        self.name = "the compiled model" if path is None else path
        self.container = container = open_container(model, self.name)
        try:
            if container.kind != KIND:
                raise Damaged(f"is a cache entry of kind {container.kind!r}, not a {KIND}")
            self.snapshot = Snapshot(container, target_of)
            with expecting_damage():
                contents = container.contents
                external = {
                    location: SectionStorage(container, number, self.name)
                    for location, number in contents["external"].items()
                }
                source = SectionStorage(container, contents["model"], self.name)
                self.origin = Origin(source, EmbeddedFiles(external), path)
                self.sizes = Sizes.decode(contents["sizes"])
                self.requests: Requests = {str(n): dict(each) for n, each in contents["requests"]}
                self.partitions = {
                    (str(provider), str(digest)): section
                    for provider, digest, section in contents["partitions"]
                }
        except Damaged as error:
            container.close()
            raise unusable_file(self.name, error) from None

    def complete(self, requests: Requests) -> Requests:
        """No list stands for the file's own, and a provider without options has the file's."""
        completed = {}
        for name, given in requests.items():
            stored = {k: v for k, v in self.requests.get(name, {}).items() if k != EMULATE}
            completed[name] = given if given.keys() - {EMULATE} else stored | given
        return completed or self.requests


class CompiledSource(StoredSource):
    def __init__(self, model: str | bytes, context: Context) -> None:
        self._file = file = CompiledFile(model)
        self._shelf = _EmbeddedPartitions(file)
        sizes = file.sizes | Sizes.of(context.options)
        interface = file.snapshot.interface if sizes == file.sizes else None
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(file.container.close)
            super().__init__(file.origin, context, sizes, interface)
            cleanup.pop_all()

    def complete(self, requests: Requests) -> Requests:
        return self._file.complete(requests)

    def _first_plan(self, lineup: Lineup) -> Plan:
        file = self._file
        try:
            if self._sizes != file.sizes:
                raise Stale("was compiled for other sizes of the free dimensions")
            plan = file.snapshot.restore(lineup, self._context.diagnostics)
        except Stale as error:
            reraise_interruption()
            self._warn(error)
            return self._loaded().plan(lineup, frozenset(), PLAIN)
        except Damaged as error:
            raise unusable_file(file.name, error) from None
        except OSError as error:
            raise InvalidModel(f"cannot read {file.name}: {error.strerror}") from error
        return plan or self._plan_around_partitions(lineup)

    def _plan_around_partitions(self, lineup: Lineup) -> Plan:
        """For a file in which only some partitions have bytes."""
        plan = self._loaded().plan(lineup, frozenset(), PLAIN)
        if self._file.partitions.keys() - self._shelf.loaded:
            try:
                self._warn(
                    self._shelf.refusal or Stale("holds partitions that are cut otherwise now")
                )
            except BaseException:
                plan.close()
                raise
        return plan

    def _warn(self, why: Stale) -> None:
        message = (
            f"{self._file.name} {why}, so it is compiled again from the source model that it "
            "holds. Remedy: run `epkit compile` on it, for the providers in use here."
        )
        self._context.diagnostics.fallback(message)
        warn_user(message, CompileWarning)

    def _shelves(self) -> Sequence[Shelf]:
        return (self._shelf,)

    def _close(self) -> None:
        super()._close()
        self._file.container.close()
        del self._file, self._shelf


class _EmbeddedPartitions:
    """The file's bytes, for a plan that is made anew. One stale provider costs the others nothing.

    Attributes:
        refusal: Why a provider would not load its bytes, if one would not.
    """

    def __init__(self, file: CompiledFile) -> None:
        self._file = file
        self.loaded: set[tuple[str, str]] = set()
        self.refusal: Stale | None = None

    def load(self, provider: Provider, digest: str) -> Loaded | None:
        file = self._file
        section = file.partitions.get((provider.name, digest))
        if section is None or not file.snapshot.fits(provider):
            return None
        try:
            executable = load_executable(provider, file.container, section, may_map=False)
        except Stale as error:
            reraise_interruption()
            self.refusal = Stale(str(error))  # Without the traceback, which holds the bytes.
            return None
        except Damaged as error:
            raise unusable_file(file.name, error) from None
        self.loaded.add((provider.name, digest))
        return Loaded(executable, lambda: file.container.section(section))

    def save(self, provider: Provider, digest: str, executable: Executable) -> None:
        """The file is never written."""
