"""A provider's table of the operators that it lowers."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterable, Mapping
from typing import Generic, TypeVar

from epkit.sdk import Node
from epkit_graph.support.concurrency import cached_property
from epkit_toolkit._replacement import misuses_fused_domain

_Entry = TypeVar("_Entry")


class OperatorTable(Generic[_Entry]):
    """An entry for each operator, which is named as by `Node.op`.

    This is only a registry, for a provider that checks nodes by itself. `SupportTable` is built on
    it, and does the checking too.

    Args:
        package: Its modules `add` the entries, and are imported at the first look-up.
        newest: By domain, the newest operator version that the entries were written against. A
            later one may mean something else, so it is refused.
    """

    def __init__(self, package: str | None = None, *, newest: Mapping[str, int]) -> None:
        self._package = package
        self._newest = newest
        self._added: dict[str, _Entry] = {}

    def add(self, ops: Iterable[str], entry: _Entry) -> None:
        for op in ops:
            if op in self._added:
                raise RuntimeError(f"{op} has two lowerings")
            self._added[op] = entry

    @cached_property
    def entries(self) -> Mapping[str, _Entry]:
        if self._package is not None:
            for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
                importlib.import_module(f"{self._package}.{module.name}")
        return self._added

    def find(self, node: Node) -> _Entry | str:
        """The entry for `node`, or else the reason to refuse it."""
        entry = self.entries.get(node.op)
        if entry is None or misuses_fused_domain(node):
            return f"no kernel for {node.op}"
        if node.version > self._newest.get(node.domain, node.version):
            return f"version {node.version} of {node.op} is newer than this provider"
        return entry
