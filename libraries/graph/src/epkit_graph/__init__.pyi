from ._deferred import to_onnx as to_onnx, widen_halves as widen_halves
from .ops.operands import operand as operand
from .ops.sampling import ResizedAxis as ResizedAxis, resized_axes as resized_axes
from .ops.table import compute_shape_arithmetic as compute_shape_arithmetic
from .ops.windows import Window as Window, sliding_windows as sliding_windows
