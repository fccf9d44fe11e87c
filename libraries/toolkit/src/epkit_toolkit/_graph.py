"""The toolkit's helpers that the graph library defines, because inference uses them too."""

from epkit_graph import to_onnx as to_onnx, widen_halves as widen_halves
from epkit_graph.ops.convolution import transposed_windows as transposed_windows
from epkit_graph.ops.dims import (
    broadcast_shape as broadcast_shape,
    normalized_axes as normalized_axes,
)
from epkit_graph.ops.generate import range_length as range_length
from epkit_graph.ops.microsoft import (
    attributes_of as attributes_of,
    has_microsoft_schema as has_microsoft_schema,
    unknown_features as unknown_features,
)
from epkit_graph.ops.movement import (
    pad_margins as pad_margins,
    reshaped as reshaped,
    sliced as sliced,
)
from epkit_graph.ops.operands import operand as operand, operands as operands, scalar as scalar
from epkit_graph.ops.pooling import (
    contested_pooling as contested_pooling,
    counts_overhang as counts_overhang,
    pooling_windows as pooling_windows,
)
from epkit_graph.ops.reduce import reduced_axes as reduced_axes
from epkit_graph.ops.sampling import (
    ResizedAxis as ResizedAxis,
    resized_axes as resized_axes,
    unknown_resizing as unknown_resizing,
)
from epkit_graph.ops.table import (
    compute_shape_arithmetic as compute_shape_arithmetic,
    is_shape_arithmetic as is_shape_arithmetic,
    reads_only_a_shape as reads_only_a_shape,
)
from epkit_graph.ops.windows import Window as Window, sliding_windows as sliding_windows
