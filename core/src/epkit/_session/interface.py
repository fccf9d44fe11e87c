"""What a session knows of a model without its graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from epkit._planning.plan import Slot
from epkit._planning.saving import decode_slots, decode_type, encode_slots, encode_type
from epkit._session.feeds import InputCheck
from epkit._session.options import SessionOptions
from epkit._session.signature import ModelMetadata, Signature
from epkit_graph.support.frozen import frozen


@frozen()
class Sizes:
    """What has been fixed beyond the model's own declarations.

    Attributes:
        dimensions: By the name of a dimension.
        shapes: By the name of an input.
        denotations: By the denotation of a dimension, in upper case.
    """

    dimensions: Mapping[str, int]
    shapes: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    denotations: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(options: SessionOptions) -> Sizes:
        return Sizes(options._dimensions, {}, options._denotations)

    def __or__(self, later: Sizes) -> Sizes:
        return Sizes(
            {**self.dimensions, **later.dimensions},
            {**self.shapes, **later.shapes},
            {**self.denotations, **later.denotations},
        )

    def encode(self) -> dict[str, Any]:
        return {
            "dimensions": dict(self.dimensions),
            "shapes": dict(self.shapes),
            "denotations": dict(self.denotations),
        }

    @staticmethod
    def decode(stored: Any) -> Sizes:
        return Sizes(
            {name: int(size) for name, size in stored["dimensions"].items()},
            {name: tuple(map(int, shape)) for name, shape in stored["shapes"].items()},
            {name: int(size) for name, size in stored.get("denotations", {}).items()},
        )


@frozen()
class Interface:
    """All that users can ask a session about its model."""

    signature: Signature
    metadata: ModelMetadata
    outputs: list[Slot]

    def encode(self) -> dict[str, Any]:
        inputs = self.signature.inputs.values()
        return {
            "inputs": [[each.name, encode_type(each.type), each.has_default] for each in inputs],
            "outputs": encode_slots(self.outputs),
            "metadata": dataclasses.asdict(self.metadata),
        }

    @staticmethod
    def decode(stored: Any) -> Interface:
        inputs = [
            InputCheck(str(name), decode_type(declared), bool(has_default))
            for name, declared, has_default in stored["inputs"]
        ]
        outputs = decode_slots(stored["outputs"])
        signature = Signature(inputs, [slot.name for slot in outputs])
        return Interface(signature, ModelMetadata(**stored["metadata"]), outputs)
