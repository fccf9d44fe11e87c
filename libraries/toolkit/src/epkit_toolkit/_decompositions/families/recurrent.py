"""RNN, GRU and LSTM, unrolled over a sequence whose length is known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from epkit_toolkit._decompositions.builder import Builder, Tensor, require
from epkit_toolkit._decompositions.rules import Results, rewrites

MAX_STEPS = 128

_DEFAULT_ACTIVATIONS = {
    "RNN": ("Tanh",),
    "GRU": ("Sigmoid", "Tanh"),
    "LSTM": ("Sigmoid", "Tanh", "Tanh"),
}
_PLAIN_ACTIVATIONS = frozenset({"Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"})
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


class _Cell(NamedTuple):
    """One direction of a layer. A step gets the token times the input weights, and the state."""

    size: int
    weights: Tensor
    bias: Tensor | None
    peepholes: Tensor | None
    activations: Sequence[str]
    clip: float | None
    linear_before_reset: int

    def gates(self, x: Tensor, first: int, count: int = 1) -> Tensor:
        return x.slice(-1, first * self.size, (first + count) * self.size)

    def recur(self, hidden: Tensor, first: int, count: int) -> Tensor:
        y = hidden @ self.gates(self.weights, first, count)
        return y + self.gates(self.bias, first, count) if self.bias else y

    def activate(self, x: Tensor, which: int) -> Tensor:
        x = x if self.clip is None else x.op("Clip", -self.clip, self.clip)
        return x.op(self.activations[which])

    def rnn(self, x: Tensor, hidden: Tensor) -> list[Tensor]:
        return [self.activate(x + self.recur(hidden, 0, 1), 0)]

    def gru(self, x: Tensor, hidden: Tensor) -> list[Tensor]:
        both = self.activate(self.gates(x, 0, 2) + self.recur(hidden, 0, 2), 0)
        update, reset = self.gates(both, 0), self.gates(both, 1)
        if self.linear_before_reset:
            remembered = reset * self.recur(hidden, 2, 1)
        else:
            remembered = self.recur(reset * hidden, 2, 1)
        return [(1 - update) * self.activate(self.gates(x, 2) + remembered, 1) + update * hidden]

    def lstm(self, x: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
        sums = x + self.recur(hidden, 0, 4)

        def gate(index: int, seen: Tensor) -> Tensor:
            total = self.gates(sums, index)
            if self.peepholes:
                total = total + self.gates(self.peepholes, index) * seen
            return self.activate(total, 0)

        memory = gate(2, memory) * memory + gate(0, memory) * self.activate(self.gates(sums, 3), 1)
        return [gate(1, memory) * memory.op(self.activations[2]), memory]


@rewrites("RNN", "GRU", "LSTM", since=7)
def _recurrent(
    g: Builder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    direction: str,
    hidden_size: int = 0,
    activations: Sequence[str] = (),
    clip: float | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> Results:
    require(direction in _DIRECTIONS and not input_forget and x.rank == 3)
    require(clip is None or clip > 0)
    op, size, ways = g.node.op, r.fixed_size(2), _DIRECTIONS[direction]
    each = len(_DEFAULT_ACTIVATIONS[op])
    names = activations or _DEFAULT_ACTIVATIONS[op] * len(ways)
    require(_PLAIN_ACTIVATIONS.issuperset(names) and len(names) >= each * len(ways))
    x = x.move_axis(layout, 0)
    require(0 < x.fixed_size(0) <= MAX_STEPS and hidden_size in (0, size))

    results = []
    for way, backwards in enumerate(ways):
        tokens, bias = x @ w.take(way).transpose(1, 0), None
        if biases:
            both = biases.take(way).reshape(2, w.size(1))
            tokens, bias = tokens + both.take(0), both.take(1)
        weights, looks = r.take(way).transpose(1, 0), peepholes and peepholes.take(way)
        cell = _Cell(size, weights, bias, looks, names[way * each :], clip, linear_before_reset)
        steps: dict[str, Callable[..., list[Tensor]]] = {
            "RNN": cell.rnn,
            "GRU": cell.gru,
            "LSTM": cell.lstm,
        }
        state = [
            given.take(way, layout) if given else g.full([x.size(1), size], 0, x.dtype)
            for given in ((hidden, memory) if op == "LSTM" else (hidden,))
        ]
        results.append(_unroll(steps[op], tokens, state, lengths, backwards))
    sequences, *states = zip(*results, strict=True)
    y = _stack(sequences, 1).move_axis(2, 0 if layout else 2)
    return y, *(_stack(final, layout) for final in states)


def _unroll(
    step: Callable[..., list[Tensor]],
    tokens: Tensor,
    state: list[Tensor],
    lengths: Tensor | None,
    backwards: bool,
) -> list[Tensor]:
    """Every hidden state, and then the final state. Past its length, a sequence gives zeros."""
    times, outputs = range(tokens.fixed_size(0)), {}
    ends = lengths and lengths.along(0, 2)
    for time in reversed(times) if backwards else times:
        updated = step(tokens.take(time), *state)
        outputs[time] = updated[0]
        if ends:
            is_live = ends > time
            outputs[time] = is_live.where(updated[0], 0)
            updated = [is_live.where(new, old) for new, old in zip(updated, state, strict=True)]
        state = updated
    final = [(ends > 0).where(part, 0) for part in state] if ends else state
    return [_stack([outputs[time] for time in times], 0), *final]


def _stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0].builder.concat([part.unsqueeze(axis) for part in parts], axis)
