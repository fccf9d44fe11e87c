"""Turning what a user wrote into a provider's typed options."""

from __future__ import annotations

import dataclasses
import numbers
import os
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from epkit._plugins.plugin import Plugin, guard, suggest
from epkit.errors import InvalidOption, ProviderError

EMULATE = "emulate"
"""The one option that every provider has, and that core itself acts on."""

OTHERS = "others"
"""In a field's metadata, marks the dict that takes the options which have no field."""

RUN_TIME = "run_time"
"""In a field's metadata, marks an option that compiled bytes do not depend on."""

_TRUTH = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}
_TYPE_WORDS = {bool: "true or false", int: "an integer", float: "a number", str: "text"}


def wants_emulation(plugin: Plugin, given: Mapping[str, object]) -> bool:
    with guard(plugin.name, "reading its options"):
        return bool(convert(EMULATE, given.get(EMULATE, False), bool))


def fields_of(plugin: Plugin) -> list[dataclasses.Field[Any]]:
    declared = plugin.description.options
    return [field for field in dataclasses.fields(declared) if field.init] if declared else []


def run_time_names(plugin: Plugin) -> dict[str, str]:
    """Each spelling of the options that compiled bytes do not depend on, and its usual one."""
    names = {name: name for name in plugin.description.ignored_options}
    for field in (field for field in fields_of(plugin) if field.metadata.get(RUN_TIME)):
        if (others := field.metadata.get(OTHERS)) is None:
            names |= dict.fromkeys((field.name, *field.metadata.get("aliases", ())), field.name)
        elif others is not True:
            names |= {name: name for name in others}
    return names


def parse_options(plugin: Plugin, given: Mapping[str, object]) -> Any:
    """An instance of the provider's options, or `None` if it declares none."""
    declared, ignored = plugin.description.options, plugin.description.ignored_options
    with guard(plugin.name, "reading its options"):
        fields = fields_of(plugin)
        annotations = typing.get_type_hints(declared) if declared else {}
        collectors = ((f.name, f.metadata[OTHERS]) for f in fields if f.metadata.get(OTHERS))
        collector, collected = next(collectors, (None, ()))
        spellings = {
            spelling: field.name
            for field in fields
            if field.name != collector
            for spelling in (field.name, *field.metadata.get("aliases", ()))
        }
        others: dict[str, str] = {}
        arguments: dict[str, object] = {} if collector is None else {collector: others}
        for key, value in given.items():
            name = spellings.get(key)
            if name is None and (key == EMULATE or key in ignored):
                continue
            if name is None and (collected is True or key in collected):
                others[str(key)] = (
                    os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
                )
                continue
            if name is None:
                known = sorted({EMULATE, *spellings.values()})
                hint = suggest(str(key), [*known, *spellings, *ignored])
                raise InvalidOption(f"unknown option {key!r}{hint}; it has: {', '.join(known)}")
            if name in arguments:
                raise InvalidOption(f"option {name!r} is given twice, once under another name")
            arguments[name] = convert(key, value, annotations[name])
        return declared(**arguments) if declared else None


def convert(key: str, value: object, annotation: Any) -> object:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        members = [member for member in typing.get_args(annotation) if member is not type(None)]
        if len(members) == 1:
            # "None" is what the value becomes in a program that turns all its options into text.
            absent = value is None or (isinstance(value, str) and value in ("", "None"))
            return None if absent else convert(key, value, members[0])

    if typing.get_origin(annotation) is Literal:
        choices = typing.get_args(annotation)
        for choice in choices:
            if str(choice).lower() == str(value).lower():
                return choice
        wanted = f"one of {', '.join(map(repr, choices))}"
    elif annotation in _TYPE_WORDS:
        try:
            return _convert_scalar(value, annotation)
        except (ValueError, KeyError):
            wanted = _TYPE_WORDS[annotation]
    else:
        raise ProviderError(f"option {key!r} is declared as {annotation}, which options cannot be")
    raise InvalidOption(f"option {key!r} must be {wanted}, not {value!r}")


def _convert_scalar(value: object, target: type) -> object:
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    if not isinstance(value, str | numbers.Real | np.bool_):
        raise ValueError(value)
    if target is bool:
        return _TRUTH[str(value).strip().lower()]
    if target is int and isinstance(value, bool):
        return int(value)
    return target(str(value))
