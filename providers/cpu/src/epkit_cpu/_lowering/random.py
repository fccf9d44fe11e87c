"""Random operators."""

from __future__ import annotations

from epkit.sdk import DataType, Node
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, required, result_type
from epkit_cpu._registry import direct, kernel_named, lowers


@lowers("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def _random_tensor(builder: Builder, node: Node) -> None:
    kernel = kernel_named(node.op).from_node(node)
    assert isinstance(kernel, kernels.RandomTensor)
    kernel.dtype = int(result_type(node))
    builder.emit(kernel, node.outputs)


@lowers("Bernoulli")
def _bernoulli(builder: Builder, node: Node) -> None:
    chance = required(node, 0)
    drawn = builder.op(kernels.RandomUniformLike(chance, seed=node.attributes.get("seed")))
    hit = builder.op(kernels.Less(drawn, chance), dtype=DataType.BOOL)
    builder.cast(hit, result_type(node), into=node.output())


direct("Multinomial")
