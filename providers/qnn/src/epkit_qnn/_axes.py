"""Regrouping the axes of a shape, mostly to stay within the ranks that QNN takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence

from epkit_qnn._program import Sizes

MAX_RANK = 4
"""Most of HTP's operators stop here. Above it, neighbouring axes are merged where they can be."""


def to_end(rank: int, axis: int) -> Sizes:
    """The order that makes `axis` the last."""
    return (*range(axis), *range(axis + 1, rank), axis)


def with_size(shape: Sizes, axis: int, size: int) -> Sizes:
    return (*shape[:axis], size, *shape[axis + 1 :])


def around(shape: Sizes, axis: int) -> Sizes:
    """The shape as three axes, of which the given one is the middle."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def runs_of(axes: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    """The axes, grouped with those of their neighbours that have the same key."""
    return [list(run) for _, run in itertools.groupby(axes, key)]


def merge(shape: Sizes, runs: Sequence[Sequence[int]]) -> Sizes:
    return tuple(math.prod(shape[axis] for axis in run) for run in runs)


def simplify_transpose(shape: Sizes, order: Sizes) -> tuple[Sizes, Sizes]:
    """The same movement on the fewest axes: an input shape, and an order for it."""
    wide = [axis for axis, size in enumerate(shape) if size != 1]
    moved = [axis for axis in order if axis in wide]
    runs = runs_of(wide, lambda axis: moved.index(axis) - wide.index(axis))
    simpler = sorted(range(len(runs)), key=lambda index: moved.index(runs[index][0]))
    return merge(shape, runs), tuple(simpler)
