"""Reading a list of providers, in the forms that onnxruntime takes and from the environment."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from epkit._plugins import registry
from epkit._plugins.files import resolve_or_import
from epkit._plugins.options import EMULATE, run_time_names
from epkit._plugins.plugin import Plugin
from epkit.errors import InvalidModel, InvalidOption

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]
Requests: TypeAlias = dict[str, dict[str, object]]
"""Options by short name, in the user's order."""

VARIABLE = "EPKIT_PROVIDERS"

# A path may hold the characters that otherwise end a name, as in `C:\chip\provider.py:level=2`.
_NAME = re.compile(r"(?![\w.-]+(=|:[^\\/])).+?\.py(?=:|$)|[^:=]*(?=:|$)")


def read_requests(
    providers: Providers | None, provider_options: Sequence[Mapping[str, Any]] | None
) -> Requests:
    """The providers that were asked for. Empty if the choice is left to epkit."""
    if text := os.environ.get(VARIABLE, "").strip():
        try:
            return _resolve(_parse(text))
        except InvalidOption as error:
            raise InvalidOption(f"{VARIABLE}={text}: {error.cause}") from None

    if isinstance(providers, str | Mapping) or not isinstance(providers, Iterable | None):
        raise InvalidOption(f'providers must be a list, such as ["cpu"], not {providers!r}')
    entries = list(providers or ())
    if not provider_options:
        return _resolve(_as_pair(entry) for entry in entries)
    if not isinstance(provider_options, Sequence) or len(provider_options) != len(entries):
        raise InvalidOption("provider_options must be a list with one dict for each provider")
    if not all(isinstance(entry, str) for entry in entries):
        raise InvalidOption("give options in providers or in provider_options, not in both")
    return _resolve(_as_pair(pair) for pair in zip(entries, provider_options, strict=True))


def _as_pair(entry: object) -> tuple[str, Mapping[str, object]]:
    match entry:
        case str(name) | (str(name), None):
            return name, {}
        case (str(name), Mapping() as options):
            return name, options
    raise InvalidOption(f"a provider is a name, or a name and a dict of options, not {entry!r}")


def _parse(text: str) -> list[tuple[str, dict[str, object]]]:
    """Read `qnn:emulate=true,soc=57,cpu`, where a semicolon may stand for any comma."""
    pairs: list[tuple[str, dict[str, object]]] = []
    for word in filter(None, map(str.strip, re.split("[,;]", text))):
        if name := _NAME.match(word):
            pairs.append((name[0], {}))
        key, equals, value = word[name.end() + 1 if name else 0 :].partition("=")
        if equals and not pairs:
            raise InvalidOption(f"option {key!r} comes before any provider")
        if equals:
            pairs[-1][1][key] = value
        elif key:
            raise InvalidOption(f"option {key!r} has no value")
    return pairs


def _resolve(pairs: Iterable[tuple[str, Mapping[str, object]]]) -> Requests:
    requests: Requests = {}
    for name, options in pairs:
        first = requests.setdefault(resolve_or_import(name), dict(options))
        if options and first != options:
            raise InvalidOption(f"provider {name!r} is listed twice, with different options")
    return requests


def complete_requests(given: Requests, stored: Requests) -> Requests:
    """Take what the user left out, the list or a provider's options, from a compiled file.

    Run-time options are laid over the file's, and any other option replaces them all.
    """
    for name in stored.keys() - registry.known_names():
        if ".py" in name:  # Were it passed on, as by pickling the session, it would be imported.
            raise InvalidModel(f"the compiled file names a Python file, {name!r}, as a provider")
    completed = {}
    for name, options in given.items():
        usual = _run_time_names_of(name) if options and name in stored else {}
        replaced = {EMULATE, *(usual.get(key, key) for key in options)}
        defaults = {
            k: v for k, v in stored.get(name, {}).items() if usual.get(k, k) not in replaced
        }
        completed[name] = options if options.keys() - {EMULATE, *usual} else defaults | options
    return completed or stored


def without_run_time_options(requests: Requests) -> Requests:
    kept: Requests = {}
    for name, options in requests.items():
        run_time = _run_time_names_of(name) if options else {}
        kept[name] = {key: value for key, value in options.items() if key not in run_time}
    return kept


def _run_time_names_of(provider: str) -> dict[str, str]:
    plugin = registry.load(provider)
    return run_time_names(plugin) if isinstance(plugin, Plugin) else {}


def files_named_in(requests: Requests) -> list[str]:
    """The options' values that may be paths. A provider may read any of them."""
    values = (value for options in requests.values() for value in options.values())
    return [os.fsdecode(value) for value in values if isinstance(value, str | os.PathLike)]
