"""Describes the public API as text. Run this file to write that into `public_api.txt`.

It tells what users can call and read, and not how a class is made or where a name is defined.
"""

import ast
import contextlib
import enum
import importlib
import inspect
import io
import pkgutil
import re
import textwrap
from pathlib import Path

from epkit_tools.cli import main

PINNED = Path(__file__).with_suffix(".txt")

NAMES_ONLY = "epkit.sdk.toolkit"

MADE_BY_EPKIT = {
    *("Copy", "Declined", "Fallback", "PlacedNode", "PlacedPartition", "Placement", "RefusalGroup"),
    *("ModelMetadata", "NodeArg", "ProviderStats", "ProviderStatus", "RunInfo"),
    *("BackendRep", "CacheEntry", "IOBinding", "OrtValue"),
    *("Attachment", "Listener", "Process", "Profile", "Summary", "Total"),
    *("Graph", "Node", "Partition", "PartitionInfo", "Value"),
    *("OrtEpAssignedNode", "OrtEpAssignedSubgraph", "OrtEpDevice", "OrtHardwareDevice"),
    *("Case", "Example", "Report", "Result"),
}
"""Users get these and never construct them, so their constructors are free to change."""

ONLY_FOR_CORE = {
    *("Event.matches", "Event.weight", "PartitionInfo.of"),
    *("TraceFile.abandon", "TraceFile.write_lines"),
}
"""Members that core's modules share, and that are no part of the API."""

_FLAGS = r"^  (-[\w-]+(?:(?:,| /) -[\w-]+)*)( \S)?"
_PROTOCOLS = {"__array__", "__call__", "__dlpack__", "__dlpack_device__", "__enter__", "__iter__"}


def public_modules(package):
    yield package
    for found in pkgutil.iter_modules(getattr(importlib.import_module(package), "__path__", ())):
        if not found.name.startswith("_"):
            yield from public_modules(f"{package}.{found.name}")


def describe():
    """For each module and then the command line: a heading, and a line for each fact under it."""
    sections, homes = {}, {}
    for name in (*public_modules("epkit"), "epkit_onnxruntime", *public_modules("epkit_tools")):
        if lines := list(_module(importlib.import_module(name), homes)):
            sections[name] = lines
    sections["command line"] = list(_commands())
    return sections


def as_text(sections):
    return "\n".join(
        f"[{heading}]\n" + "".join(f"{line}\n" for line in lines)
        for heading, lines in sections.items()
    )


def _module(module, homes):
    hooks = [name for name in vars(module) if re.fullmatch(r"epkit_[a-z_]+", name)]
    for name in sorted({*getattr(module, "__all__", ()), *hooks}):
        item = getattr(module, name)
        if module.__name__ == NAMES_ONLY:
            yield name
        elif inspect.isroutine(item):
            yield f"{name}{_parameters(item)}"
        elif not inspect.isclass(item):
            yield name
        elif item in homes:
            yield f"{name} is {homes[item]}"
        else:
            homes[item] = f"{module.__name__}.{name}"
            yield from _class(item, is_event=module.__name__ == "epkit.sdk.events")


def _class(kind, is_event):
    if issubclass(kind, enum.Enum):
        yield f"enum {kind.__name__}"
        yield from (f"    {name} = {each.value!r}" for name, each in kind.__members__.items())
    else:
        yield f"class {kind.__name__}{_constructor(kind, is_event)}{_bases(kind)}"

    inherited = {name for base in kind.__mro__[1:] if _is_public(base) for name in _members(base)}
    for name in sorted(_members(kind) - inherited - set(getattr(kind, "__members__", ()))):
        if f"{kind.__name__}.{name}" in ONLY_FOR_CORE:
            continue
        member = getattr(kind, name, None)
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        yield f"    .{name}{_parameters(member) if is_method else ''}"


def _constructor(kind, is_event):
    is_made_by_epkit = kind.__name__ in MADE_BY_EPKIT or (is_event and hasattr(kind, "time_ns"))
    is_interface = inspect.isabstract(kind) or getattr(kind, "_is_protocol", False)
    if is_made_by_epkit or is_interface or issubclass(kind, Warning | dict):
        return ""
    return _parameters(kind)


def _bases(kind):
    """Those that `isinstance` and `except` may rely on."""
    bases = [
        base.__name__
        for base in kind.__mro__[1:]
        if _is_public(base) or (issubclass(base, Exception) and base is not Exception)
    ]
    return f": {', '.join(bases)}" if bases else ""


def _is_ours(kind):
    return kind.__module__.startswith("epkit")


def _is_public(kind):
    if not _is_ours(kind):
        return False
    exporters = ("epkit", "epkit.sdk", "epkit.sdk.events")
    return any(
        getattr(importlib.import_module(each), kind.__name__, 0) is kind for each in exporters
    )


def _members(kind):
    names = set()
    for owner in filter(_is_ours, kind.__mro__):
        names.update(vars(owner), inspect.get_annotations(owner), _set_on_self(owner))
    return {name for name in names if not name.startswith("_") or name in _PROTOCOLS}


def _set_on_self(kind):
    initializer = vars(kind).get("__init__")
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(initializer)))
    except (OSError, TypeError):  # It has none, or a generated one.
        return
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


def _parameters(function):
    """With neither annotations, nor defaults that are more than a plain value."""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_default(parameter.default))
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
        and (not parameter.name.startswith("_") or parameter.kind is parameter.VAR_POSITIONAL)
    ]
    return str(inspect.Signature(parameters))


class _Verbatim(str):
    __repr__ = str.__str__


def _default(value):
    if isinstance(value, enum.Enum):
        return _Verbatim(value.name)
    if value is inspect.Parameter.empty or isinstance(value, str | int | float | None):
        return value
    return _Verbatim("...")


def _help(*command):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        assert main([*command, "--help"]) == 0
    return text.getvalue()


def _commands():
    names = re.findall(r"^  (\w+)  ", _help().partition("Commands:")[2], re.MULTILINE)
    for command in [(), *((name,) for name in sorted(names))]:
        text = _help(*command)
        yield " ".join(["epkit", *command])
        for spellings, takes_value in re.findall(_FLAGS, text, re.MULTILINE):
            if spellings != "--help":
                yield f"    {spellings}{' VALUE' if takes_value else ''}"


if __name__ == "__main__":
    PINNED.write_text(as_text(describe()))
