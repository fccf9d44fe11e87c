"""Recurrent layers."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

from epkit.sdk import Value
from epkit_cpu._kernel import Unary
from epkit_cpu._kernels.matmul import Reducible


class Recurrent(Unary):
    """Only the LSTMs have a memory, peepholes and a forget gate."""

    weights: Value
    recurrence_weights: Value
    bias: Value | None = None
    lengths: Value | None = None
    initial_hidden: Value | None = None
    initial_memory: Value | None = None
    peepholes: Value | None = None
    _: KW_ONLY
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    input_forget: bool = False
    layout: int = 0


class RNN(Recurrent, Reducible): ...


class LSTM(Recurrent, Reducible): ...


class GRU(Recurrent, Reducible):
    _: KW_ONLY
    linear_before_reset: bool = False


class DynamicQuantizeLSTM(Recurrent):
    weights_scale: Value | None = None
    weights_zero: Value | None = None
    recurrence_scale: Value | None = None
    recurrence_zero: Value | None = None


class AttnLSTM(Recurrent):
    query_weights: Value | None = None
    key_weights: Value | None = None
    score_weights: Value | None = None
    attended: Value | None = None
    attended_lengths: Value | None = None
    output_weights: Value | None = None
