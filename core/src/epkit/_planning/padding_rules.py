"""Working out what a model's buckets pad and trim. Importing this module imports onnx."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from epkit._events import core_logger
from epkit._planning.buckets import Buckets, Fill
from epkit._plugins.plugin import suggest
from epkit.errors import InvalidOption
from epkit.sdk import (
    Array,
    DataType,
    OptionalType,
    SequenceType,
    Shape,
    TensorType,
    Value,
    ValueType,
)
from epkit_graph.infer.lengths import Length, Lengths, Terms
from epkit_graph.load.model import Model
from epkit_graph.support.frozen import frozen


class Mask(NamedTuple):
    """An input whose sum tells a decoder where its new tokens end.

    Attributes:
        total: The dimension of its second axis.
        tokens: The dimension of the new tokens, or their fixed number.
    """

    name: str
    total: str
    tokens: int | str


@frozen()
class PaddingRules:
    """All that a run needs to know. It holds nothing of the graph.

    Attributes:
        buckets: By dimension.
        bucketed: Those dimensions, and the ones that are sums with such a part.
        inputs: By input and axis, the parts of the axes that are padded or give a needed size.
        fills: By input and dimension, a scalar to pad with.
        outputs: By output and axis, the lengths that padding may change.
    """

    buckets: Mapping[str, Buckets]
    bucketed: frozenset[str]
    inputs: Mapping[str, Mapping[int, Terms]]
    fills: Mapping[tuple[str, str], Array]
    outputs: Mapping[str, Mapping[int, Length]]
    masks: tuple[Mask, ...]


def padding_rules(
    model: Model, input_types: Mapping[Value, ValueType], declared: Iterable[Buckets]
) -> PaddingRules | None:
    """`None` if no buckets apply. Raises `InvalidOption` where the padding would be a guess."""
    buckets = _applicable(declared, input_types.values())
    if not buckets:
        return None
    lengths = Lengths(model, input_types, buckets)
    for name in buckets:
        if (terms := lengths.parts_of(name)) != (name,):
            parts = " + ".join(map(str, terms))
            raise InvalidOption(f"dimension {name!r} is {parts}; give buckets to its parts")
    bucketed = {name for name, terms in lengths.sums.items() if buckets.keys() & terms}
    masks = _masks(lengths, buckets)
    padded = {*buckets, *(mask.total for mask in masks)}
    if padded != buckets.keys():
        lengths = Lengths(model, input_types, padded)

    axes = {
        value: {at: lengths.parts_of(d) for at, d in enumerate(_shape(each)) if type(d) is str}
        for value, each in input_types.items()
    }
    fills = {
        (value.name, name): _fill(buckets.get(name), value, name, model)
        for value, own in axes.items()
        for terms in own.values()
        for name in padded.intersection(terms)
    }
    for name, each in buckets.items():
        having = [owner for owner, dimension in fills if dimension == name]
        _require_among(each.fill, having, f"input with the dimension {name!r} named")

    outputs = _outputs(model, lengths, buckets, padded)
    for mask in masks:
        if isinstance(mask.tokens, str) and mask.tokens in buckets:
            _refuse_summaries(model, lengths, buckets[mask.tokens], mask)
    sums = [terms for own in axes.values() for terms in own.values() if padded & {*terms}]
    sums += (length.terms for own in outputs.values() for length in own.values())
    needed = {term for terms in sums for term in terms}
    needed.update(term for mask in masks for term in (mask.total, mask.tokens))
    inputs = {
        value.name: {axis: terms for axis, terms in own.items() if needed.issuperset(terms)}
        for value, own in axes.items()
        if _is_always_a_tensor(value, model)
    }
    readable = {terms for own in inputs.values() for terms in own.values()}
    for term in needed:
        if isinstance(term, str) and (term,) not in readable:
            raise InvalidOption(f"padding needs the size of {term!r}, which no required input has")
    return PaddingRules(buckets, frozenset(bucketed), inputs, fills, outputs, masks)


def _applicable(declared: Iterable[Buckets], types: Iterable[ValueType]) -> dict[str, Buckets]:
    names = list(dict.fromkeys(d for each in types for d in _shape(each) if isinstance(d, str)))
    buckets = {}
    for each in declared:
        if each.is_optional and each.dimension not in names:
            core_logger.info("no buckets for %r: the free dimensions are %s", each.dimension, names)
        else:
            buckets[each.dimension] = each
    _require_among(buckets, names, "free dimension")
    return buckets


def _masks(lengths: Lengths, buckets: Collection[str]) -> tuple[Mask, ...]:
    masks = []
    for node, tokens, mask, total in lengths.decoders():
        parts = lengths.parts_of(total or 0)
        if mask and isinstance(total, str) and len(parts) == 1 and tokens is not None:
            masks.append(Mask(mask, total, tokens))
        elif tokens is None or any(term in buckets for term in (tokens, *parts)):
            raise InvalidOption(
                f"node {node!r} appends tokens to a cache, and epkit cannot trace their number and "
                "position to the inputs' shapes and a mask, so padding could corrupt that cache"
            )
    return tuple(
        mask for mask in dict.fromkeys(masks) if mask.total in buckets or mask.tokens in buckets
    )


def _outputs(
    model: Model, lengths: Lengths, buckets: Mapping[str, Buckets], padded: set[str]
) -> dict[str, dict[int, Length]]:
    names = [value.name for value in model.graph.outputs]
    for each in buckets.values():
        _require_among(each.trim, names, "output")
    outputs = {}
    for index, name in enumerate(names):
        stated = {each.dimension: each.trim[name] for each in buckets.values() if name in each.trim}
        found = lengths.of_output(index)
        if not stated and (found is None or None in found):
            what = "the shape" if found is None else f"axis {found.index(None)}"
            raise InvalidOption(
                f"epkit cannot tell how {what} of output {name!r} follows from "
                f"{' and '.join(map(repr, buckets))}, so it cannot trim the padding. Remedy: list "
                f"the axes that have the dimension, if any, as in trim={{{name!r}: [0]}}."
            )
        derived = padded - stated.keys()
        outputs[name] = {
            axis: length
            for axis, length in enumerate(found or ())
            if length and (derived.intersection(length.terms) or (length.at_least and not stated))
        }
        for dimension, listed in stated.items():
            for axis in listed:
                if axis < 0 or (found and axis >= len(found)):
                    raise InvalidOption(f"buckets: output {name!r} has no axis {axis} to trim")
                outputs[name][axis] = Length((dimension,))
    return outputs


def _refuse_summaries(model: Model, lengths: Lengths, tokens: Buckets, mask: Mask) -> None:
    """The mask counts padding as tokens, so whatever sums the tokens up would take it in."""
    for index, value in enumerate(model.graph.outputs):
        found = lengths.of_output(index)
        terms = {term for length in found or () if length for term in length.terms}
        if found and value.name not in tokens.trim and terms.isdisjoint((mask.tokens, mask.total)):
            raise InvalidOption(
                f"output {value.name!r} has no place for each token, so padding {mask.tokens!r} "
                "would change it, as it would a recurrent state or a sliding window's cache. "
                f"Remedy: give buckets only to {mask.total!r}, and feed prompts in equal pieces."
            )


def _fill(buckets: Buckets | None, value: Value, dimension: str, model: Model) -> Array:
    if value.dtype is None or not _is_always_a_tensor(value, model):
        raise InvalidOption(
            f"input {value.name!r} has the dimension {dimension!r}, but only a tensor that has no "
            "default can be padded"
        )
    given = buckets.fill.get(value.name) if buckets else None
    if value.dtype is DataType.STRING:
        return np.array("" if given is None else str(given), object)
    if (number := _as_number(0 if given is None else given, value.dtype)) is None:
        raise InvalidOption(
            f"the fill {given!r} does not fit input {value.name!r}, of {value.dtype}"
        )
    return number


def _as_number(given: Fill, dtype: DataType) -> Array | None:
    """Text is read as a number, since command lines give only text."""
    try:
        number = json.loads(given) if isinstance(given, str) else given
        with np.errstate(over="raise", invalid="raise"):
            scalar = np.array(number).astype(dtype.numpy)
    except (ValueError, TypeError, ArithmeticError, RecursionError):
        return None
    is_discrete = dtype is DataType.BOOL or "INT" in dtype.name
    fits = isinstance(number, int | float) and (not is_discrete or scalar.item() == number)
    return scalar if fits else None


def _is_always_a_tensor(value: Value, model: Model) -> bool:
    return isinstance(value.type, TensorType) and value.name not in model.defaults


def _shape(declared: ValueType | None) -> Shape:
    if isinstance(declared, OptionalType | SequenceType):
        return _shape(declared.element)
    return declared.shape or () if isinstance(declared, TensorType) else ()


def _require_among(given: Iterable[str], known: list[str], what: str) -> None:
    for name in given:
        if name not in known:
            hint = suggest(str(name), known)
            raise InvalidOption(f"buckets: there is no {what} {name!r}{hint}; there are {known}")
