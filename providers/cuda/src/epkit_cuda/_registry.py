"""The table of operators: how each is lowered, and when it is refused."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from epkit.sdk import DataType, Node, Value
from epkit_cuda._compiler.kernels import C_TYPES
from epkit_cuda._tracing.tracer import Term
from epkit_toolkit import OperatorTable, operands, unknown_features

Lower: TypeAlias = Callable[..., Term | Sequence[Term | None]]
"""Takes a tracer, the node, and the node's `operands`, of which `None` are the absent ones."""

Refuse: TypeAlias = Callable[[Node], str | None]

_Function = TypeVar("_Function", bound=Lower)

_MAX_RANK = 16


@dataclass(frozen=True)
class Operator:
    lower: Lower
    types: Collection[DataType]
    on_host: tuple[int, ...]
    refuse: Refuse | None
    caches: Mapping[int, int]

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.lower)


operators = OperatorTable[Operator]("epkit_cuda._lowering", newest={"": 29})


def lowers(
    *ops: str,
    types: Collection[DataType] = C_TYPES.keys(),
    on_host: tuple[int, ...] = (),
    refuse: Refuse | None = None,
    caches: Mapping[int, int] | None = None,
) -> Callable[[_Function], _Function]:
    """Register a function that lowers `ops`, which are named as by `Node.op`.

    Args:
        types: What the first input may be. Those that kernels do not know are for constants only.
        on_host: The operands that decide shapes. The function gets them as arrays, which hold
            Python objects if there are symbols among them.
        refuse: Gives the reason why a valid node is beyond the kernels, or `None` to claim it.
        caches: The outputs that are an operand with something appended, each with that operand.
            The function writes into `tracer.writable(operand)`, and doing so twice is harmless.
    """

    def register(lower: _Function) -> _Function:
        operators.add(ops, Operator(lower, types, on_host, refuse, caches or {}))
        return lower

    return register


def refusal_of(node: Node) -> str | None:
    """Why the provider does not take `node`, or `None` if it does."""
    operator = operators.find(node)
    if isinstance(operator, str):
        return operator
    if reason := unknown_features(node):
        return reason
    for value in (*node.reads(), *node.writes()):
        if value.dtype not in C_TYPES and not (value.is_constant and value.dtype in operator.types):
            return f"no kernels for {value.type or 'values of unknown type'}"
        if (value.rank or 0) > _MAX_RANK:
            return f"tensors have at most {_MAX_RANK} axes"
    if not _takes_inputs(operator, node):
        return f"no kernel for {node.op} with this set of inputs"
    if (first := node.input(0)) and first.dtype not in operator.types:
        return f"no kernel for {node.op} on {first.dtype}"
    return operator.refuse(node) if operator.refuse else None


def present_operands(node: Node) -> list[Value | None]:
    """The node's `operands`, without the absent ones at the end."""
    inputs = list(operands(node))
    while inputs and inputs[-1] is None:
        inputs.pop()
    return inputs


def _takes_inputs(operator: Operator, node: Node) -> bool:
    try:
        bound = operator.signature.bind("tracer", node, *present_operands(node))
    except TypeError:
        return False
    return all(
        given is not None or operator.signature.parameters[name].default is None
        for name, given in bound.arguments.items()
    )
