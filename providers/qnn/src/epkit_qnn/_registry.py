"""The table of lowerings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from epkit_qnn._builder import Builder
from epkit_qnn._lowering.call import Call
from epkit_qnn._program import Tensor
from epkit_toolkit import OperatorTable

Lower: TypeAlias = Callable[[Builder, Call], Tensor | Sequence[Tensor | None]]


@dataclass(frozen=True)
class Lowering:
    """How to lower one operator.

    Attributes:
        constants: The inputs whose contents it needs.
        floats_only: It takes no integers or booleans as its first input.
        on_codes: It can be given quantized tensors, since it never looks at their contents.
        since: The oldest version of the operator that it knows.
    """

    lower: Lower
    constants: tuple[int, ...]
    floats_only: bool
    on_codes: bool
    since: int


lowerings = OperatorTable[Lowering]("epkit_qnn._lowering", newest={"": 29})


def lowers(
    *operators: str,
    constants: tuple[int, ...] = (),
    floats_only: bool = False,
    on_codes: bool = False,
    since: int = 1,
) -> Callable[[Lower], Lower]:
    def register(lower: Lower) -> Lower:
        lowerings.add(operators, Lowering(lower, constants, floats_only, on_codes, since))
        return lower

    return register
