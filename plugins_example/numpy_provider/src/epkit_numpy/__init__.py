"""A whole provider in two hooks: say which nodes you take, and give a function that runs them."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from epkit import sdk

KERNELS: dict[str, Callable[..., sdk.Array]] = {
    "Add": np.add,
    "MatMul": np.matmul,
    "Mul": np.multiply,
    "Relu": lambda x: np.maximum(x, 0),
    "Tanh": np.tanh,
}


@sdk.hookimpl
def epkit_capability(nodes: Sequence[sdk.Node]) -> Iterator[sdk.Claim | sdk.Refusal]:
    for node in nodes:
        if node.op not in KERNELS:
            yield sdk.Refusal(node, "there is no kernel for this operator")
        elif any(value.dtype is not sdk.DataType.FLOAT for value in node.reads()):
            yield sdk.Refusal(node, "only float tensors are supported")
        else:
            yield sdk.Claim(node)


@sdk.hookimpl
def epkit_compile(partition: sdk.Partition) -> sdk.Executable:
    reads = {value for node in partition.nodes for value in node.reads()}
    weights = {value: value.constant for value in reads if value.is_constant}

    def run(inputs: Sequence[sdk.Array], context: sdk.RunContext, /) -> list[sdk.Array]:
        values = weights | dict(zip(partition.inputs, inputs, strict=True))
        for node in partition.nodes:
            (output,) = node.writes()
            try:
                values[output] = KERNELS[node.op](*(values[value] for value in node.reads()))
            except ValueError as error:
                raise sdk.InvalidInput(str(error), node=node.name) from error
        return [np.asarray(values[value], order="C") for value in partition.outputs]

    return run
