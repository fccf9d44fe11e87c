"""The operators in which every decomposition ends, and the restricted form of each."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from epkit.sdk import DataType, Node, Value

OPSET = 25
"""The opset of the nodes that decompositions make."""

NEWEST_OPSET = 29
"""What an operator means after this opset is not known here."""

FLOAT8 = frozenset(dtype for dtype in DataType if dtype.name.startswith("FLOAT8"))


class _Form(NamedTuple):
    """`since` is the first opset in which a node of this form means what it does in `OPSET`."""

    since: int
    text: str
    holds: Callable[[Node], bool] = lambda node: True


def _is_plain_cast(node: Node) -> bool:
    target = node.attributes["to"]
    saturates = target in FLOAT8 and node.attributes.get("saturate", 1)
    return target != DataType.FLOAT8E8M0 and not saturates


def _is_plain_convolution(node: Node) -> bool:
    lengths = [len(node.attributes.get(name, ())) for name in ("pads", "strides", "dilations")]
    return lengths == [4, 2, 2] and node.attributes["auto_pad"] == "NOTSET"


def _has_matrices(node: Node) -> bool:
    return all((value.rank or 0) >= 2 for value in node.reads())


def _has_one_float_type(node: Node) -> bool:
    first, *others = {value.dtype for value in node.reads()}
    return not others and first not in (DataType.INT32, DataType.INT64)


def _lists_axes(node: Node) -> bool:
    axes = node.input(1)
    if axes is None or axes.rank != 1:
        return False
    return bool(node.attributes["noop_with_empty_axes"]) or _length(axes) > 0


def _has_literal_sizes(node: Node) -> bool:
    shape = node.input(1)
    if shape is None or shape.rank != 1:
        return False
    return bool(node.attributes.get("allowzero")) or (
        (sizes := shape.constant) is not None and bool(sizes.all())
    )


def _has_vectors(node: Node) -> bool:
    return all(value.rank in (1, None) for value in filter(None, node.inputs[1:]))


def _states_a_permutation(node: Node) -> bool:
    order = node.attributes.get("perm")
    return order is not None and sorted(order) == list(range(len(order)))


def _length(vector: Value) -> int:
    (length,) = vector.shape or (None,)
    return length if isinstance(length, int) else 0


_BROADCASTING = "Two operands of one type, which broadcast as in numpy"
_REDUCTION = "`axes` is given, and an empty one reduces nothing. `keepdims` is 0 or 1"

_FORMS = {
    "Add": _Form(7, f"{_BROADCASTING}. Integers wrap around"),
    "Sub": _Form(7, "As Add"),
    "Mul": _Form(7, "As Add"),
    "Div": _Form(
        7, "As Add. A quotient of integers is rounded towards zero, and one by 0 is an error"
    ),
    "Pow": _Form(7, "As Add, on floats only", _has_one_float_type),
    "Equal": _Form(7, f"{_BROADCASTING}. NaN equals nothing"),
    "Less": _Form(7, "As Equal"),
    "Where": _Form(9, "Three operands, which broadcast. The element not chosen has no effect"),
    "Sqrt": _Form(6, "On floats"),
    "Exp": _Form(6, "On floats"),
    "Log": _Form(6, "On floats"),
    "Sin": _Form(7, "On floats"),
    "Erf": _Form(9, "On floats"),
    "Round": _Form(11, "On floats. A half goes to the even neighbour"),
    "Cast": _Form(
        6,
        "To any type, its own included, but float8e8m0. To a float8 it never saturates",
        _is_plain_cast,
    ),
    "ReduceSum": _Form(13, _REDUCTION, _lists_axes),
    "ReduceMax": _Form(
        18, "As ReduceSum. A NaN gives NaN, and no elements give the least value", _lists_axes
    ),
    "MatMul": _Form(1, "Both operands have rank 2 or more. Batch axes broadcast", _has_matrices),
    "Conv": _Form(
        1,
        "Two spatial axes, with `pads`, `strides`, `dilations` and `group` all stated, and no"
        " `auto_pad`. The bias is optional",
        _is_plain_convolution,
    ),
    "Reshape": _Form(5, "A size of 0 means 0. One size may be -1", _has_literal_sizes),
    "Transpose": _Form(1, "`perm` is stated", _states_a_permutation),
    "Expand": _Form(8, "The tensor and the shape broadcast as in numpy", _has_vectors),
    "Concat": _Form(4, "An operand of length 0 along `axis` is skipped"),
    "Slice": _Form(
        10,
        "`starts`, `ends`, `axes` and `steps` are all given",
        lambda node: len(list(node.reads())) == 5 and _has_vectors(node),
    ),
    "Gather": _Form(1, "A negative index counts from the end. One out of range is an error"),
}

PRIMITIVES: Mapping[str, str] = MappingProxyType({op: form.text for op, form in _FORMS.items()})
"""The operators in which every decomposition ends, each with a statement of its form."""


def why_not_primitive(node: Node) -> str | None:
    """A reason to refuse a node that is not one of the `PRIMITIVES` in its form, or `None`."""
    form = _FORMS.get(node.op)
    if form is None:
        return f"{node.op} is not a primitive"
    if not form.since <= node.version <= NEWEST_OPSET:
        return f"the primitive {node.op} is that of opsets {form.since} to {NEWEST_OPSET}"
    if any(value.dtype in (None, DataType.STRING) for value in (*node.reads(), *node.writes())):
        return "primitives work on tensors of numbers or booleans, whose types are known"
    if not form.holds(node):
        return f"it is not in the form of the primitive: {form.text}"
    return None
