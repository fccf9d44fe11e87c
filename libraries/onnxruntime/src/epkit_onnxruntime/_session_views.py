"""What onnxruntime's programs see of a session, where epkit has its own means."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import epkit
from epkit._plugins import registry
from epkit_graph.support.frozen import frozen

_PRIVATE_OF = {
    "inputs_meta": "_inputs_meta",
    "outputs_meta": "_outputs_meta",
    "overridable_initializers": "_overridable_initializers",
    "model_meta": "_model_meta",
    "session_options": "_sess_options",
}


@frozen(kw_only=True)
class OrtEpAssignedNode:
    name: str
    domain: str
    op_type: str


@frozen()
class OrtEpAssignedSubgraph:
    """The nodes of one partition, or those that one backend of a wrapped runtime has of it."""

    ep_name: str
    _nodes: tuple[OrtEpAssignedNode, ...]

    def get_nodes(self) -> list[OrtEpAssignedNode]:
        return list(self._nodes)


def assigned_subgraphs(placement: epkit.Placement) -> list[OrtEpAssignedSubgraph]:
    """An If, Loop or Scan that core drives runs on the host, so it counts as the CPU's."""
    groups = defaultdict(list)
    for node in placement.nodes:
        domain, _, op_type = node.op.rpartition(".")
        assigned = OrtEpAssignedNode(name=node.name, domain=domain, op_type=op_type)
        ep_name = node.runs_on or registry.long_name(node.provider or "cpu")
        groups[ep_name, node.partition].append(assigned)
    return [OrtEpAssignedSubgraph(ep_name, tuple(nodes)) for (ep_name, _), nodes in groups.items()]


class NativeSession:
    """`session._sess`, through which programs reach past onnxruntime's Python layer.

    A subclass's `run` may call it, so its methods are `InferenceSession`'s and no subclass's.
    """

    def __init__(self, session: epkit.InferenceSession) -> None:
        self._session = session

    def __getattr__(self, name: str) -> Any:
        member = getattr(epkit.InferenceSession, _PRIVATE_OF.get(name, name), None)
        if member is None or name.startswith("_"):
            raise AttributeError(f"epkit's sessions have no _sess.{name}")
        return member.__get__(self._session)
