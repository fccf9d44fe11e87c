"""Shapes that we work out ourselves, because onnx's inference is too weak or is wrong."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence

from epkit_graph.infer import window_rules
from epkit_graph.infer.facts import Dims, Entries, Fact, Inputs, Size, dims_of, vector_of
from epkit_graph.ir.graph import Node
from epkit_graph.load.tensors import contents

_Rule = Callable[[Node, Inputs], Dims | None]
_EQUATION = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


def has_rule(node: Node) -> bool:
    """Whether onnx should be asked for the element types alone."""
    return node.op in _REPLACEMENTS or node.op in _FOR_EACH_OUTPUT


def apply(node: Node, inputs: Inputs, outputs: Sequence[Fact]) -> None:
    """Set the dimensions of those `outputs` that onnx was not asked about or did not know."""
    op = node.op
    if rule := _REPLACEMENTS.get(op):
        dims = rule(node, inputs)
        for fact in outputs:
            fact.dims = dims if fact.dtype else None
    elif listing := _FOR_EACH_OUTPUT.get(op):
        for fact, dims in zip(outputs, listing(node, inputs), strict=False):
            fact.dims = dims if fact.dtype else None
    elif rule := _COMPLETIONS.get(op):
        for fact in outputs:
            if fact.dims is None and fact.dtype:
                fact.dims = rule(node, inputs)


def _reshape(node: Node, inputs: Inputs) -> Dims | None:
    source, target = dims_of(inputs), vector_of(inputs, 1)
    if target is None or target.count(-1) > 1:
        return None
    zero_copies = not node.attributes.get("allowzero")
    dims: list[int | Size] = []
    for axis, entry in enumerate(target):
        copied = source[axis] if source is not None and axis < len(source) else None
        if entry is None or entry == -1:
            dims.append(Size())
        elif zero_copies and entry == 0:
            dims.append(Size() if copied is None else copied)
        elif zero_copies and isinstance(entry, Size) and entry is not copied:
            dims.append(Size(entry.name))  # Should it be zero, it stands for another size.
        else:
            dims.append(entry)
    if source is None:
        return tuple(dims)
    if -1 in target:
        axis = target.index(-1)
        dims[axis] = _quotient(source, dims[:axis] + dims[axis + 1 :])
    known = [dim for dim in (*source, *dims) if isinstance(dim, int)]
    is_static = len(known) == len(source) + len(dims)
    if is_static and math.prod(known[: len(source)]) != math.prod(known[len(source) :]):
        return None
    return tuple(dims)


def _quotient(dividend: Sequence[int | Size], divisor: Sequence[int | Size]) -> int | Size:
    unknown = [dim for dim in dividend if isinstance(dim, Size)]
    for dim in divisor:
        if isinstance(dim, Size):
            if dim not in unknown:
                return Size()
            unknown.remove(dim)
    above = math.prod(dim for dim in dividend if isinstance(dim, int))
    below = math.prod(dim for dim in divisor if isinstance(dim, int))
    if below <= 0 or above % below:
        return Size()
    if not unknown:
        return above // below
    return unknown[0] if len(unknown) == 1 and above == below else Size()


def _broadcast(first: Dims | None, second: Dims | None) -> Dims | None:
    if first is None or second is None:
        return None
    rank = max(len(first), len(second))
    dims: list[int | Size] = []
    for a, b in zip(*((1,) * (rank - len(each)) + each for each in (first, second)), strict=True):
        if a == b or b == 1:
            dims.append(a)
        elif a == 1:
            dims.append(b)
        elif isinstance(a, int) and isinstance(b, int):
            return None
        elif isinstance(a, Size) and isinstance(b, Size):
            dims.append(Size(a.name if a.name == b.name else None))
        else:
            dims.append(a if isinstance(a, int) else b)
    return tuple(dims)


def _as_dims(entries: Entries | None) -> Dims | None:
    return None if entries is None else tuple(Size() if e is None else e for e in entries)


def _expand(node: Node, inputs: Inputs) -> Dims | None:
    return _broadcast(dims_of(inputs), _as_dims(vector_of(inputs, 1)))


def _constant_of_shape(node: Node, inputs: Inputs) -> Dims | None:
    return _as_dims(vector_of(inputs, 0))


def _compare(node: Node, inputs: Inputs) -> Dims | None:
    return _broadcast(dims_of(inputs, 0), dims_of(inputs, 1))


def _like_first(node: Node, inputs: Inputs) -> Dims | None:
    return dims_of(inputs)


def _layer_norm(node: Node, inputs: Inputs) -> Sequence[Dims]:
    source, axis = dims_of(inputs), node.attributes["axis"]
    if source is None or not -len(source) <= axis < len(source):
        return ()
    statistics = source[:axis] + (1,) * len(source[axis:])
    return source, statistics, statistics


def _attention(node: Node, inputs: Inputs) -> Sequence[Dims]:
    """onnx's inference takes a size that it does not know for zero."""
    ranks = {len(dims) for index in range(3) if (dims := dims_of(inputs, index)) is not None}
    if ranks not in ({3}, {4}):
        return ()
    (rank,) = ranks
    query, key, value = (
        _by_heads(dims_of(inputs, index), node.attributes.get(name, 0))
        for index, name in enumerate(("q_num_heads", "kv_num_heads", "kv_num_heads"))
    )
    batch, heads, queries, _ = query
    keys = _total([_by_heads(dims_of(inputs, 4), 0)[2], key[2]]) if node.input(4) else key[2]
    width = heads * value[3] if isinstance(heads, int) and isinstance(value[3], int) else Size()
    return (
        (batch, heads, queries, value[3]) if rank == 4 else (batch, queries, width),
        (batch, key[1], keys, key[3]),
        (batch, value[1], keys, value[3]),
        (batch, heads, queries, keys),
    )


