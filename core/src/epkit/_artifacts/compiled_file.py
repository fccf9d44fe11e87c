"""The file that `epkit.compile` writes: a plan, its executables, and the source model."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from epkit._artifacts.container import (
    Container,
    Damaged,
    OtherVersion,
    Writer,
    expecting_damage,
)
from epkit._artifacts.embedded import EmbeddedFiles, SectionStorage
from epkit._artifacts.keys import target_of
from epkit._artifacts.model_file import ModelFile
from epkit._artifacts.partition_cache import Stale, load_executable
from epkit._artifacts.plan_format import add_executables, decode_constraints, encode_constraints
from epkit._artifacts.stored_plan import StoredPlan, encode_stored_plan
from epkit._events import SessionDiagnostics
from epkit._planning.compilation import Compiled, ExecutableCache, Loaded
from epkit._planning.interface import Constraints, Interface
from epkit._planning.plan import Plan
from epkit._plugins.provider import Provider
from epkit._plugins.provider_list import ProviderList
from epkit._plugins.requests import Requests
from epkit._warnings import warn_user
from epkit.errors import CompileWarning, InvalidModel
from epkit.sdk import Executable
from epkit_graph.load.storage import blocks_of
from epkit_graph.support.interruptions import reraise_interruption
from epkit_platform import open_for_reading

_KIND = "compiled model"


def write_compiled_file(
    writer: Writer,
    source: ModelFile,
    constraints: Constraints,
    plan: Plan,
    interface: Interface,
    providers: ProviderList,
    specializations: Sequence[Plan],
) -> None:
    sections = add_executables(plan, writer)
    contents = {
        **encode_stored_plan(plan, interface, providers, target_of, sections, writer),
        "requests": [
            [name, {key: _as_json(value) for key, value in options.items()}]
            for name, options in providers.requests.items()
        ],
        "partitions": _by_digest(sections),
        "specializations": [
            stored
            for each in specializations
            for stored in _by_digest(add_executables(each, writer, needs_digest=True))
        ],
        "model": writer.add_blocks(blocks_of(source.storage)),
        "external": {
            location: writer.add_blocks(blocks_of(storage))
            for location, storage in source.external.opened.items()
        },
        "sizes": encode_constraints(constraints),
    }
    writer.finish(_KIND, contents)


def _by_digest(sections: Mapping[Compiled, int]) -> list[tuple[str, str, int]]:
    return [(each.provider.name, each.digest, at) for each, at in sections.items() if each.digest]


def _read_digests(stored: Any) -> dict[tuple[str, str], int]:
    return {(str(provider), str(digest)): section for provider, digest, section in stored}


def _as_json(option: object) -> object:
    """Any other value is stored as text, which core converts back to the option's type."""
    if isinstance(option, os.PathLike):
        return os.fsdecode(option)
    return option if option is None or type(option) in (bool, int, float, str) else str(option)


class CompiledFile:
    """An open compiled file. Each large part is read only when it is needed.

    Attributes:
        source: The model that it was compiled from.
        requests: The providers that it was compiled for, as they were listed.
        partitions: For the partitions of providers that compile slowly, the number of each one's
            section, by the provider's name and the partition's digest.
        specializations: The same for the plans that were made for buckets.
    """

    def __init__(self, model: str | bytes) -> None:
        path = model if isinstance(model, str) else None
        self.name = "the compiled model" if path is None else path
        self.container = container = self._open(model)
        try:
            if container.kind != _KIND:
                raise Damaged(f"is a cache entry of kind {container.kind!r}, not a {_KIND}")
            self.stored = StoredPlan(container, target_of)
            with expecting_damage():
                contents = container.contents
                external = {
                    location: SectionStorage(container, number, self.name)
                    for location, number in contents["external"].items()
                }
                storage = SectionStorage(container, contents["model"], self.name)
                self.source = ModelFile(storage, EmbeddedFiles(external), path)
                self.constraints = decode_constraints(contents["sizes"])
                self.requests: Requests = {str(n): dict(each) for n, each in contents["requests"]}
                self.partitions = _read_digests(contents["partitions"])
                self.specializations = _read_digests(contents.get("specializations", ()))
        except Damaged as error:
            container.close()
            raise self.unusable(error) from None

    def unusable(self, error: Damaged) -> InvalidModel:
        remedy = "Upgrade epkit, or compile" if isinstance(error, OtherVersion) else "Compile"
        return InvalidModel(f"{self.name} {error}. {remedy} the model again.")

    def close(self) -> None:
        self.container.close()

    def _open(self, model: str | bytes) -> Container:
        try:
            opened = model if isinstance(model, bytes) else open_for_reading(model)
            return Container(opened, self.name)
        except Damaged as error:
            raise self.unusable(error) from None
        except OSError as error:
            raise InvalidModel(f"cannot read {self.name}: {error.strerror}") from error


