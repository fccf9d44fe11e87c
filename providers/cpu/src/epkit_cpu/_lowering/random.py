"""Random operators."""

from __future__ import annotations

from epkit.sdk import DataType, Node
from epkit_cpu._builder import Builder, required, result_type
from epkit_cpu._registry import direct, lowers


@lowers("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def _random_tensor(builder: Builder, node: Node) -> None:
    attributes = {**node.attributes, "dtype": int(result_type(node))}
    builder.emit(node.op_type, node.inputs, node.outputs, **attributes)


@lowers("Bernoulli")
def _bernoulli(builder: Builder, node: Node) -> None:
    chance = required(node, 0)
    drawn = builder.op("RandomUniformLike", chance, seed=node.attributes.get("seed"))
    hit = builder.op("Less", drawn, chance, dtype=DataType.BOOL)
    builder.cast(hit, result_type(node), into=node.output())


direct("Multinomial")
