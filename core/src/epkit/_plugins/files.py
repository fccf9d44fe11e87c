"""Providers that are named by the path of a Python file.

Only a name that the user gives may be a path. The provider is then known by its short name, and
that is all that compiled files and pickled sessions hold: opening one never imports a file.
"""

from __future__ import annotations

import importlib.util
import os
import re
import sys
import traceback
from importlib.machinery import PathFinder
from types import ModuleType

from epkit._plugins import registry, sources
from epkit.errors import InvalidOption
from epkit_graph.support.concurrency import Lock
from epkit_graph.support.interruptions import reraise_interruption

_IF_TAKEN = "_file"

_lock = Lock()


def resolve_or_import(name: str) -> str:
    """As `registry.resolve`, but the path of a `.py` file is imported and registered, once."""
    if not (isinstance(name, str) and name.endswith(".py")) or name in registry.known_names():
        return registry.resolve(name)
    path = os.path.abspath(os.path.expanduser(name))
    if not os.path.isfile(path):
        raise InvalidOption(f"there is no provider file {name!r}")
    folder, module_name = os.path.split(path.removesuffix(".py"))
    if module_name == "__init__":
        folder, module_name = os.path.split(folder)
    short = re.sub(r"[^a-z0-9_-]|^(?=[^a-z])", _substitute, module_name.lower())
    with _lock:
        while short in registry.known_names() and not _is_registered_from(short, path):
            short += _IF_TAKEN
        if short not in registry.known_names():
            registry.register_provider(short, _import(path, folder, module_name))
    return registry.resolve(short)


def _substitute(unfit: re.Match[str]) -> str:
    """A provider's name starts with a letter, and has only a few kinds of characters."""
    return "file_" if unfit.start() == 0 else "_"


def _is_registered_from(name: str, path: str) -> bool:
    if registry.distribution_of(name) is not None:
        return False
    implementation = getattr(registry.load(name), "implementation", None)
    return _is_same_file(getattr(implementation, "__file__", None), path)


def _import(path: str, folder: str, name: str) -> ModuleType:
    """Its siblings come first while it is imported, as for a script, and last from then on."""
    while name in sys.modules or name in sys.stdlib_module_names:
        if _is_same_file(getattr(sys.modules.get(name), "__file__", None), path):
            return sys.modules[name]
        name += _IF_TAKEN
    importlib.invalidate_caches()
    _check_siblings(path, folder)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, folder)
    try:
        spec.loader.exec_module(module)
    except BaseException as error:
        sys.modules.pop(name, None)
        reraise_interruption()
        if not isinstance(error, Exception | SystemExit):
            raise
        raise InvalidOption(f"importing {path} raised {_described(error, folder)}") from error
    finally:
        sys.path.remove(folder)
    if folder not in sys.path:
        sys.path.append(folder)
    return module


def _check_siblings(path: str, folder: str) -> None:
    """Python would silently give it a module of the same name that is already imported."""
    waiting, seen = sources.imports_of(path), set(sys.stdlib_module_names)
    while waiting := waiting - seen:
        seen.add(name := waiting.pop())
        sibling = PathFinder.find_spec(name, [folder])
        if sibling is None or sibling.origin is None:
            continue
        waiting |= sources.imports_of(sibling.origin)
        loaded = getattr(sys.modules.get(name), "__file__", None)
        if name in sys.modules and not _is_same_file(loaded, sibling.origin):
            raise InvalidOption(
                f"{path} imports {sibling.origin}, but the module {name!r} is already "
                f"{loaded or 'imported'}; rename one of them"
            )


def _described(error: BaseException, folder: str) -> str:
    """The error, with the last line of the author's own that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename.startswith(os.path.join(folder, ""))]
    place = f" ({os.path.basename(own[-1].filename)}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{'' if isinstance(error, SyntaxError) else place}"


def _is_same_file(first: str | None, second: str) -> bool:
    return first is not None and os.path.realpath(first) == os.path.realpath(second)
