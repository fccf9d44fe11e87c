"""Cache keys: digests of everything, besides the graph, that compiled bytes depend on."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import time
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from blake3 import blake3

from epkit._plugins import registry, sources
from epkit._plugins.options import EMULATE, fields_of, run_time_names
from epkit._plugins.plugin import Plugin
from epkit._plugins.provider import Provider
from epkit_graph.support.interruptions import ignoring

_STARTED_NS = time.time_ns()  # `import epkit` gets here, and every provider imports that.
_RUN_TIME_ENTRIES = ("session.disable_cpu_ep_fallback", "session.intra_op", "session.inter_op")

_stamps_of_plugins: weakref.WeakKeyDictionary[Plugin, str] = weakref.WeakKeyDictionary()


def key_of(*parts: object) -> str:
    """A digest of JSON values."""
    return blake3(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def target_of(provider: Provider) -> dict[str, Any]:
    """What a provider's bytes are made for, in terms that hold on another machine too."""
    distribution = registry.distribution_of(provider.name)
    options = {name: repr(value) for name, value in provider.option_values().items()}
    return {
        "version": distribution[1] if distribution else None,
        "device": provider.device.identity,
        "options": _compile_options(provider, options),
        "optimization": provider.settings.optimize,
        "config entries": {
            key: value
            for key, value in provider.settings.config.items()
            if not key.startswith(_RUN_TIME_ENTRIES)
        },
    }


def in_todays_terms(target: Mapping[str, Any], provider: Provider) -> Mapping[str, Any]:
    """A stored target, for a provider that may since have gained options, or run-time ones."""
    if not isinstance(target.get("options"), dict):
        return target
    fields = (
        each for each in fields_of(provider.plugin) if each.default is not dataclasses.MISSING
    )
    defaults = {field.name: repr(field.default) for field in fields}
    return {**target, "options": _compile_options(provider, defaults | target["options"])}


def _compile_options(provider: Provider, options: Mapping[str, str]) -> dict[str, str]:
    left_out = {EMULATE, *run_time_names(provider.plugin)}
    return {name: value for name, value in options.items() if name not in left_out}


def local_target_of(provider: Provider) -> str:
    """A digest of `target_of` and of the code's files, which can change without a new version."""
    plugin, device = provider.plugin, provider.device
    if plugin not in _stamps_of_plugins:
        _stamps_of_plugins.setdefault(plugin, _stamp_of_code(plugin.implementation))
    return key_of(
        provider.name,
        target_of(provider),
        [device.name, device.emulated, provider.precision],
        [type(plugin.implementation).__qualname__, _stamps_of_plugins[plugin], stamp_of_epkit()],
    )


@functools.cache
def stamp_of_epkit() -> str:
    """The sizes and dates of the files of epkit's own code that takes part in compiling."""
    folders = (folder for name in sources.EPKIT_PACKAGES for folder in sources.locate(name)[1])
    return key_of(_stamps(sources.files_within(folders)))


def _stamp_of_code(implementation: object) -> str:
    """Where the files cannot tell what code is running, no other provider gets the same stamp.

    That is so for a notebook's cell, and for a file that may have changed since it was imported.
    """
    files = sources.files_of(implementation)
    stamps, now = _stamps(files or ()), time.time_ns()
    if files is None or any(_STARTED_NS < modified <= now for _, _, modified in stamps):
        return os.urandom(16).hex()
    return key_of(stamps)


def _stamps(files: Iterable[str]) -> list[tuple[str, int, int]]:
    stamps = []
    for file in files:
        with ignoring(OSError):
            status = os.stat(file)
            stamps.append((file, status.st_size, status.st_mtime_ns))
    return stamps
