from ._export import to_onnx as to_onnx
from ._find_patterns import find_patterns as find_patterns
from ._fusions import Fusion as Fusion, find_fusions as find_fusions
from ._halves import widen_halves as widen_halves
from ._layout import (
    channels_first as channels_first,
    channels_last as channels_last,
    inverse_order as inverse_order,
    permuted as permuted,
)
from ._matching import Match as Match
from ._operands import operand as operand, operands as operands, scalar as scalar
from ._patterns.attention import AttentionMatch as AttentionMatch
from ._patterns.gelu import GeluMatch as GeluMatch
from ._patterns.layer_norm import LayerNormMatch as LayerNormMatch
from ._patterns.swish import SwishMatch as SwishMatch
from ._quantized import (
    Quantized as Quantized,
    QuantizedGroup as QuantizedGroup,
    find_quantized_groups as find_quantized_groups,
)
from ._resizing import (
    ResizedAxis as ResizedAxis,
    resized_axes as resized_axes,
    unknown_resizing as unknown_resizing,
)
from ._resources import when_collected as when_collected, whole_file as whole_file
from ._shape_arithmetic import (
    compute_shape_arithmetic as compute_shape_arithmetic,
    is_shape_arithmetic as is_shape_arithmetic,
)
from ._shapes import (
    broadcast_shape as broadcast_shape,
    normalized_axes as normalized_axes,
    pad_margins as pad_margins,
    range_length as range_length,
    reduced_axes as reduced_axes,
    reshaped as reshaped,
    sliced as sliced,
)
from ._table import OperatorTable as OperatorTable
from ._windows import (
    Window as Window,
    contested_pooling as contested_pooling,
    counts_overhang as counts_overhang,
    pooling_windows as pooling_windows,
    sliding_windows as sliding_windows,
    transposed_windows as transposed_windows,
)
