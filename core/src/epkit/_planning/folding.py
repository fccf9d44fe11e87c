"""Computing constants ahead of time. Core holds no kernel, so a fallback provider does the work."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from epkit._events import core_logger
from epkit._plugins.provider import Provider
from epkit._plugins.provider_list import ProviderList
from epkit.errors import Error
from epkit.sdk import Array, Claim, Graph, Node, Partition, RunContext
from epkit_graph.support.interruptions import reraise_interruption


def evaluate(providers: ProviderList, node: Node, graph: Graph) -> Sequence[Array] | None:
    """The outputs of a node whose inputs are all constants; `None` leaves it to the runs.

    A node that fails here may be in a branch that no run takes, so failing is no error yet.
    """
    alone = Graph(node.name, (), tuple(node.writes()), (node,), graph.opsets)
    for provider in filter(None, map(providers.get, providers.fallbacks)):
        if provider.memory is not None or provider.precision != "model":
            continue
        try:
            for answer in provider.capability(alone, alone.nodes):
                if isinstance(answer, Claim) and answer.nodes == alone.nodes:
                    return _compute(provider, alone, answer)
        except Error as error:
            reraise_interruption()
            core_logger.debug("not folding node %r: %s", node.name, error)
            return None
    return None


def _compute(provider: Provider, graph: Graph, claim: Claim) -> Sequence[Array] | None:
    executable = provider.compile(
        Partition(graph.name, (), graph.outputs, graph.nodes, graph.opsets, claims=(claim,))
    )
    try:
        with provider.guard("folding"):
            results = list(executable([], RunContext()))
    finally:
        provider.close_quietly(executable)
    if len(results) == len(graph.outputs) and all(
        isinstance(result, np.ndarray | np.generic)
        and (value.dtype is None or result.dtype == value.dtype.numpy)
        for result, value in zip(results, graph.outputs, strict=True)
    ):
        return [np.asarray(result, order="C") for result in results]
    return None
