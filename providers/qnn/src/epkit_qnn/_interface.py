"""All that the host must know to call a compiled graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from epkit.sdk import Array
from epkit_qnn._program import Guard, Quantization, Sizes


@dataclass(frozen=True)
class Port:
    """An input or an output of the QNN graph. `id` is QNN's, and survives saving."""

    name: str
    id: int
    dtype: str
    shape: Sizes
    quantization: Quantization | None


@dataclass(frozen=True)
class Result:
    """An output of the partition: the graph's output at `source`, or else the next constant."""

    dtype: str
    shape: Sizes
    source: int | None


@dataclass(frozen=True)
class Check:
    position: int
    guard: Guard


@dataclass(frozen=True, kw_only=True)
class Interface:
    """How a partition's inputs and outputs map to a graph's.

    Attributes:
        sources: For each input of the graph, the partition's input that it is made from.
        masks: The partition's inputs whose most negative numbers may be saturated.
        switches: Those that must hold only 0 and 1.
        input_checks: On the partition's inputs, before a run.
        output_checks: On the graph's outputs, after it.
        steps: By an operation's name, its type and the model's nodes that it helps to compute.
    """

    inputs: tuple[Port, ...]
    sources: tuple[int, ...]
    outputs: tuple[Port, ...]
    results: tuple[Result, ...]
    constants: tuple[Array, ...]
    masks: tuple[int, ...]
    switches: tuple[int, ...]
    input_checks: tuple[Check, ...]
    output_checks: tuple[Check, ...]
    steps: Mapping[str, tuple[str, tuple[str, ...]]]
