"""The table of operators: how each is lowered, and when it is refused."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from epkit.sdk import Node
from epkit_cpu import _kernels as kernels, _native
from epkit_cpu._builder import Builder
from epkit_cpu._kernel import BY_NAME, Kernel
from epkit_cpu._python_steps import Maker, PythonStep, makers
from epkit_toolkit import OperatorTable, unknown_features

Lower: TypeAlias = Callable[[Builder, Node], None]
Refuse: TypeAlias = Callable[[Node], str | None]


class _Operator(NamedTuple):
    lower: Lower
    refuse: Refuse | None
    features: tuple[str, ...]


_PACKAGE = "epkit_cpu._lowering"
_RARE_SUBPACKAGES = ("ml", "microsoft", "training")
"""Most models need none, so each is imported only for an operator that has not been found yet."""

_table = OperatorTable[_Operator](_PACKAGE, newest={"": 29, "ai.onnx.ml": 5})


def lowers(
    *ops: str, refuse: Refuse | None = None, features: tuple[str, ...] = ()
) -> Callable[[Lower], Lower]:
    """Register a function that lowers `ops`, which are named as by `Node.op`.

    Nodes reach it after `widen_halves`, so most have float32 in place of float16 and bfloat16.

    Args:
        refuse: Gives the reason why a valid node is beyond the kernels, or `None` to claim it.
        features: The optional features of a com.microsoft operator that the function implements.
    """

    def register(lower: Lower) -> Lower:
        _table.add(ops, _Operator(lower, refuse, features))
        return lower

    return register


def direct(*ops: str, refuse: Refuse | None = None) -> None:
    """Register operators that are one call of the kernel with the same name."""
    for op in ops:
        kernel_named(op)  # A misspelt name fails here, and not when a model first has it.
    lowers(*ops, refuse=refuse)(lower_directly)


def in_python(op: str) -> Callable[[Maker], Maker]:
    """Register a function that takes a node of `op`, and returns a function that computes it."""

    def lower_to_python(builder: Builder, node: Node) -> None:
        builder.emit(kernels.Python(node.inputs, function=PythonStep.of(node)), node.outputs)

    def register(make: Maker) -> Maker:
        lowers(op)(lower_to_python)
        makers[op] = make
        return make

    return register


def kernel_named(op: str) -> type[Kernel]:
    """The kernel that has the name of an operator, without its domain."""
    return BY_NAME[op.rpartition(".")[2]]


def lower_directly(builder: Builder, node: Node) -> None:
    """Add one call of the kernel with the node's name, as `Kernel.from_node` makes it."""
    builder.emit(kernel_named(node.op_type).from_node(node), node.outputs)


def refusal_of(node: Node) -> str | None:
    """Why the provider does not take `node`, or `None` if it does."""
    _import_lowering_of(node.op)
    operator = _table.find(node)
    if isinstance(operator, str):
        return operator
    if reason := unknown_features(node, operator.features):
        return reason
    if any((value.rank or 0) > _native.MAX_RANK for value in (*node.reads(), *node.writes())):
        return f"tensors have at most {_native.MAX_RANK} axes"
    for body in node.bodies():
        for inner in body.nodes:
            if reason := refusal_of(inner):
                return f"in its body: {reason}"
    return operator.refuse(node) if operator.refuse else None


def lower(builder: Builder, node: Node) -> None:
    """Add the steps of a node that was claimed."""
    _import_lowering_of(node.op)
    _table.entries[node.op].lower(builder, node)


def all_operators() -> Mapping[str, _Operator]:
    for subpackage in _RARE_SUBPACKAGES:
        _import_modules_of(subpackage)
    return _table.entries


def _import_lowering_of(op: str) -> None:
    for subpackage in _RARE_SUBPACKAGES:
        if op in _table.entries:
            return
        _import_modules_of(subpackage)


@functools.cache
def _import_modules_of(subpackage: str) -> None:
    package = importlib.import_module(f"{_PACKAGE}.{subpackage}")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
