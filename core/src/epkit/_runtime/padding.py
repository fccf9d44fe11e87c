"""Padding a run's feeds to their buckets, and trimming its results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from epkit._runtime.memory import OnDevice, type_and_shape
from epkit._runtime.signature import Request, Signature
from epkit.errors import InvalidInput, InvalidOption, OutOfMemory
from epkit.sdk import Array

if TYPE_CHECKING:
    from epkit._planning.padding_rules import PaddingRules
    from epkit_graph.infer.lengths import Length, Terms

_Parts: TypeAlias = list[tuple[int, int]]
"""The real and the padded length of each part of an axis."""


def run_padded(
    rules: PaddingRules,
    signature: Signature,
    request: Request,
    run: Callable[[Request], list[Any]],
) -> list[Any]:
    """Give what `run` gives for the request, but have it compute on padded feeds."""
    if request.variant.probes:  # Nothing says how to trim inner values.
        return run(request)
    feeds = signature.feeds_of(request)
    sizes = _Sizes(rules, feeds)
    padded = _pad_all(sizes, feeds)
    cuts = [sizes.cuts(rules.outputs[name], padded) for name in request.names]

    # A bound buffer has the real shape, so core fills it after the run if padding touches it.
    inputs = list(padded.values())
    wanted = zip(request.positions, request.names, cuts, strict=True)
    trimmed = {at: name for at, name, cut in wanted if cut}
    targets = {
        at: target
        for at, target in request.targets.items()
        if at not in trimmed
        and (target.input is None or inputs[target.input] is request.inputs[target.input])
    }
    results = run(
        request._replace(
            inputs=inputs,
            may_stay={n for n in request.names if n in request.may_stay} - {*trimmed.values()},
            targets=request.targets if len(targets) == len(request.targets) else targets,
        )
    )
    return list(map(_trim, request.names, results, cuts))


def padded_inputs(rules: PaddingRules, signature: Signature, request: Request) -> list[Any]:
    """What `run_padded` would have the plan compute on."""
    feeds = signature.feeds_of(request)
    return list(_pad_all(_Sizes(rules, feeds), feeds).values())


def _pad_all(sizes: _Sizes, feeds: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return {name: sizes.pad(name, feed) for name, feed in feeds.items()}
    except (MemoryError, ValueError) as error:
        raise OutOfMemory(f"the padded feeds do not fit in memory: {error}") from None


class _Sizes:
    """The real and the padded size of each dimension in one run."""

    def __init__(self, rules: PaddingRules, feeds: Mapping[str, Any]) -> None:
        self._rules = rules
        self._feeds = feeds
        self._real = self._read()
        self._padded = dict(self._real)
        self._extra_ones: dict[str, int] = {}
        totals = {mask.total for mask in rules.masks}
        for name, buckets in rules.buckets.items():
            if name not in totals:
                self._padded[name] = buckets.holding(self._real[name])
        for mask in rules.masks:
            self._size_mask(*mask)

    def pad(self, name: str, feed: Any) -> Any:
        """The feed itself, if it needs no padding."""
        for axis, terms in self._rules.inputs.get(name, {}).items():
            parts = self._parts(terms)
            if all(real == padded for real, padded in parts):
                continue
            array, start, pieces = _on_host(feed), 0, []
            for term, (real, padded) in zip(terms, parts, strict=True):
                pieces.append(_along(array, axis, start, real))
                start += real
                if ones := self._extra_ones.get(name, 0) if axis == 1 else 0:
                    pieces.append(_filled(np.ones((), array.dtype), array, axis, ones))
                if padded > real:
                    fill = self._rules.fills[name, str(term)]
                    pieces.append(_filled(fill, array, axis, padded - real - ones))
            feed = np.ascontiguousarray(np.concatenate(pieces, axis))
        return feed

    def cuts(self, lengths: Mapping[int, Length], padded: Mapping[str, Any]) -> dict[int, _Parts]:
        """The parts of those axes of an output that have padding in them."""
        cuts = {}
        for axis, (terms, at_least) in lengths.items():
            parts = self._parts(terms)
            if at_least is not None:
                name, at = at_least
                capacities = _shape(self._feeds[name])[at], _shape(padded[name])[at]
                parts = [(max(parts[0][0], capacities[0]), max(parts[0][1], capacities[1]))]
            if any(real != size for real, size in parts):
                cuts[axis] = parts
        return cuts

    def _read(self) -> dict[str, int]:
        axes = [
            (name, terms, _shape(self._feeds[name])[axis])
            for name, own in self._rules.inputs.items()
            for axis, terms in own.items()
        ]
        sizes: dict[str, int] = {}
        sources: dict[str, str] = {}
        for name, terms, size in axes:
            if len(terms) == 1 and terms[0] not in sizes:
                sizes[str(terms[0])], sources[str(terms[0])] = size, name
        for name, terms, size in axes:
            if size != sum(sizes[term] if isinstance(term, str) else term for term in terms):
                known = (f"{t} is {sizes[t]} in {sources[t]!r}" for t in terms if t in sizes)
                raise InvalidInput(
                    f"input {name!r} has the size {size} for {' + '.join(map(str, terms))}, but "
                    f"{' and '.join(known)}; feeds must agree on a dimension that has buckets"
                )
        return sizes

    def _size_mask(self, name: str, total: str, tokens: int | str) -> None:
        """The new tokens end at the mask's sum, so it must count their padding too.

        The padding then lands after the real tokens, where the next run writes over it.
        """
        real, padded = self._real, self._padded
        ((real_tokens, padded_tokens),) = self._parts((tokens,))
        if real[total] == real_tokens and not _on_host(self._feeds[name]).all():
            # Prompts of unequal lengths are told from later tokens by a mask of their own size.
            padded[total] = padded_tokens
            return
        extra = self._extra_ones[name] = padded_tokens - real_tokens
        padded[total] = real[total] + extra
        if buckets := self._rules.buckets.get(total):
            note = f" once {tokens!r} is padded to {padded_tokens}" if extra else ""
            padded[total] = buckets.holding(padded[total], note)

    def _parts(self, terms: Terms) -> _Parts:
        return [(t, t) if isinstance(t, int) else (self._real[t], self._padded[t]) for t in terms]


def _trim(name: str, result: Any, cuts: Mapping[int, _Parts]) -> Any:
    for axis, parts in cuts.items():
        shape, expected = _shape(result), sum(padded for _, padded in parts)
        if shape[axis : axis + 1] != (expected,):
            raise InvalidOption(
                f"output {name!r} has the shape {list(shape)}, and its axis {axis} should be "
                f"{expected} for the padded feeds, so it cannot be trimmed. Remedy: correct the "
                "model's declaration, or the `trim` of the buckets."
            )
        start, pieces = 0, []
        for real, padded in parts:
            pieces.append(_along(result, axis, start, real))
            start += padded
        result = np.ascontiguousarray(np.concatenate(pieces, axis))
    return result


def _along(array: Array, axis: int, start: int, length: int) -> Array:
    return array[(slice(None),) * axis + (slice(start, start + length),)]


def _filled(scalar: Array, like: Array, axis: int, length: int) -> Array:
    return np.broadcast_to(scalar, (*like.shape[:axis], length, *like.shape[axis + 1 :]))


def _shape(value: Any) -> Sequence[int]:
    found = type_and_shape(value)
    return found[1] if found else ()


def _on_host(feed: Array | OnDevice) -> Array:
    return feed.download() if isinstance(feed, OnDevice) else feed
