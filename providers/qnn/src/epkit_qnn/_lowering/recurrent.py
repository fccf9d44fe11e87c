"""RNN, GRU and LSTM, unrolled over their steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from epkit_qnn._builder import Builder
from epkit_qnn._lowering.call import Call
from epkit_qnn._lowering.matmul import linear
from epkit_qnn._lowering.movement import as_matrix, concat, take
from epkit_qnn._program import FLOAT, Tensor, require
from epkit_qnn._registry import lowers

MAX_STEPS = 128


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer. A step takes the input's projection and the states."""

    b: Builder
    call: Call
    size: int
    recurrence: Tensor
    bias: Tensor
    peepholes: Tensor | None

    def gates(self, x: Tensor, first: int, count: int = 1, axis: int = 1) -> Tensor:
        return take(self.b, x, axis, range(first * self.size, (first + count) * self.size))

    def rnn(self, projected: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
        b = self.b
        return [b.map("Tanh", b.add(projected, linear(b, states[0], self.recurrence, self.bias)))]

    def gru(self, projected: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
        b, (hidden,) = self.b, states
        carried = linear(b, hidden, self.recurrence, self.bias)
        both = b.map("Sigmoid", b.add(self.gates(projected, 0, 2), self.gates(carried, 0, 2)))
        update, reset = self.gates(both, 0), self.gates(both, 1)
        if self.call.attribute("linear_before_reset"):
            memory = b.mul(reset, self.gates(carried, 2))
        else:
            weights, bias = self.gates(self.recurrence, 2, axis=0), self.gates(self.bias, 2, axis=0)
            memory = linear(b, b.mul(reset, hidden), weights, bias)
        candidate = b.map("Tanh", b.add(self.gates(projected, 2), memory))
        return [b.add(candidate, b.mul(update, b.sub(hidden, candidate)))]

    def lstm(self, projected: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
        b, (hidden, cell) = self.b, states
        total = b.add(projected, linear(b, hidden, self.recurrence, self.bias))

        def gate(index: int, seen: Tensor) -> Tensor:
            x = self.gates(total, index)
            if self.peepholes:
                x = b.add(x, b.mul(self.gates(self.peepholes, index, axis=0), seen))
            return b.map("Sigmoid", x)

        admitted = b.mul(gate(0, cell), b.map("Tanh", self.gates(total, 3)))
        cell = b.add(b.mul(gate(2, cell), cell), admitted)
        return b.mul(gate(1, cell), b.map("Tanh", cell)), cell


_Step = Callable[[_Cell, Tensor, Sequence[Tensor]], Sequence[Tensor]]
_KINDS: dict[str, tuple[_Step, tuple[str, ...], int]] = {
    "RNN": (_Cell.rnn, ("Tanh",), 1),
    "GRU": (_Cell.gru, ("Sigmoid", "Tanh"), 3),
    "LSTM": (_Cell.lstm, ("Sigmoid", "Tanh", "Tanh"), 4),
}


@lowers(*_KINDS, constants=(4,), floats_only=True, since=7)
def _recurrent(b: Builder, call: Call) -> Sequence[Tensor]:
    step, activations, gate_count = _KINDS[call.node.op]
    named = call.attribute("activations") or activations
    require(named in (activations, activations * 2), "QNN takes only the default activations")
    require(
        not call.attribute("clip") and not call.attribute("input_forget"), "it clips or couples"
    )
    require(call[0].rank == call[1].rank == call[2].rank == 3, "an input is not of rank 3")
    swap = (1, 0, 2) if call.attribute("layout") else (0, 1, 2)
    x = b.transpose(call[0], swap)
    (length, batch, _), size = x.shape, call[2].shape[2]
    require(0 < length <= MAX_STEPS, f"QNN unrolls from 1 to {MAX_STEPS} steps")
    require(set(call.numbers(4)) <= {length}, "its sequences differ in length")
    backwards = {"forward": [False], "reverse": [True]}.get(
        call.attribute("direction"), [False, True]
    )
    width = gate_count * size
    require(call[2].shape[:2] == (len(backwards), width), "its weights do not fit each other")

    def own(tensor: Tensor, direction: int) -> Tensor:
        return b.reshape(take(b, tensor, 0, range(direction, direction + 1)), tensor.shape[1:])

    results = []
    for direction, is_backward in enumerate(backwards):
        biases = own(call.get(3) or b.constant(np.zeros((2, 2 * width), FLOAT)), direction)
        input_bias, bias = (take(b, biases, 0, range(start, start + width)) for start in (0, width))
        peepholes = call.get(7)
        cell = _Cell(
            b, call, size, own(call[2], direction), bias, peepholes and own(peepholes, direction)
        )
        projected = linear(b, as_matrix(b, x, 2), own(call[1], direction), input_bias)
        states: Sequence[Tensor] = [
            own(b.transpose(given, swap), direction)
            if given
            else b.constant(np.zeros((batch, size), FLOAT))
            for given in map(call.get, (5, 6) if call.node.op == "LSTM" else (5,))
        ]
        history = {}
        for time in reversed(range(length)) if is_backward else range(length):
            states = step(
                cell, take(b, projected, 0, range(time * batch, (time + 1) * batch)), states
            )
            history[time] = states[0]
        every = b.reshape(
            concat(b, [history[time] for time in range(length)], 0), (length, 1, batch, size)
        )
        results.append([every, *(b.with_rank(state, 3) for state in states)])

    outputs, *finals = zip(*results, strict=True)
    every = b.transpose(concat(b, outputs, 1), (2, 0, 1, 3) if swap[0] else range(4))
    return [every, *(b.transpose(concat(b, parts, 0), swap) for parts in finals)]
