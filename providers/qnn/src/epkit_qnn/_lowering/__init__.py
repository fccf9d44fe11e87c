"""How each ONNX operator becomes QNN operations. Importing the modules fills the registry."""

from epkit_qnn._lowering import (  # noqa: F401
    activations,
    arithmetic,
    convolution,
    generators,
    indexing,
    matmul,
    movement,
    normalization,
    pooling,
    quantization,
    recurrent,
    reductions,
    sampling,
)
from epkit_qnn._lowering.registry import LOWERINGS

__all__ = ["LOWERINGS"]
