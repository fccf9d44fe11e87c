"""Finds the entry points of epkit's groups, for providers and listeners.

`importlib_metadata` would add about 40 ms, or a quarter, to a process that starts a small model
from the cache. So ordinary folders on `sys.path` are read here. The library is used when the path
holds anything else, such as a zip file, or when a custom finder provides distributions.
"""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

from epkit_graph.support.interruptions import reraise_interruption

_PREFIX = "epkit."


class EntryPoint(NamedTuple):
    group: str
    name: str
    value: str
    distribution: str
    version: str

    def load(self) -> object:
        module, _, attributes = self.value.partition("[")[0].partition(":")
        names = filter(None, attributes.strip().split("."))
        return functools.reduce(getattr, names, importlib.import_module(module.strip()))


def find_entry_points() -> list[EntryPoint]:
    """In the order of `sys.path`. Of two distributions with one name, only the first counts."""
    return list(_from_folders() if _has_only_folders() else _from_library())


def cached_entry_points() -> tuple[EntryPoint, ...]:
    """Like `find_entry_points`, but read again only when `sys.path` has changed."""
    return _entry_points_on(tuple(sys.path))


@functools.lru_cache(maxsize=1)
def _entry_points_on(path: tuple[str, ...]) -> tuple[EntryPoint, ...]:
    return tuple(find_entry_points())


def _has_only_folders() -> bool:
    return not any(
        hasattr(finder, "find_distributions")
        and finder is not importlib.machinery.PathFinder
        and not type(finder).__module__.startswith("importlib_metadata")
        for finder in sys.meta_path
    ) and all(
        isinstance(path, str) and not path.endswith(".egg") and not os.path.isfile(path)
        for path in sys.path
    )


def _from_library() -> Iterator[EntryPoint]:
    import importlib_metadata

    for point in importlib_metadata.entry_points():
        if point.group.startswith(_PREFIX) and point.dist is not None:
            metadata = point.dist.metadata
            name, version = ((metadata and metadata.get(key)) or "" for key in ("Name", "Version"))
            yield EntryPoint(point.group, point.name, point.value, name, version)


def _from_folders() -> Iterator[EntryPoint]:
    seen = set()
    for root in sys.path:
        try:
            children = os.listdir(root or ".")
        except (OSError, ValueError):
            reraise_interruption()
            continue
        for child in children:
            stem, _, extension = child.lower().rpartition(".")
            if extension in ("dist-info", "egg-info"):
                name = stem.partition("-")[0].replace(".", "_")
                if name not in seen:
                    seen.add(name)
                    yield from _read_distribution(os.path.join(root, child))


def _read_distribution(folder: str) -> Iterator[EntryPoint]:
    text = _read(folder, "entry_points.txt")
    if f"[{_PREFIX}" not in text:
        return
    metadata = _read(folder, "METADATA") or _read(folder, "PKG-INFO")
    distribution, version = _field(metadata, "name"), _field(metadata, "version")
    group = ""
    for line in map(str.strip, text.splitlines()):
        name, equals, value = line.partition("=")
        if line.startswith("[") and line.endswith("]"):
            group = line.strip("[]")
        elif equals and group.startswith(_PREFIX) and not line.startswith("#"):
            yield EntryPoint(group, name.strip(), value.strip(), distribution, version)


def _field(metadata: str, name: str) -> str:
    fields = (line.partition(":") for line in metadata.partition("\n\n")[0].splitlines())
    return next((value.strip() for key, _, value in fields if key.lower() == name), "")


def _read(folder: str, name: str) -> str:
    try:
        with open(os.path.join(folder, name), "rb", buffering=0) as file:
            return file.read().decode(errors="replace").replace("\r\n", "\n")
    except OSError:
        reraise_interruption()
        return ""
