"""For each operator that graphs are made of, the bounds of its results from those of its inputs.

Only the uses that the motifs make are covered. Importing a family's module registers its rules.
"""

from epkit_tools.conformance._graphs.operators import (  # noqa: F401
    elementwise,
    movement,
    products,
    quantization,
    reductions,
    windows,
)
from epkit_tools.conformance._graphs.operators.registry import RULES, Call

__all__ = ["RULES", "Call"]
