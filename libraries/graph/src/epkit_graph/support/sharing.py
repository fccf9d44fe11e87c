"""Sharing what is made from a weight among all who ask with the same contents."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def once_per_weight(prepare: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Like `functools.cache`, for a function that packs or uploads a weight.

    Arrays are compared by type, shape and contents, so it does not matter whether one comes from
    the model, from folding or from stored bytes. Other arguments must be hashable.

    A result is remembered only while something else holds it, so it must allow weak references, as
    arrays and instances of most classes do. Its holders must neither change it nor free it.
    """
    results: weakref.WeakValueDictionary[Hashable, _Result] = weakref.WeakValueDictionary()

    @functools.wraps(prepare)
    def shared(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        key = (*map(_identity, arguments), *((n, _identity(v)) for n, v in keywords.items()))
        if (known := results.get(key)) is not None:
            return known
        result = prepare(*arguments, **keywords)
        if not type(result).__weakrefoffset__:
            raise TypeError(
                f"once_per_weight cannot refer weakly to a {type(result).__name__}; "
                "return an object that owns it"
            )
        return results.setdefault(key, result)

    return shared


@once_per_weight
def one_copy_of(array: NDArray[Any]) -> NDArray[Any]:
    """A read-only copy in C order, which is the same for all who hold these contents."""
    copy = array.copy()
    copy.flags.writeable = False
    return copy


def _identity(argument: object) -> Hashable:
    if not isinstance(argument, np.ndarray):
        return type(argument), argument
    if argument.dtype.hasobject:
        return argument.shape, tuple(argument.flat)
    contents = np.ascontiguousarray(argument).reshape(-1).view(np.uint8)
    return argument.dtype, argument.shape, blake3(contents.data).digest()
