"""Kernels that mix a language model's residual streams, or choose its experts."""

from dataclasses import KW_ONLY

from epkit.sdk import Value
from epkit_cpu._kernel import Kernel


class OnStreams(Kernel):
    """`streams` are [..., branches, hidden], or with `num_branches` [..., branches * hidden]."""

    streams: Value
    _: KW_ONLY
    num_branches: int = 0


class BranchwiseRMSNorm(OnStreams):
    scale: Value | None = None
    _: KW_ONLY
    epsilon: float = 1e-5


class HyperConnectionPreMix(OnStreams):
    gates: Value
    _: KW_ONLY
    reduction_scale: float = 1.0


class HyperConnectionPostMix(OnStreams):
    block_output: Value
    gates: Value
    stream_mix: Value | None = None


class RouteByGroups(Kernel):
    """The logarithm of `weights` for the experts that `scores` choose, and else the sentinel."""

    weights: Value
    scores: Value
    _: KW_ONLY
    top_k: int
    n_group: int = 1
    topk_group: int = 1
    group_topk: int = 2
    router_sentinel: float = -10000.0
