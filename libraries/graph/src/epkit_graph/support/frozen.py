"""Frozen dataclasses that cost little to define.

`dataclass(frozen=True)` compiles six functions for each class that it defines. For all of epkit's
classes that adds about 35 ms, or a fifth, to a process that starts a small model from the cache.
Here only `__init__` is compiled, when it is first used. The classes are still dataclasses, so
`fields`, `replace` and `asdict` work.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, dataclass_transform

_Class = TypeVar("_Class")


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(
    *, eq: bool = True, kw_only: bool = False, slots: bool = False
) -> Callable[[type[_Class]], type[_Class]]:
    """As `dataclass(frozen=True, ...)`. A class's own `__init__` or `__repr__` is kept."""

    def decorate(plain: type[_Class]) -> type[_Class]:
        # Without a docstring, `dataclass` would spend time generating one.
        plain.__doc__ = plain.__doc__ or plain.__name__
        cls = dataclasses.dataclass(init=False, repr=False, eq=False, kw_only=kw_only, slots=slots)(
            plain
        )
        methods: dict[str, Any] = {
            "__init__": _InitOnDemand(cls),
            "__setattr__": _refuse_change,
            "__delattr__": _refuse_change,
            "__getstate__": _get_state,
            "__setstate__": _set_state,
            **({"__repr__": _repr} if cls.__repr__ is object.__repr__ else {}),
            **(_comparisons(cls) if eq else {}),
        }
        for name, method in methods.items():
            if name not in vars(cls):
                setattr(cls, name, method)
        return cls

    return decorate


class _InitOnDemand:
    """A descriptor that compiles the real `__init__` on first use, and replaces itself with it."""

    def __init__(self, cls: type[Any]) -> None:
        self._cls = cls

    def __get__(self, instance: object, owner: type[Any]) -> Any:
        init = self._cls.__init__ = _compile_init(self._cls)
        return init.__get__(instance, owner)


class _Factory:
    """The default of a parameter whose field has a `default_factory`."""

    def __repr__(self) -> str:
        return "<factory>"


def _compile_init(cls: type[Any]) -> Any:
    scope: dict[str, Any] = {"_set": object.__setattr__}
    positional: list[str] = ["self"]
    keywords: list[str] = []
    body = []
    for field in dataclasses.fields(cls):
        name = parameter = value = field.name
        if field.default_factory is not dataclasses.MISSING:
            scope[f"_default_{name}"], scope[f"_make_{name}"] = _Factory(), field.default_factory
            value = f"_make_{name}() if {name} is _default_{name} else {name}"
        elif field.default is not dataclasses.MISSING:
            scope[f"_default_{name}"] = field.default
        if f"_default_{name}" in scope:
            parameter += f"=_default_{name}"
        (keywords if field.kw_only else positional).append(parameter)
        body.append(f"_set(self, {name!r}, {value})")
    parameters = ", ".join([*positional, "*", *keywords] if keywords else positional)
    exec(f"def __init__({parameters}): {'; '.join(body)}", scope)
    init = scope["__init__"]
    init.__qualname__ = f"{cls.__qualname__}.__init__"
    return init


def _comparisons(cls: type[Any]) -> dict[str, Any]:
    compared = (field.name for field in dataclasses.fields(cls) if field.compare)
    contents = operator.attrgetter(*compared)

    def equal(self: object, other: object) -> Any:
        return contents(self) == contents(other) if type(other) is type(self) else NotImplemented

    return {"__eq__": equal, "__hash__": lambda self: hash(contents(self))}


def _repr(self: Any) -> str:
    shown = (field.name for field in dataclasses.fields(self) if field.repr)
    arguments = ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)
    return f"{type(self).__qualname__}({arguments})"


def _refuse_change(self: object, name: str, value: object = None) -> NoReturn:
    raise dataclasses.FrozenInstanceError(f"cannot change {name!r} of a {type(self).__name__}")


def _get_state(self: Any) -> dict[str, Any]:
    return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


def _set_state(self: object, state: dict[str, Any]) -> None:
    for name, value in state.items():
        object.__setattr__(self, name, value)
