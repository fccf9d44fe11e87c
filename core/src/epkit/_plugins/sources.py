"""The files that a provider's code is made of, for cache keys.

Imports are read from the source, and not from `sys.modules`. So those inside functions count, and
what else the program has imported does not. Nothing is imported to find them.
"""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType

from epkit_graph.support.interruptions import ignoring

EPKIT_PACKAGES = ("epkit", "epkit_graph", "epkit_toolkit")
"""Those that take part in compiling for every provider."""

_CODE = (".py", ".so", ".pyd", ".dll", ".dylib")
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")

# Parsing would take longer than a start from the cache does. A match in a comment does no harm.
_IMPORT = re.compile(
    r"""\bfrom[ \t]+(?P<source>[\w.]+)[ \t]*\bimport\b
      | \bimport[ \t]+(?P<list>[\w., \t]+)
      | \b(?:import_module|__import__)\([ \t]*f?["'](?P<named>\w+)""",
    re.VERBOSE,
)


def files_of(implementation: object) -> list[str] | None:
    """The provider's own files, and those of all that they import; `None` if it has no file.

    A package counts as a whole. Of another installed distribution only the top file counts, which
    every new installation replaces.
    """
    is_named = isinstance(implementation, ModuleType | type)
    home = sys.modules.get(_module_name(implementation if is_named else type(implementation)))
    own = _own_files(implementation if isinstance(implementation, ModuleType) else home)
    if own is None:
        return None
    files = set(own)
    waiting = {name.partition(".")[0] for name in _modules_used_by(implementation)}
    waiting |= imports_of(*own)
    seen = {*EPKIT_PACKAGES, *sys.stdlib_module_names}
    while waiting := waiting - seen:
        seen.add(name := waiting.pop())
        file, folders = locate(name)
        if _INSTALLED.search(file or "".join(folders)):
            files.update([file] if file else [])
            continue
        found = {*filter(None, [file]), *files_within(folders, only_code=True)} - files
        files |= found
        waiting |= imports_of(*found)
    return sorted(files)


def imports_of(*files: str) -> set[str]:
    """The top-level names that the files import."""
    lines: set[str] = set()
    for file in (file for file in files if file.endswith(".py")):
        with ignoring(OSError), open(file, "rb", buffering=0) as source:
            text = source.read().decode(errors="replace").replace("\\\n", " ")
            lines.update(line for line in text.split("\n") if "import" in line)
    listed = {"".join(groups) for groups in _IMPORT.findall("\n".join(lines))}
    names = (part.strip() for each in listed for part in each.split(","))
    return {re.split(r"[.\s]", name)[0] for name in names} - {""}


def locate(name: str) -> tuple[str | None, list[str]]:
    """The file of a top-level module, and its folders if it is a package."""
    if name in sys.modules:
        members = getattr(sys.modules[name], "__dict__", {})
        return members.get("__file__"), list(members.get("__path__", ()))
    spec = importlib.util.find_spec(name)
    if spec is None:
        return None, []
    return spec.origin if spec.has_location else None, list(spec.submodule_search_locations or ())


def files_within(folders: Iterable[str], *, only_code: bool = False) -> Iterator[str]:
    for folder in folders:
        entries = []
        with ignoring(OSError):
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        for entry in entries:
            if entry.name == "__pycache__" or entry.name.startswith("."):
                continue
            if not entry.is_dir(follow_symlinks=False):
                if not only_code or entry.name.endswith(_CODE):
                    yield entry.path
            elif not only_code or entry.name.isidentifier():
                yield from files_within([entry.path], only_code=only_code)


def _own_files(module: ModuleType | None) -> list[str] | None:
    """With data files too, if the module heads a package: they may be kernels or tables."""
    if module is not None and module.__name__ in sys.stdlib_module_names:
        return []  # A `SimpleNamespace`, say. Its hooks tell where its code is.
    if folders := list(getattr(module, "__path__", ())):
        return list(files_within(folders))
    file = getattr(module, "__file__", None)
    if file is None or not os.path.isfile(file):
        return None
    package = [os.path.dirname(file)] if getattr(module, "__package__", None) else []
    return [file, *files_within(package, only_code=True)]


def _modules_used_by(implementation: object) -> Iterator[str]:
    """Those that define its classes, and the functions that it has been given."""
    kinds = (implementation if isinstance(implementation, type) else type(implementation)).__mro__
    yield from map(_module_name, kinds)
    if isinstance(implementation, ModuleType):
        yield implementation.__name__
        return
    for holder in (implementation, *kinds):
        for member in list(getattr(holder, "__dict__", {}).values()):
            for each in list(member.values()) if isinstance(member, Mapping) else [member]:
                if isinstance(each, ModuleType | FunctionType | MethodType | staticmethod | type):
                    yield _module_name(each)


def _module_name(code: object) -> str:
    name = code.__name__ if isinstance(code, ModuleType) else getattr(code, "__module__", None)
    return name or "builtins"
