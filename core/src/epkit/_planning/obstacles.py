"""Saying why a model cannot run: the causes alone, each with its remedy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from epkit._planning import reporting
from epkit._planning.partitioning import Partitioning
from epkit._planning.placement import Declined, Obstacle, unusable_fallbacks
from epkit._plugins.provider_list import ProviderList
from epkit.errors import UnsupportedModel
from epkit.sdk import Node, OptionalType, SequenceType, ValueType
from epkit_graph.ops.microsoft.remedies import REMEDIES, THROUGH_ONNXRUNTIME

_Refused: TypeAlias = tuple[Node, tuple[Declined, ...]]

_MAX_NAMED = 5
_STANDARD_DOMAINS = ("", "ai.onnx.ml")

_ANOTHER_PROVIDER = "list a provider that takes it (`epkit new` starts one)"
_ORIGINAL = (
    "load the original model, since onnxruntime's optimizer wrote this one for one machine, or "
    f"{THROUGH_ONNXRUNTIME}"
)
_FOR_INFERENCE = "export the model for inference, without its training steps"
_OPERATOR_REMEDIES = {
    **REMEDIES,
    "com.microsoft.EPContext": f"{THROUGH_ONNXRUNTIME}, with options that choose what this model "
    "was precompiled for. Load the .onnx model it was compiled from to use any other provider",
}
_REMEDIES = {
    "com.microsoft.nchwc": _ORIGINAL,
    "com.ms.internal.nhwc": _ORIGINAL,
    "com.microsoft": "load the original model if onnxruntime's tools rewrote this one, "
    f"or {THROUGH_ONNXRUNTIME}, or else {_ANOTHER_PROVIDER}",
    "ai.onnx.preview.training": _FOR_INFERENCE,
    "ai.onnx.training": _FOR_INFERENCE,
}
_OTHERWISE = f"export the model without what is refused, or {_ANOTHER_PROVIDER}"
_CUSTOM = (
    f"{_OTHERWISE}. If the operator is in a library for onnxruntime, pass that to "
    f"`SessionOptions.register_custom_ops_library` and {THROUGH_ONNXRUNTIME}"
)
_DECLARE_TYPES = (
    "declare the types of its inputs in the model's value_info, since nothing infers them"
)


def unsupported(
    partitioning: Partitioning, providers: ProviderList, is_known: Callable[[Node], bool]
) -> UnsupportedModel:
    """The error for a partitioning with nodes that nobody takes.

    An operator that nobody knows has outputs of unknown types, so providers may refuse what comes
    after it too. Those nodes are not reported as causes, if `is_known` knows their operator.
    """
    causes: list[_Refused] = []
    blocked: list[_Refused] = []
    for node, refusals in partitioning.unassigned():
        lacks_types = not all(_is_whole(value.type) for value in node.reads())
        (blocked if lacks_types and is_known(node) else causes).append((node, refusals))
    if causes:
        obstacles = _grouped(causes)
    else:  # Some provider takes a node without saying what it gives.
        obstacles = [replace(_obstacle([blocked.pop(0)]), remedy=_DECLARE_TYPES)]

    unusable = unusable_fallbacks(providers, providers.names)
    message = " ".join([_summary(obstacles), *(f"Also, {each}" for each in unusable)])
    first = (causes[0][0].origin if causes else None) or obstacles[0].nodes[0]
    error = UnsupportedModel(message, node=first)
    error.placement = replace(
        reporting.describe(partitioning, {}, providers.names, unusable),
        obstacles=tuple(obstacles),
        blocked=tuple(node.name for node, _ in blocked),
    )
    return error


def _is_whole(declared: ValueType | None) -> bool:
    if isinstance(declared, SequenceType | OptionalType):
        return _is_whole(declared.element)
    return declared is not None


def _grouped(causes: Sequence[_Refused]) -> list[Obstacle]:
    groups: dict[tuple[str, tuple[Declined, ...]], list[_Refused]] = {}
    for node, refusals in causes:
        groups.setdefault((node.op, refusals), []).append((node, refusals))
    return list(map(_obstacle, groups.values()))


def _obstacle(alike: Sequence[_Refused]) -> Obstacle:
    node, refusals = alike[0]
    reasons = "; ".join(f"{each.provider}: {each.reason}" for each in refusals) or "none is usable"
    otherwise = _OTHERWISE if node.domain in _STANDARD_DOMAINS else _CUSTOM
    return Obstacle(
        op=node.op,
        nodes=tuple(each.name for each, _ in alike),
        cause=f"no provider takes {node.op}, version {node.version} ({reasons})",
        remedy=_OPERATOR_REMEDIES.get(node.op) or _REMEDIES.get(node.domain, otherwise),
    )


def _summary(obstacles: Sequence[Obstacle]) -> str:
    """Gives each remedy once, after its causes. The error itself names the first node."""
    by_remedy: dict[str, list[str]] = {}
    for obstacle in obstacles[:_MAX_NAMED]:
        lead = "node" if obstacle.remedy in by_remedy else "Node"
        where = f"{lead} {obstacle.nodes[0]!r}: " if by_remedy else ""
        by_remedy.setdefault(obstacle.remedy, []).append(where + obstacle.cause)
    sentences = [f"{'; '.join(causes)}. Remedy: {remedy}." for remedy, causes in by_remedy.items()]
    if others := obstacles[_MAX_NAMED:]:
        sentences.append(f"`epkit explain` lists these causes and {len(others)} more.")
    return " ".join(sentences)
