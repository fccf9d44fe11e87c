"""Which of onnxruntime's providers has each node, and which node a name of onnxruntime's means."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from epkit_ort._accelerators import CPU

_WORD_END = re.compile(r"(?<=.)(?=[/_ ])")


class Assignment:
    """What onnxruntime says of a session. It reports the nodes after its first rewrites.

    Attributes:
        runs_on: By node. One that onnxruntime removed, or merged into another, is left out, unless
            one provider has them all. Those that it added are there under its own names.
        kernel_count: About how many kernels a run has.
    """

    def __init__(self, session: Any, nodes: Mapping[str, str]) -> None:
        self._known = {output: name for name, output in nodes.items()} | {n: n for n in nodes}
        self._groups: dict[str, list[tuple[str, ...]]] = {}
        for group in session.get_provider_graph_assignment_info():
            names = tuple(self.node_of(node.name) or node.name for node in group.get_nodes())
            self._groups.setdefault(group.ep_name, []).append(names)
        self.kernel_count = sum(map(len, self._groups.values()))
        self.runs_on = {
            name: provider
            for provider, groups in self._groups.items()
            for names in groups
            for name in names
        }
        if len(self._groups) <= 1:  # With none, onnxruntime has folded everything.
            self.runs_on = dict.fromkeys(nodes, next(iter(self._groups), CPU))

    def node_of(self, name: str) -> str | None:
        """onnxruntime names what it makes after a node that it replaces, or after its output."""
        ends = [len(name), *reversed([match.start() for match in _WORD_END.finditer(name)])]
        return next((self._known[name[:end]] for end in ends if name[:end] in self._known), None)

    def nodes_of_kernel(self, name: str, provider: str | None) -> tuple[str, ...]:
        """A graph that an accelerator compiled has a name of its own, which tells nothing."""
        if (node := self.node_of(name)) is not None:
            return (node,)
        groups = self._groups.get(provider or "", [])
        if provider != CPU and len(groups) == 1:
            return tuple(node for node in groups[0] if node in self._known)
        return ()

    def is_compiled(self, name: str) -> bool:
        """Whether a kernel of this name is a graph that an accelerator compiled."""
        return self.node_of(name) is None and bool(self._groups.keys() - {CPU})
