"""The table of rules, and what a rule is told."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from epkit_tools.conformance._graphs.arithmetic import Arithmetic
from epkit_tools.conformance._graphs.bounds import Bounds
from epkit_tools.conformance._graphs.graph import Node

Rule: TypeAlias = Callable[..., Bounds | list[Bounds]]
"""Takes a `Call`, and then the bounds of each input, or `None` for one that is left out."""

RULES: dict[str, Rule] = {}

_R = TypeVar("_R", bound=Rule)


class Call(NamedTuple):
    node: Node
    math: Arithmetic

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.node.attributes.get(attribute, default)

    def constant(self, index: int) -> Any:
        """An input that no provider rounds, such as an exponent, as a number or a list."""
        tensor = self.node.inputs[index]
        assert tensor is not None
        assert tensor.constant is not None
        return tensor.constant.tolist()

    def axes(self, given: Bounds | None) -> tuple[int, ...]:
        """From the input, or from the attribute that older opsets have in its place."""
        return tuple(self.get("axes", ()) if given is None else integers(given))


def rule(*operators: str) -> Callable[[_R], _R]:
    def enter(function: _R) -> _R:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return enter


def integers(bounds: Bounds) -> list[int]:
    return [int(value) for value in bounds.low.ravel()]
