"""Convolutions and linear attentions that carry a state from run to run, and their gates."""

from dataclasses import KW_ONLY

from epkit.sdk import Value
from epkit_cpu._kernel import Kernel, Unary


class CausalConvWithState(Unary):
    """With `offsets`, `x` is [token, channel], and holds sequences of different lengths."""

    weights: Value
    bias: Value | None = None
    past_state: Value | None = None
    offsets: Value | None = None
    _: KW_ONLY
    dilation: int = 1
    activation: str = "none"
    channels_last: bool = False


class LinearAttention(Kernel):
    """Without `kv_num_heads`, there are as many heads of keys as their width implies."""

    query: Value
    key: Value
    value: Value
    past_state: Value | None = None
    decay: Value | None = None
    beta: Value | None = None
    _: KW_ONLY
    q_num_heads: int
    kv_num_heads: int | None = None
    v_num_heads: int = 0
    scale: float = 0.0
    update_rule: str = "gated_delta"

    ignores = ("chunk_size",)


class GatedDeltaNet(Kernel):
    query: Value
    key: Value | None = None
    value: Value | None = None
    offsets: Value | None = None
    decay: Value | None = None
    beta: Value | None = None
    past_state: Value | None = None
    log_rates: Value | None = None
    decay_bias: Value | None = None
    _: KW_ONLY
    scale: float = 0.0
    update_rule: str = "gated_delta"
    gate_activation: str = "none"
    gate_lower_bound: float = -5.0
    beta_activation: str = "none"
    qk_l2_norm: bool = False


class GatedRMSNorm(Unary):
    scale: Value
    gate: Value
    _: KW_ONLY
    epsilon: float = 1e-5
    activation: str = "silu"