def _by_heads(dims: Dims | None, heads: int) -> Dims:
    """As [batch, head, sequence, element], from that or from [batch, sequence, head * element]."""
    if dims is not None and len(dims) == 4:
        return dims
    if dims is None or len(dims) != 3 or heads < 1:
        return (Size(), Size(), Size(), Size())
    return (dims[0], heads, dims[1], _quotient(dims[2:], [heads]))


def slice_arguments(node: Node, inputs: Inputs) -> list[tuple[int | Size | None, ...]] | None:
    """The start, end, axis and step of each cut that a Slice makes."""
    if node.op == "Slice" and node.version < 10:
        starts, ends = node.attributes["starts"], node.attributes["ends"]
        axes, steps = node.attributes.get("axes"), None
    else:
        starts, ends, axes, steps = (vector_of(inputs, index) for index in range(1, 5))
        if starts is None or ends is None:
            return None
        if (axes is None and node.input(3)) or (steps is None and node.input(4)):
            return None
    axes = range(len(starts)) if axes is None else axes
    steps = (1,) * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps):
        return None
    return list(zip(starts, ends, axes, steps, strict=True))


def slice_range(size: int, start: int, end: int, step: int) -> range | None:
    """The indices that a cut selects, or `None` where runtimes differ."""
    if step == 0:
        return None
    if step < 0 and (start < -size or end >= 2**31 - 1):
        return None
    return range(size)[start:end:step]


def _slice(node: Node, inputs: Inputs) -> Dims | None:
    source, cuts = dims_of(inputs), slice_arguments(node, inputs)
    if source is None:
        return None
    dims = list(source)
    seen = set()
    for start, end, axis, step in cuts if cuts is not None else [(None,) * 4]:
        if not isinstance(axis, int):
            return tuple(Size() for _ in source)
        if not -len(source) <= axis < len(source) or axis % len(source) in seen:
            return None
        seen.add(axis % len(source))
        size, dims[axis] = source[axis], Size()
        if isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
            if isinstance(size, Size):
                if (start, step) == (0, 1) and end >= 2**62:
                    dims[axis] = size
            elif (selected := slice_range(size, start, end, step)) is not None:
                dims[axis] = len(selected)
    return tuple(dims)


