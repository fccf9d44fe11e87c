"""Finds a node's rule and applies it."""

from __future__ import annotations

import importlib
import pkgutil

from epkit.sdk import Graph, InvalidInput, InvalidModel, Node
from epkit_toolkit._decompositions import families
from epkit_toolkit._decompositions.builder import Declined
from epkit_toolkit._decompositions.primitives import NEWEST_OPSET, why_not_primitive
from epkit_toolkit._decompositions.rules import RULES

for _family in pkgutil.iter_modules(families.__path__):
    importlib.import_module(f"{families.__name__}.{_family.name}")


def decompose(node: Node) -> Graph | None:
    """Simpler nodes that compute the same, for `epkit_decompose` to return.

    It gives `None` for a primitive, and for a node that no rule expresses exactly. The nodes may
    need decomposing in turn: all end in the `PRIMITIVES`, and in arithmetic on shapes.
    """
    rule = RULES.get(node.op)
    if rule is None or node.version > NEWEST_OPSET or why_not_primitive(node) is None:
        return None
    try:
        return rule.apply(node)
    except Declined:
        return None
    except (InvalidInput, InvalidModel, OverflowError):
        return None  # The simpler operators lack its types, or whoever runs it will report it.
