"""The table itself, which turns its entries into claims and refusals."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar, Unpack

from epkit.sdk import Claim, DataType, Graph, Node, Refusal
from epkit_graph.ops.operands import operand
from epkit_toolkit._fusions import Fusion, find_fusions
from epkit_toolkit._pattern import Pattern
from epkit_toolkit._replacement import Replacement
from epkit_toolkit._specification import Opsets, opset_of
from epkit_toolkit._support.entry import Entry, Kernel, Limits
from epkit_toolkit._support.page import markdown
from epkit_toolkit._table import OperatorTable

_Kernel = TypeVar("_Kernel", bound=Kernel)


class SupportTable:
    """A provider's operators, each with its kernel and its limits.

    A kernel takes the node's `operands` by position. Its keyword-only parameters get the attributes
    of those names, or the `node`, the provider's `state` and the run's `context`. Whatever neither
    the kernel nor its limits mention must be absent or at its default, or the node is refused.

    Args:
        kernels: By operator, those that need no limits of their own.
        opset: The newest one that the author has read, or one for each domain. A later version of
            an operator may mean something else, so it is refused.
        types: The element types of inputs and outputs, where an operator states none. They do not
            apply to those that can only be indices or booleans.
        max_rank: Of every input and output, where an operator states no rank.
        package: Its modules add the operators, and are imported when the table is first used.
    """

    def __init__(
        self,
        kernels: Mapping[str, Kernel] | None = None,
        *,
        opset: Opsets,
        types: Collection[DataType] = (DataType.FLOAT,),
        max_rank: int | None = None,
        package: str | None = None,
    ) -> None:
        self._opsets, self._types, self._max_rank = opset, types, max_rank
        self._newest: dict[str, int] = {}
        self._operators = OperatorTable[Entry](package, newest=self._newest)
        self._patterns: dict[str, Pattern] = {}
        for op, kernel in (kernels or {}).items():
            self.add(op, kernel)

    def add(
        self, ops: str | Iterable[str] | Pattern, kernel: Kernel, **limits: Unpack[Limits]
    ) -> None:
        """Add one operator or several, named as by `Node.op`, or the fusion of a `Pattern`."""
        names = [ops.op] if isinstance(ops, Pattern) else [ops] if isinstance(ops, str) else [*ops]
        for op in names:
            opset = self._newest[op.rpartition(".")[0]] = opset_of(op, self._opsets)
            entry = Entry(
                op,
                kernel,
                limits,
                siblings=names,
                opset=opset,
                types=self._types,
                max_rank=self._max_rank,
            )
            if isinstance(ops, Pattern):
                _check_fusion(ops, entry)
            self._operators.add([op], entry)
        if isinstance(ops, Pattern):
            self._patterns[ops.op] = ops

    def kernel(
        self, ops: str | Iterable[str] | Pattern, **limits: Unpack[Limits]
    ) -> Callable[[_Kernel], _Kernel]:
        """`add`, as a decorator."""

        def register(kernel: _Kernel) -> _Kernel:
            self.add(ops, kernel, **limits)
            return kernel

        return register

    @property
    def ops(self) -> list[str]:
        """The operators that have a kernel, in alphabetical order."""
        return sorted(self._operators.entries)

    def refusal(self, node: Node, *, static_shapes: bool = False) -> str | None:
        """Why the table does not take `node`, or `None` if it does."""
        entry = self._operators.find(node)
        if isinstance(entry, str):
            return entry
        if node.op in self._patterns and not isinstance(node, Replacement):
            return f"{node.op} stands for a fused group, and is no operator for models"
        return entry.refusal(node, static_shapes=static_shapes)

    def claims(
        self, graph: Graph, nodes: Sequence[Node], *, fuse: bool = True, static_shapes: bool = False
    ) -> Iterator[Claim | Refusal]:
        """The whole answer to `epkit_capability`.

        Args:
            fuse: First claim the table's patterns, and those of `find_fusions` that it has a kernel
                for. Pass `settings.optimize`.
            static_shapes: The provider has that trait. An input that must be a constant is then no
                reason to refuse: core is asked to specialise on it.
        """

        def claim(node: Node, *group: Node) -> Claim:
            needed = (operand(node, at) for at in self._operators.entries[node.op].constant)
            constants = filter(None, needed) if static_shapes else ()
            return Claim(*group or [node], tag=node if group else None, constants=constants)

        def accepts(node: Node) -> bool:
            return self.refusal(node) is None

        if fuse:
            for fusion in self._fusions(graph, nodes, accepts):
                yield claim(fusion.replacement, *fusion.nodes)
        # Of claims that overlap the first counts, so these serve where a group is dropped.
        for node in nodes:
            reason = self.refusal(node, static_shapes=static_shapes)
            yield Refusal(node, reason) if reason else claim(node)

    def markdown(self) -> str:
        """A table of the operators, versions, types and limits, for the provider's docs."""
        entries = self._operators.entries
        return markdown([entries[op] for op in self.ops], self._patterns, self._max_rank)

    def _fusions(
        self, graph: Graph, nodes: Sequence[Node], accepts: Callable[[Node], bool]
    ) -> Iterator[Fusion]:
        free = set(nodes)
        _ = self._operators.entries  # The package's modules may add patterns.
        for pattern in self._patterns.values():
            for match in list(pattern.find(graph, free, accepts)):
                free.difference_update(match.nodes)
                yield match
        yield from (each for each in find_fusions(graph, accepts) if free.issuperset(each.nodes))


def entries_of(table: SupportTable) -> Mapping[str, Entry]:
    return table._operators.entries


def _check_fusion(pattern: Pattern, entry: Entry) -> None:
    """A kernel that does not fit its pattern would never be used, and nothing would say why."""
    if missed := [name for name in pattern.attributes if name not in entry.mentioned]:
        raise TypeError(f"the kernel of {pattern.op} must take the attribute {missed[0]!r}")
    if extra := sorted(entry.mentioned.keys() - pattern.attributes):
        raise TypeError(f"the pattern of {pattern.op} gives its kernel no attribute {extra[0]!r}")
    count = len(pattern.inputs)
    if entry.parameters and not entry.parameters.required <= count <= entry.parameters.most:
        inputs = ", ".join(pattern.inputs)
        raise TypeError(f"the kernel of {pattern.op} must take the inputs {inputs}")
