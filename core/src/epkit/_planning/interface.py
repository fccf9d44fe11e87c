"""What a model takes and gives, and the ways in which a user may ask for it to be planned."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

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
class Sizes:
    """The sizes that a user has fixed where the model leaves them free.

    Attributes:
        dimensions: By the name of a dimension.
        shapes: By the name of an input.
        denotations: By the denotation of a dimension, in upper case.
    """

    dimensions: Mapping[str, int]
    shapes: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    denotations: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def __or__(self, later: Sizes) -> Sizes:
        return Sizes(
            {**self.dimensions, **later.dimensions},
            {**self.shapes, **later.shapes},
            {**self.denotations, **later.denotations},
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
