"""Which providers exist. Everything here is read from metadata, until `load` imports just one."""

from __future__ import annotations

import functools
import re
import sys

from epkit._entry_points import EntryPoint, cached_entry_points
from epkit._plugins.plugin import Plugin, suggest
from epkit.errors import Error, InvalidOption
from epkit.sdk import Unavailable
from epkit_graph.support.concurrency import Lock
from epkit_graph.support.frozen import frozen
from epkit_graph.support.interruptions import reraise_interruption

_SUFFIX = "ExecutionProvider"
_FIND_ELSEWHERE = (
    "install a package that provides it, or take it off the list. With a build of onnxruntime "
    "that has it, the provider 'ort' serves it (`pip install \"epkit[ort-bare]\"`)"
)

_lock = Lock()
_registered: dict[str, Plugin] = {}
_loaded: dict[tuple[str, str], Plugin | Unavailable] = {}


@frozen()
class _Metadata:
    providers: dict[str, list[EntryPoint]]
    aliases: dict[str, str]
    fallbacks: tuple[str, ...]
    substitutes: tuple[str, ...]
    extras: dict[str, str]


@functools.lru_cache(maxsize=1)
def _scan(path: tuple[str, ...]) -> _Metadata:
    """Read the entry points, once for as long as `sys.path` stays the same."""
    points = cached_entry_points()

    def select(group: str) -> list[EntryPoint]:
        return [point for point in points if point.group == group]

    providers: dict[str, list[EntryPoint]] = {}
    for point in select("epkit.providers"):
        providers.setdefault(point.name.lower(), []).append(point)

    def ranked(group: str) -> tuple[str, ...]:
        pairs = sorted((int(p.name), p.value.lower()) for p in select(group) if p.name.isdecimal())
        return tuple(dict.fromkeys(name for _, name in pairs if name in providers))

    return _Metadata(
        providers=providers,
        aliases={point.name: point.value.lower() for point in select("epkit.aliases")},
        fallbacks=ranked("epkit.fallbacks"),
        substitutes=ranked("epkit.substitutes"),
        extras={point.name.lower(): point.value for point in select("epkit.extras")},
    )


def _metadata() -> _Metadata:
    return _scan(tuple(sys.path))


def installed_names() -> list[str]:
    """The providers that are installed or registered, whether or not they work."""
    return sorted(_metadata().providers.keys() | set(_registered))


def known_names() -> list[str]:
    """The installed providers, and those that an extra of epkit would install."""
    return sorted({*installed_names(), *_metadata().extras})


def fallback_names() -> tuple[str, ...]:
    """The providers that follow every list, in order."""
    return _metadata().fallbacks


def substitute_names() -> tuple[str, ...]:
    """The providers that may serve in the place of others, in order."""
    return _metadata().substitutes


def resolve(name: str) -> str:
    """The short name for any spelling of a provider's name.

    A name in onnxruntime's style is always accepted, since programs list providers that they do
    not expect to find.
    """
    if not isinstance(name, str):
        raise InvalidOption(f"a provider's name must be a string, not {name!r}")
    lower, known = name.lower(), known_names()
    if lower in known:
        return lower
    for alias, target in _metadata().aliases.items():
        if alias.lower() == lower:
            return target
    if lower.endswith(_SUFFIX.lower()) and len(lower) > len(_SUFFIX):
        return lower[: -len(_SUFFIX)]
    hint = suggest(name, [*known, *map(long_name, known)])
    raise InvalidOption(
        f"there is no provider {name!r}{hint}; installed: {', '.join(installed_names()) or 'none'}"
    )


def long_name(name: str) -> str:
    """The name in onnxruntime's style."""
    aliases = (alias for alias, target in _metadata().aliases.items() if target == name)
    return next(aliases, name.capitalize() + _SUFFIX)


def distribution_of(name: str) -> tuple[str, str] | None:
    """The name and version of the distribution that installed a provider."""
    points = _metadata().providers.get(name)
    if not points or name in _registered:
        return None
    return points[0].distribution, points[0].version


def load(name: str) -> Plugin | Unavailable:
    """Import a provider, once. Whatever goes wrong concerns that provider alone."""
    if (registered := _registered.get(name)) is not None:
        return registered
    points = _metadata().providers.get(name)
    if not points:
        extra = _metadata().extras.get(name)
        remedy = f'pip install "epkit[{extra}]"' if extra else _FIND_ELSEWHERE
        return Unavailable(f"it is not installed{suggest(name, installed_names())}", remedy)
    if len({point.value for point in points}) > 1:
        rivals = " and ".join(point.distribution or point.value for point in points)
        return Unavailable(f"{rivals} each install a provider of that name", "uninstall one")
    key = (name, points[0].value)
    with _lock:
        if key not in _loaded:
            _loaded[key] = _import(name, points[0])
        return _loaded[key]


def _import(name: str, point: EntryPoint) -> Plugin | Unavailable:
    remedy = f"upgrade, reinstall or uninstall {point.distribution or point.value}"
    try:
        implementation = point.load()
    except (Exception, SystemExit) as error:
        reraise_interruption()
        cause = f"importing {point.value} raised {type(error).__name__}: {error}"
        return Unavailable(cause, remedy)
    try:
        return Plugin(name, implementation)
    except Error as error:
        reraise_interruption()
        return Unavailable(error.cause, remedy)


def register_provider(name: str, plugin: object) -> None:
    """Make `plugin`, a module or any object with provider hooks, usable as `name` in this process.

    Raises `ProviderError` if it breaks the contract, and `InvalidOption` if the name is taken.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_.-]*", name):
        raise InvalidOption(
            f"a provider's name is a letter and then letters, digits, '_', '.' or '-', not {name!r}"
        )
    name = resolve(name) if name.lower().endswith(_SUFFIX.lower()) else name.lower()
    with _lock:
        if name in installed_names():
            raise InvalidOption(f"there already is a provider {name!r}")
        _registered[name] = Plugin(name, plugin)


def unregister_provider(name: str) -> None:
    """Undo `register_provider`. Sessions that use the provider keep it."""
    if _registered.pop(resolve(name), None) is None:
        raise InvalidOption(f"provider {name!r} was not registered in this process")