class CompiledPlan:
    """The `PlanStore` in a compiled file. It warns whenever the file does not spare the compile."""

    def __init__(
        self,
        file: CompiledFile,
        source: ModelFile,
        constraints: Constraints,
        diagnostics: SessionDiagnostics,
    ) -> None:
        """`source` and `constraints` are the file's own, with what the session has changed."""
        fits = source.storage is file.source.storage and constraints == file.constraints
        self._file = file
        self._diagnostics = diagnostics
        self._partitions = _EmbeddedPartitions(file)
        self._has_warned = False
        self.interface = file.stored.interface if fits else None
        self.requests = file.requests
        self.executable_caches: Sequence[ExecutableCache] = (self._partitions,)

    def load(self, providers: ProviderList) -> Plan | None:
        """Gives `None` without a warning if only some of the partitions could be stored."""
        file, self._has_warned = self._file, False
        try:
            if self.interface is None:
                raise Stale(
                    "was compiled for other sizes of the free dimensions, "
                    "or for other pins, weights or seeds"
                )
            return file.stored.restore(providers, self._diagnostics)
        except Stale as error:
            reraise_interruption()
            self._warn(error)
            return None
        except Damaged as error:
            raise file.unusable(error) from None
        except OSError as error:
            raise InvalidModel(f"cannot read {file.name}: {error.strerror}") from error

    def save(self, plan: Plan, interface: Interface, providers: ProviderList) -> None:
        """The file is never written. This warns if the new plan left stored partitions unused."""
        if not self._has_warned and self._file.partitions.keys() - self._partitions.loaded:
            cut_otherwise = Stale("holds partitions that are cut otherwise now")
            self._warn(self._partitions.refusal or cut_otherwise)

    def close(self) -> None:
        self._file.close()

    def _warn(self, why: Stale) -> None:
        self._has_warned = True
        message = (
            f"{self._file.name} {why}, so it is compiled again from the source model that it "
            "holds. Remedy: run `epkit compile` on it, for the providers in use here."
        )
        self._diagnostics.fallback(message)
        warn_user(message, CompileWarning)


class _EmbeddedPartitions:
    """Offers the file's executables to a plan that is made anew.

    So if one provider's bytes are stale, the other providers still need not compile.

    Attributes:
        refusal: Why a provider would not load its bytes, if one would not.
    """

    def __init__(self, file: CompiledFile) -> None:
        self._file = file
        self.loaded: set[tuple[str, str]] = set()
        self.refusal: Stale | None = None

    def load(self, provider: Provider, digest: str) -> Loaded | None:
        file = self._file
        key = provider.name, digest
        section = file.partitions.get(key, file.specializations.get(key))
        if section is None or not file.stored.was_made_for(provider):
            return None
        try:
            executable = load_executable(provider, file.container, section, may_map=False)
        except Stale as error:
            reraise_interruption()
            self.refusal = Stale(str(error))  # Without the traceback, which holds the bytes.
            return None
        except Damaged as error:
            raise file.unusable(error) from None
        self.loaded.add(key)
        return Loaded(executable, lambda: file.container.section(section))

    def save(
        self, provider: Provider, digest: str, executable: Executable, is_specialized: bool
    ) -> None:
        """The file is never written."""
