"""Constants in float16 and bfloat16, and their float32 forms. Each is converted when it is read."""

from __future__ import annotations

import numpy as np

from epkit_graph.errors import OutOfMemory
from epkit_graph.ir.graph import Value
from epkit_graph.ir.types import Array, DataType, TensorType
from epkit_graph.support.frozen import frozen

HALVES = frozenset({DataType.FLOAT16, DataType.BFLOAT16})


@frozen(slots=True, eq=False)
class WidenedConstant(Value):
    """A float32 constant that stands for one of the type `declared`."""

    declared: DataType | None = None


@frozen()
class _Converted:
    source: Value
    dtype: DataType

    def __call__(self) -> Array:
        try:
            with np.errstate(all="ignore"):  # Too large a number becomes infinite, as in a Cast.
                array = np.asarray(self.source.constant).astype(self.dtype.numpy)
        except MemoryError:
            raise OutOfMemory(f"the tensor {self.source.name!r} does not fit in memory") from None
        array.flags.writeable = False
        return array


def rounded(constant: Value, dtype: DataType) -> Value:
    """A float32 constant as halves. `unrounded` still gives its full precision."""
    return Value(constant.name, TensorType(dtype, constant.shape), _Converted(constant, dtype))


def unrounded(value: Value) -> Value | None:
    """The float32 constant that `rounded` made this value of, if it did."""
    contents = value._contents
    return contents.source if isinstance(contents, _Converted) and value.dtype in HALVES else None


def widened(constant: Value, *, keep_digits: bool = True) -> WidenedConstant:
    """A constant of halves in float32."""
    exact = unrounded(constant) if keep_digits else None
    contents = exact._contents if exact else _Converted(constant, DataType.FLOAT)
    wide_type = TensorType(DataType.FLOAT, constant.shape)
    return WidenedConstant(constant.name, wide_type, contents, constant.dtype)
