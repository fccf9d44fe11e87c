from ._decompositions.dispatch import decompose as decompose
from ._decompositions.primitives import (
    PRIMITIVES as PRIMITIVES,
    why_not_primitive as why_not_primitive,
)
from ._find_patterns import find_patterns as find_patterns
from ._fusions import Fusion as Fusion, find_fusions as find_fusions
from ._graph import (
    ResizedAxis as ResizedAxis,
    Window as Window,
    attributes_of as attributes_of,
    broadcast_shape as broadcast_shape,
    compute_shape_arithmetic as compute_shape_arithmetic,
    contested_pooling as contested_pooling,
    counts_overhang as counts_overhang,
    has_microsoft_schema as has_microsoft_schema,
    is_shape_arithmetic as is_shape_arithmetic,
    normalized_axes as normalized_axes,
    operand as operand,
    operands as operands,
    pad_margins as pad_margins,
    pooling_windows as pooling_windows,
    range_length as range_length,
    reads_only_a_shape as reads_only_a_shape,
    reduced_axes as reduced_axes,
    reshaped as reshaped,
    resized_axes as resized_axes,
    scalar as scalar,
    sliced as sliced,
    sliding_windows as sliding_windows,
    to_onnx as to_onnx,
    transposed_windows as transposed_windows,
    unknown_features as unknown_features,
    unknown_resizing as unknown_resizing,
    widen_halves as widen_halves,
)
from ._headers import get_include as get_include
from ._layout import (
    channels_first as channels_first,
    channels_last as channels_last,
    inverse_order as inverse_order,
    permuted as permuted,
)
from ._layout_tracker import LayoutTracker as LayoutTracker
from ._matching import Match as Match
from ._pattern import Capture as Capture, Op as Op, Pattern as Pattern, PatternMatch as PatternMatch
from ._patterns.attention import AttentionMatch as AttentionMatch
from ._patterns.gelu import GeluMatch as GeluMatch
from ._patterns.layer_norm import LayerNormMatch as LayerNormMatch
from ._patterns.swish import SwishMatch as SwishMatch
from ._platform import (
    after_fork as after_fork,
    architecture as architecture,
    library_name as library_name,
    narrow_path as narrow_path,
    usable_processors as usable_processors,
    user_cache_folder as user_cache_folder,
)
from ._quantized import (
    Quantized as Quantized,
    QuantizedGroup as QuantizedGroup,
    find_quantized_groups as find_quantized_groups,
)
from ._resources import (
    once_per_weight as once_per_weight,
    when_collected as when_collected,
    whole_file as whole_file,
)
from ._steps.schedule import Step as Step
from ._steps.step_list import StepList as StepList
from ._support.table import SupportTable as SupportTable
from ._table import OperatorTable as OperatorTable
