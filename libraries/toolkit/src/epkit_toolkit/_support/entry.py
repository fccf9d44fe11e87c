"""One operator of a support table: its kernel and its limits."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypedDict

import numpy as np

from epkit.sdk import Array, DataType, Node, Value
from epkit_graph.ops.operands import operands
from epkit_graph.support.concurrency import cached_property
from epkit_toolkit._limits import AttributeLimits, Limit, attribute_limits, rank_fault, type_fault
from epkit_toolkit._specification import (
    Formal,
    age_refusal,
    attribute_refusal,
    history,
    specification,
)

Kernel: TypeAlias = Callable[..., Any]

EXTRAS = ("node", "state", "context")
"""The keyword-only parameters of a kernel that are not attributes."""

# A kernel for one of these may well give a view of its operand.
_VIEWING = frozenset(
    {
        *("Cast", "CastLike", "Concat", "Dropout", "Expand", "Flatten", "Identity", "Reshape"),
        *("Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
    }
)


class Limits(TypedDict, total=False):
    """What `SupportTable.add` can say about an operator. Inputs are counted as by `operands`.

    Attributes:
        types: The element types of its inputs and outputs, in place of the table's.
        input_types: Those of single inputs, by position.
        ranks: A limit on the rank of the first input, or limits by position.
        attributes: Those that the kernel handles, besides its keyword-only parameters, or a limit
            for each.
        constant: The positions of the inputs that must be constants.
        prepare: By position, a function of the node and a constant input. It is called once, when
            compiling, and the kernel gets the array that it gives in place of that input.
        host_inputs: The positions of the inputs that the kernel gets as numpy arrays although the
            provider has device memory, such as a Reshape's shape.
        outputs: How many outputs the kernel gives; `None` for as many as the node has.
        views: A result in device memory may share memory with an operand. This is assumed for
            Reshape, Transpose and the like.
        since: The oldest opset whose version of the operator the kernel implements.
        refuse: Gives a further reason to refuse a node, or `None`. The docs show its docstring.
    """

    types: Collection[DataType]
    input_types: Mapping[int, Collection[DataType]]
    ranks: Limit | Mapping[int, Limit]
    attributes: AttributeLimits
    constant: Collection[int]
    prepare: Mapping[int, Callable[[Node, Array], Array]]
    host_inputs: Collection[int]
    outputs: int | None
    views: bool
    since: int
    refuse: Callable[[Node], str | None]


class Parameters(NamedTuple):
    """What a kernel takes.

    Attributes:
        required: How many operands it needs. Those after them may be absent.
        most: How many operands it takes.
        keywords: Its keyword-only parameters, each with the value for an absent attribute.
    """

    required: int
    most: int
    keywords: Mapping[str, Any]


class Entry:
    """The `Limits` of one operator, with the table's defaults filled in.

    Args:
        siblings: All the operators that were added with this kernel.
    """

    def __init__(
        self,
        op: str,
        kernel: Kernel,
        limits: Limits,
        *,
        siblings: Sequence[str],
        opset: int,
        types: Collection[DataType],
        max_rank: int | None,
    ) -> None:
        if not callable(kernel):
            raise TypeError(f"the kernel of {op} must be a function, not {kernel!r}")
        if unknown := sorted(limits.keys() - Limits.__optional_keys__):
            known = ", ".join(Limits.__annotations__)
            raise TypeError(f"{op} is given {unknown[0]!r}, which is not one of {known}")
        self.op, self.kernel, self.opset = op, kernel, opset
        self.types = frozenset(map(DataType, limits.get("types", types)))
        self.input_types = limits.get("input_types", {})
        ranks = limits.get("ranks", {})
        self.ranks: Mapping[int, Limit] = ranks if isinstance(ranks, Mapping) else {0: ranks}
        self.prepare = limits.get("prepare", {})
        self.constant = sorted({*limits.get("constant", ()), *self.prepare})
        self.host_inputs = frozenset(limits.get("host_inputs", ()))
        self.outputs = limits.get("outputs", 1)
        self.views = limits.get("views", op in _VIEWING)
        self.since = limits.get("since")
        self.refuse = limits.get("refuse")
        self._siblings = siblings
        self._stated_attributes = attribute_limits(limits.get("attributes", ()))
        self._any_rank: Limit = ... if max_rank is None else range(max_rank + 1)

    @cached_property
    def parameters(self) -> Parameters | None:
        """`None` for a kernel that is not written in Python, whose signature means nothing here."""
        if isinstance(self.kernel, np.ufunc):
            return Parameters(self.kernel.nin, self.kernel.nin, {})
        partial = self.kernel if isinstance(self.kernel, functools.partial) else None
        function, bound = (partial.func, partial.keywords) if partial else (self.kernel, {})
        if not (inspect.isfunction(function) or inspect.ismethod(function)):
            return None
        required, most, keywords = 0, 0, {}
        for name, parameter in inspect.signature(self.kernel).parameters.items():
            has_default = parameter.default is not parameter.empty
            if parameter.kind is parameter.VAR_POSITIONAL:
                most = sys.maxsize
            elif parameter.kind is parameter.KEYWORD_ONLY and name not in bound:
                keywords[name] = parameter.default if has_default else None
            elif parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                required, most = required + (not has_default), most + 1
        return Parameters(required, most, keywords)

    @property
    def keywords(self) -> Mapping[str, Any]:
        return self.parameters.keywords if self.parameters else {}

    @cached_property
    def operand_counts(self) -> tuple[int, int]:
        """The least and the most. A native kernel gets no optional input."""
        if self.parameters:
            return self.parameters.required, self.parameters.most
        formal = specification(self.op)
        required = sum(not each.optional for each in formal.inputs)
        return required, sys.maxsize if formal.is_variadic or not formal.version else required

    @property
    def mentioned(self) -> dict[str, Limit]:
        """The limits of the attributes that the kernel handles."""
        named = (name for name in self.keywords if name not in EXTRAS)
        return dict.fromkeys(named, ...) | self._stated_attributes

    @cached_property
    def attributes(self) -> Mapping[str, Limit]:
        """The same, checked against the specification. A misspelt one would always be `None`."""
        limits = self.mentioned
        versions = [version for op in self._siblings for version in history(op, self.opset)]
        known = {name for version in versions for name in version.attributes}
        if versions and (unknown := sorted(limits.keys() - known)):
            has = ", ".join(sorted(known)) or "none"
            raise TypeError(f"{self.op} has no attribute {unknown[0]!r}; it has {has}")
        return limits

    def refusal(self, node: Node, *, static_shapes: bool) -> str | None:
        return (
            age_refusal(node, self.since)
            or next(self._input_faults(node, static_shapes), None)
            or next(self._output_faults(node), None)
            or attribute_refusal(node, self.attributes, self.opset)
            or (self.refuse(node) if self.refuse else None)
        )

    def input_name(self, position: int) -> str:
        return _named("input", position, specification(self.op).input(position))

    def output_name(self, position: int) -> str:
        return _named("output", position, specification(self.op).output(position))

    def _input_faults(self, node: Node, static_shapes: bool) -> Iterator[str]:
        inputs, (required, most) = present_operands(node), self.operand_counts
        for position, value in enumerate(inputs + [None] * (required - len(inputs))):
            if value is None:
                fault = "must be given" if position < required else None
            elif position >= most:
                fault = "is not supported"
            elif position in self.constant and not (value.is_constant or static_shapes):
                fault = "must be a constant"
            else:
                usual = self._types_for(specification(self.op).input(position))
                fault = type_fault(value, self.input_types.get(position, usual))
                fault = fault or rank_fault(value, self.ranks.get(position, self._any_rank))
            if fault:
                yield f"{self.input_name(position)} of {self.op} {fault}"

    def _output_faults(self, node: Node) -> Iterator[str]:
        for position, value in enumerate(node.outputs):
            if value is None:
                continue
            if self.outputs is not None and position >= self.outputs:
                fault: str | None = "is not supported"
            else:
                fault = type_fault(value, self._types_for(specification(self.op).output(position)))
                fault = fault or rank_fault(value, self._any_rank)
            if fault:
                yield f"{self.output_name(position)} of {self.op} {fault}"

    def _types_for(self, formal: Formal | None) -> Collection[DataType] | None:
        return None if formal and formal.is_index else self.types


def present_operands(node: Node) -> list[Value | None]:
    """The node's `operands`, without the absent ones at the end."""
    inputs = list(operands(node))
    return inputs[: max((at + 1 for at, value in enumerate(inputs) if value), default=0)]


def _named(role: str, position: int, formal: Formal | None) -> str:
    return f"{role} {position} ({formal.name})" if formal else f"{role} {position}"
