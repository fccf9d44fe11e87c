"""All that the host must know to call a compiled graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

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
        input_checks: On the partition's inputs, before a run.
        output_checks: On the graph's outputs, after it.
        steps: By an operation's name, its type and the model's nodes that it helps to compute.
        masks: The partition's inputs that may be masks, each with the highest number that hides.
        switches: Those that must hold only 0 and 1.
        caches: Those that may hold anything where they are not used, each with the results in
            which the used elements show, and whether the graph computes with those.
        restored: The results in which a saturated mask stands for a number, and that number.
    """

    inputs: tuple[Port, ...]
    sources: tuple[int, ...]
    outputs: tuple[Port, ...]
    results: tuple[Result, ...]
    constants: tuple[Array, ...]
    input_checks: tuple[Check, ...]
    output_checks: tuple[Check, ...]
    steps: Mapping[str, tuple[str, tuple[str, ...]]]
    masks: Mapping[int, float] = field(default_factory=dict)
    switches: tuple[int, ...] = ()
    caches: Mapping[int, Sequence[tuple[int, bool]]] = field(default_factory=dict)
    restored: Mapping[int, float] = field(default_factory=dict)
