"""A provider with kernels for the 25 primitives only. The toolkit rewrites the rest into them."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import epkit_toolkit as toolkit
from epkit import sdk
from epkit.sdk import Array, DataType

TABLE = toolkit.SupportTable(
    opset=29, types=set(DataType) - {DataType.STRING, DataType.COMPLEX64, DataType.COMPLEX128}
)


def divide(a: Array, b: Array) -> Array:
    if a.dtype.kind not in "iu":
        return np.asarray(a / b)
    if a.size and not b.all():
        raise sdk.InvalidInput("an integer is divided by zero")
    return np.asarray((a - np.fmod(a, b)) // b)  # Towards zero.


def cast(x: Array, *, to: int, saturate: int, round_mode: str) -> Array:
    # ml_dtypes cannot convert between some of its own types.
    source = x if x.dtype.isbuiltin == 1 else x.astype(np.float32)
    return source.astype(DataType(to).numpy)


def reduce_sum(x: Array, axes: Array, *, keepdims: int, noop_with_empty_axes: int) -> Array:
    dtype = x.dtype if x.dtype.kind in "iu" else np.float64
    return np.asarray(x.sum(tuple(axes), dtype, keepdims=bool(keepdims)))


def reduce_max(x: Array, axes: Array, *, keepdims: int, noop_with_empty_axes: int) -> Array:
    kind = x.dtype.kind
    least = False if kind == "b" else np.iinfo(x.dtype).min if kind in "iu" else -np.inf
    return np.asarray(x.max(tuple(axes), keepdims=bool(keepdims), initial=least))


def convolve(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    *,
    pads: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    group: int,
    kernel_shape: Sequence[int] | None,
) -> Array:
    """Each window becomes a column, so that a group's filters are one matrix product."""
    top, left, bottom, right = pads
    padded = np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)])
    extents = (np.array(weights.shape[2:]) - 1) * dilations + 1
    windows = sliding_window_view(padded, tuple(extents), (2, 3))
    windows = windows[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
    batch, _, height, width, _, _ = windows.shape
    filters, depth = len(weights), math.prod(weights.shape[1:])
    columns = windows.transpose(0, 1, 4, 5, 2, 3).reshape(batch, group, depth, height * width)
    products = weights.reshape(group, filters // group, depth) @ columns
    y: Array = products.reshape(batch, filters, height, width)
    return y if bias is None else y + bias.reshape(filters, 1, 1)


def reshape(x: Array, shape: Array, *, allowzero: int) -> Array:
    return x.reshape(shape)


def expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape)))


def concatenate(*parts: Array, axis: int) -> Array:
    return np.concatenate([part for part in parts if part.shape[axis]] or parts[:1], axis)


def cut(x: Array, starts: Array, ends: Array, axes: Array, steps: Array) -> Array:
    index = [slice(None)] * x.ndim
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        # Going backwards from before the first element, Python takes nothing and ONNX takes it.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


KERNELS: dict[str, Callable[..., object]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": divide,
    "Pow": np.power,
    "Equal": np.equal,
    "Less": np.less,
    "Where": lambda condition, a, b: np.where(condition, a, b),
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Log": np.log,
    "Sin": np.sin,
    "Erf": lambda x: np.vectorize(math.erf, [float])(x),
    "Round": np.rint,
    "Cast": cast,
    "ReduceSum": reduce_sum,
    "ReduceMax": reduce_max,
    "MatMul": np.matmul,
    "Conv": convolve,
    "Reshape": reshape,
    "Transpose": lambda x, *, perm: x.transpose(perm),
    "Expand": expand,
    "Concat": concatenate,
    "Slice": cut,
    "Gather": lambda x, indices, *, axis: x.take(indices, axis),
}
for op, kernel in KERNELS.items():
    TABLE.add(op, kernel, refuse=toolkit.why_not_primitive)


@sdk.hookimpl
def epkit_describe() -> sdk.Description:
    return sdk.Description(
        api_version=1, concurrent=True, quick_compile=True, host_shape_arithmetic=True
    )


@sdk.hookimpl
def epkit_capability(
    graph: sdk.Graph, nodes: Sequence[sdk.Node]
) -> Iterator[sdk.Claim | sdk.Refusal]:
    return TABLE.claims(graph, nodes, fuse=False)


@sdk.hookimpl
def epkit_decompose(node: sdk.Node) -> sdk.Graph | None:
    return toolkit.decompose(node)


@sdk.hookimpl
def epkit_compile(partition: sdk.Partition) -> sdk.Executable:
    """Halves are computed in float32, and stay so from one node to the next."""
    nodes = toolkit.widen_halves(partition).nodes
    shape_arithmetic = {node.name for node in partition.host_nodes}
    on_host = frozenset(node for node in nodes if node.name in shape_arithmetic)
    claims = tuple(sdk.Claim(node) for node in nodes if node not in on_host)
    widened = dataclasses.replace(partition, nodes=nodes, claims=claims, host_nodes=on_host)
    return toolkit.StepList(widened, TABLE)


@sdk.hookimpl
def epkit_load(data: memoryview) -> sdk.Executable:
    return toolkit.StepList.load(data, TABLE)
