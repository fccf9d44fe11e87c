"""Cache keys: digests of everything, besides the graph, that compiled bytes depend on."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import json
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from blake3 import blake3

from epkit._plugins import registry
from epkit._plugins.options import EMULATE
from epkit._plugins.provider import Provider
from epkit_graph.support.interruptions import ignoring

_COMPILING_PACKAGES = ("epkit", "epkit_graph", "epkit_toolkit")
_MAX_STAMPED_FILES = 2000
_RUN_TIME_ENTRIES = ("session.disable_cpu_ep_fallback", "session.intra_op", "session.inter_op")


def key_of(*parts: object) -> str:
    """A digest of JSON values."""
    return blake3(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def target_of(provider: Provider) -> dict[str, Any]:
    """What a provider's bytes are made for, in terms that hold on another machine too."""
    distribution = registry.distribution_of(provider.name)
    options = provider.option_values()
    return {
        "version": distribution[1] if distribution else None,
        "device": provider.device.identity,
        "options": {name: repr(value) for name, value in options.items() if name != EMULATE},
        "optimization": provider.settings.optimize,
        "config entries": {
            key: value
            for key, value in provider.settings.config.items()
            if not key.startswith(_RUN_TIME_ENTRIES)
        },
    }


def local_target_of(provider: Provider) -> str:
    """A digest of `target_of` and of the code's files, which can change without a new version."""
    implementation = provider.plugin.implementation
    if isinstance(implementation, ModuleType):
        module, name = implementation.__name__, ""
    else:
        module, name = type(implementation).__module__, type(implementation).__qualname__
    device = provider.device
    return key_of(
        provider.name,
        target_of(provider),
        [device.name, device.emulated, provider.precision],
        [name, stamp_of_code(module), stamp_of_epkit()],
    )


@functools.cache
def stamp_of_epkit() -> str:
    """The sizes and dates of the files of epkit's own code that takes part in compiling."""
    specs = filter(None, map(importlib.util.find_spec, _COMPILING_PACKAGES))
    folders = [folder for spec in specs for folder in spec.submodule_search_locations or ()]
    stamps: list[tuple[str, int, int]] = []
    with ignoring(OSError):
        stamps.extend(_stamps_within(folders))
    return key_of(stamps)


@functools.cache
def stamp_of_code(module: str) -> str:
    """The sizes and dates of a module's file, or of its whole package if it heads one."""
    found = sys.modules.get(module)
    stamps: list[tuple[str, int, int]] = []
    with ignoring(OSError):
        if folders := [*getattr(found, "__path__", ())]:
            stamps.extend(itertools.islice(_stamps_within(folders), _MAX_STAMPED_FILES))
        elif file := getattr(found, "__file__", None):
            stamps.append(_stamp(file))
    return key_of(stamps)


def _stamps_within(folders: list[str]) -> Iterator[tuple[str, int, int]]:
    for folder in folders:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.name == "__pycache__" or entry.name.startswith("."):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _stamps_within([entry.path])
            elif entry.is_file():
                yield _stamp(entry.path)


def _stamp(path: str) -> tuple[str, int, int]:
    status = os.stat(path)
    return path, status.st_size, status.st_mtime_ns