def _range(node: Node, inputs: Inputs) -> Dims | None:
    bounds = [fact.entries[0] if fact and fact.entries else None for fact in inputs]
    if bounds[0] == 0 and bounds[2] == 1 and isinstance(bounds[1], Size):
        return (bounds[1],)
    constants = [fact.constant for fact in inputs if fact and fact.constant and fact.dims == ()]
    if len(constants) < 3:
        return (Size(),)
    arrays = [contents(constant) for constant in constants]
    if arrays[0].dtype.kind == "i":
        first, last, stride = map(int, arrays)
        return (max(0, -((first - last) // stride)),) if stride else (Size(),)
    start, limit, delta = map(float, arrays)
    steps = (limit - start) / delta if delta else math.nan
    if not math.isfinite(steps):
        return (Size(),)
    # Just beside a whole number, the count depends on the precision it is computed in.
    is_close_call = 0 < abs(steps - round(steps)) <= abs(steps) * 1e-6
    return (Size() if is_close_call or arrays[0].itemsize < 4 else max(0, math.ceil(steps)),)


def _einsum(node: Node, inputs: Inputs) -> Dims | None:
    left, arrow, right = node.attributes["equation"].replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(inputs):
        return None
    labelled: dict[str, Dims | None] = {}
    for index, term in enumerate(terms):
        parts, dims = _EQUATION.fullmatch(term), dims_of(inputs, index)
        if parts is None or dims is None:
            return None
        head, ellipsis, tail = parts.groups()
        spare = len(dims) - len(head) - len(tail)
        if spare < 0 or (spare and not ellipsis):
            return None
        named = dims[: len(head)] + dims[len(head) + spare :]
        pieces = [(label, (dim,)) for label, dim in zip(head + tail, named, strict=True)]
        for label, piece in [*pieces, ("...", dims[len(head) : len(head) + spare])]:
            labelled[label] = _broadcast(labelled.get(label, ()), piece)
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    if (parts := _EQUATION.fullmatch(right)) is None:
        return None
    result: Dims = ()
    for label in [*parts[1], *filter(None, [parts[2]]), *parts[3]]:
        if (sizes := labelled.get(label)) is None:
            return None
        result += sizes
    return result


def _same_rank(node: Node, inputs: Inputs) -> Dims | None:
    source = dims_of(inputs)
    return source and tuple(Size() for _ in source)


def _spectrogram(node: Node, inputs: Inputs) -> Dims | None:
    signal = dims_of(inputs)
    return (signal[0] if signal else Size(), Size(), Size(), 2)


def _split(node: Node, inputs: Inputs) -> Dims | None:
    source, axis = dims_of(inputs), node.attributes.get("axis", 0)
    if source is None or not -len(source) <= axis < len(source):
        return None
    return tuple(Size() if i == axis % len(source) else dim for i, dim in enumerate(source))


def _concat(node: Node, inputs: Inputs) -> Dims | None:
    """An input that has no length along the axis is skipped, whatever its other sizes are."""
    parts = [fact.dims if fact else None for fact in inputs]
    known = [part for part in parts if part is not None]
    ranks, axis = set(map(len, known)), node.attributes.get("axis", 1)
    if len(ranks) != 1 or not -len(known[0]) <= axis < len(known[0]):
        return None
    (rank,) = ranks
    shapes = [tuple(Size() for _ in range(rank)) if part is None else part for part in parts]
    candidates = [shape for shape in shapes if shape[axis] != 0] or shapes[:1]
    if certain := [shape for shape in candidates if isinstance(shape[axis], int)]:
        dims = [_all_of(sizes) for sizes in zip(*certain, strict=True)]
    else:
        # Should they all turn out empty, the first input's sizes count.
        dims = [_one_of(sizes) for sizes in zip(shapes[0], *candidates, strict=True)]
    dims[axis] = _total([shape[axis] for shape in candidates])
    return tuple(dims)


def _all_of(sizes: Dims) -> int | Size:
    """The most telling of several sizes that must be equal."""
    numbers = [size for size in sizes if isinstance(size, int)]
    named = [size for size in sizes if isinstance(size, Size) and size.name]
    return (*numbers, *named, *sizes)[0]


def _one_of(sizes: Dims) -> int | Size:
    if len(set(sizes)) == 1:
        return sizes[0]
    return Size(next((size.name for size in sizes if isinstance(size, Size) and size.name), None))


def _total(lengths: Sequence[int | Size]) -> int | Size:
    numbers = [length for length in lengths if isinstance(length, int)]
    if len(numbers) == len(lengths):
        return sum(numbers)
    return lengths[0] if len(lengths) == 1 else Size()


def _stated_axes(node: Node, inputs: Inputs) -> Entries | None:
    return node.attributes.get("axes") if node.version < 13 else vector_of(inputs, 1)


def _distinct(axes: Entries, rank: int) -> set[int] | None:
    """The axes counted from the front, if all are known, within the rank and different."""
    found = {axis % rank for axis in axes if isinstance(axis, int) and -rank <= axis < rank}
    return found if len(found) == len(axes) else None


def _unsqueeze(node: Node, inputs: Inputs) -> Dims | None:
    source, axes = dims_of(inputs), _stated_axes(node, inputs)
    if axes is None and dims_of(inputs, 1) == () and (scalar := inputs[1]):
        axes = scalar.entries  # Not allowed, but common.
    if source is None or axes is None:
        return None
    rank = len(source) + len(axes)
    if (added := _distinct(axes, rank)) is None:
        return tuple(Size() for _ in range(rank))
    kept = iter(source)
    return tuple(1 if axis in added else next(kept) for axis in range(rank))


def _squeeze(node: Node, inputs: Inputs) -> Dims | None:
    source, axes = dims_of(inputs), _stated_axes(node, inputs)
    if source is None:
        return None
    if axes == () or (axes is None and node.input(1) is None):
        is_static = all(isinstance(dim, int) for dim in source)
        return tuple(dim for dim in source if dim != 1) if is_static else None
    removed = _distinct(tuple(set(axes)), len(source)) if axes else None
    if removed is None or any(isinstance(source[a], int) and source[a] != 1 for a in removed):
        return None
    return tuple(dim for axis, dim in enumerate(source) if axis not in removed)


_REPLACEMENTS: Mapping[str, _Rule] = {
    "Affine": _like_first,
    "AveragePool": window_rules.pool,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Conv": window_rules.convolution,
    "ConvInteger": window_rules.convolution,
    "ConvTranspose": window_rules.transposed_convolution,
    "Crop": window_rules.crop,
    "DeformConv": window_rules.convolution,
    "DynamicSlice": _slice,
    "Einsum": _einsum,
    "Expand": _expand,
    "GreaterOrEqual": _compare,
    "GroupNormalization": _like_first,
    "ImageScaler": _like_first,
    "LessOrEqual": _compare,
    "LpPool": window_rules.pool,
    "MaxPool": window_rules.pool,
    "MeanVarianceNormalization": _like_first,
    "MemcpyFromHost": _like_first,
    "MemcpyToHost": _like_first,
    "ParametricSoftplus": _like_first,
    "QLinearConv": window_rules.convolution,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": window_rules.resize,
    "Scale": _like_first,
    "ScaledTanh": _like_first,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "ThresholdedRelu": _like_first,
    "Unsqueeze": _unsqueeze,
    "Upsample": window_rules.resize,
}
_FOR_EACH_OUTPUT: Mapping[str, Callable[[Node, Inputs], Sequence[Dims]]] = {
    "Attention": _attention,
    "LayerNormalization": _layer_norm,
    "SimplifiedLayerNormalization": _layer_norm,
}
_COMPLETIONS: Mapping[str, _Rule] = {
    "CenterCropPad": _same_rank,
    "MaxUnpool": _same_rank,
    "Pad": _same_rank,
    "STFT": _spectrogram,
    "Split": _split,
    "Tile": _same_rank,
    "TopK": _same_rank,
}
