"""What a model takes and gives, and the ways in which a user may ask for it to be planned."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from epkit._planning.buckets import Buckets
from epkit._planning.plan import Slot
from epkit.sdk import ValueType
from epkit_graph.support.frozen import frozen


@frozen(kw_only=True)
class ModelMetadata:
    """What a model says about itself."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class Input(NamedTuple):
    """An input of a model. One that has a default is an overridable initializer."""

    name: str
    type: ValueType | None
    has_default: bool


@frozen()
class Interface:
    """All that users can ask a session about its model. It holds nothing of the graph."""

    inputs: list[Input]
    outputs: list[Slot]
    metadata: ModelMetadata

    def has_names_of(self, other: Interface) -> bool:
        """Whether the two have the same inputs and outputs, whatever their types."""
        return self._names() == other._names()

    def _names(self) -> tuple[list[tuple[str, bool]], list[str]]:
        inputs = [(each.name, each.has_default) for each in self.inputs]
        return inputs, [each.name for each in self.outputs]


@frozen()
class NodeRule:
    """Nodes that only one provider may take, if it `pins`, or else that this one may not take."""

    provider: str
    pins: bool
    names: frozenset[str]
    ops: frozenset[str]


@frozen()
class Constraints:
    """What a user has fixed where the model leaves it free: sizes, and the places of nodes.

    Attributes:
        dimensions: Sizes by the name of a dimension.
        shapes: By the name of an input.
        denotations: Sizes by the denotation of a dimension, in upper case.
        rules: A later one overrides an earlier one.
        buckets: By dimension. They change no plan, so they are not compared.
    """

    dimensions: Mapping[str, int]
    shapes: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    denotations: Mapping[str, int] = dataclasses.field(default_factory=dict)
    rules: tuple[NodeRule, ...] = ()
    buckets: Mapping[str, Buckets] = dataclasses.field(default_factory=dict, compare=False)

    def __or__(self, later: Constraints) -> Constraints:
        return Constraints(
            {**self.dimensions, **later.dimensions},
            {**self.shapes, **later.shapes},
            {**self.denotations, **later.denotations},
            (*(rule for rule in self.rules if rule not in later.rules), *later.rules),
            {**self.buckets, **later.buckets},
        )


class Variant(NamedTuple):
    """How the plan for an unusual run differs from the model's ordinary plan.

    Attributes:
        overridden: The initializers that are fed. The others are constants.
        probes: Inner values to give after the model's own outputs.
    """

    overridden: frozenset[str] = frozenset()
    probes: tuple[str, ...] = ()


PLAIN = Variant()
"""Stands for the ordinary plan."""
