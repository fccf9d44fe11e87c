"""The sizes that a user wants a dimension padded to."""

from __future__ import annotations

import bisect
import itertools
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from epkit.errors import InvalidInput, InvalidOption
from epkit_graph.support.frozen import frozen

VARIABLE = "EPKIT_BUCKETS"
MAX_BUCKETS = 1024
MAX_SIZE = 2**31 - 1

Fill: TypeAlias = bool | int | float | str


@frozen()
class Buckets:
    """The buckets of one dimension.

    Attributes:
        sizes: In rising order.
        fill: What to pad an input with, by its name.
        trim: The axes that have this dimension, for the outputs of which the user has said so.
        is_optional: They do not apply to a model that lacks the dimension.
    """

    dimension: str
    sizes: tuple[int, ...]
    fill: Mapping[str, Fill]
    trim: Mapping[str, tuple[int, ...]]
    is_optional: bool = False

    def holding(self, size: int, note: str = "") -> int:
        """The smallest bucket that is large enough."""
        if size > self.sizes[-1]:
            raise InvalidInput(
                f"dimension {self.dimension!r} is {size}{note}, "
                f"and its largest bucket is {self.sizes[-1]}"
            )
        return self.sizes[bisect.bisect_left(self.sizes, size)]


def checked_buckets(
    name: str,
    sizes: Iterable[int],
    fill: Mapping[str, Fill] | None = None,
    trim: Mapping[str, Iterable[int]] | None = None,
) -> Buckets:
    if not (isinstance(name, str) and name):
        raise InvalidOption(f"a dimension's name must be some text, not {name!r}")
    listed = _integers(sizes, f"the buckets of {name!r}")
    if not listed or min(listed) < 0 or max(listed) > MAX_SIZE:
        raise InvalidOption(f"the buckets of {name!r} must be sizes from 0 to {MAX_SIZE}")
    for what, given in (("fill", fill), ("trim", trim)):
        if not isinstance(given, Mapping | None):
            raise InvalidOption(f"{what} must be a dict by the names of values, not {given!r}")
    fills = {n: v.item() if isinstance(v, np.generic) else v for n, v in (fill or {}).items()}
    for key, value in fills.items():
        if not isinstance(value, Fill):
            raise InvalidOption(f"the fill for {key!r} must be a number or text, not {value!r}")
    axes = {n: _integers(each, f"the axes to trim of {n!r}") for n, each in (trim or {}).items()}
    return Buckets(name, tuple(sorted(set(listed))), fills, axes)


def buckets_from_environment() -> dict[str, Buckets]:
    """Read `batch=1,8;sequence=16,64:input_ids=2`. A program may open models of several kinds."""
    text = os.environ.get(VARIABLE, "")
    try:
        found = [_parse(entry) for entry in text.split(";") if entry.strip()]
    except InvalidOption as error:
        raise InvalidOption(f"{VARIABLE}={text}: {error.cause}") from None
    return {each.dimension: replace(each, is_optional=True) for each in found}


def _parse(entry: str) -> Buckets:
    match = re.fullmatch(r"\s*([^=]+)=(\d{1,18}(?:,\d{1,18})*)(?::(.+))?", entry)
    if match is None:
        raise InvalidOption(f"expected NAME=SIZES[:INPUT=FILL,...], not {entry!r}")
    pairs = (pair.partition("=") for pair in (match[3].split(",") if match[3] else ()))
    return checked_buckets(match[1], map(int, match[2].split(",")), {n: v for n, _, v in pairs})


def _integers(given: Iterable[int], what: str) -> tuple[int, ...]:
    items = (
        list(itertools.islice(given, MAX_BUCKETS + 1)) if isinstance(given, Iterable) else [None]
    )
    if len(items) > MAX_BUCKETS or not all(isinstance(each, numbers.Integral) for each in items):
        raise InvalidOption(f"{what} must be a list of at most {MAX_BUCKETS} integers")
    return tuple(int(each) for each in items if each is not None)
