"""Checking what an executable returns."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from epkit._planning.compilation import Compiled
from epkit._runtime.memory import OnDevice
from epkit.errors import ProviderError
from epkit.sdk import DeviceTensor, Shape


def check_outputs(
    compiled: Compiled, outputs: object, bound: Mapping[int, OnDevice] | None = None
) -> list[Any]:
    """Check an executable's results, and give them the form that inputs are promised."""
    count = len(compiled.output_types)
    if not isinstance(outputs, list | tuple) or len(outputs) != count:
        got = len(outputs) if isinstance(outputs, list | tuple) else type(outputs).__name__
        raise _broken(compiled, f"must give a list of {count} outputs, and gave {got}")
    if compiled.provider.memory is not None:
        return _check_device_outputs(compiled, outputs, bound)
    return [_check_output(compiled, index, output) for index, output in enumerate(outputs)]


def _check_device_outputs(
    compiled: Compiled, outputs: Sequence[Any], bound: Mapping[int, OnDevice] | None
) -> list[Any]:
    """A decoder gives dozens of caches that are alike, and the check of one holds for the next."""
    provider, types = compiled.provider, compiled.output_element_types
    shapes = compiled.output_shapes
    results, tensor_class, passed = [], None, None
    for index, output in enumerate(outputs):
        if type(output) is not tensor_class:
            if not isinstance(output, DeviceTensor):
                results.append(_check_output(compiled, index, output))
                continue
            tensor_class = type(output)
        if (form := (output.dtype, output.shape, types[index], shapes[index])) != passed:
            if types[index] not in (None, output.dtype):
                raise _wrong_type(compiled, index, output)
            _check_shape(compiled, index, tuple(output.shape))
            passed = form
        if bound and index in bound and bound[index].tensor is output:
            results.append(bound[index])
        else:
            results.append(OnDevice(provider, output))
    return results


def _check_output(compiled: Compiled, index: int, output: Any) -> Any:
    dtype = compiled.output_dtypes[index]
    if type(output) is np.ndarray and output.dtype is dtype and output.flags.carray:
        if output.shape != compiled.checked_shapes[index]:
            _check_shape(compiled, index, output.shape)
        return output
    wanted = compiled.output_element_types[index]
    if isinstance(output, np.ndarray | np.generic):
        output = np.asarray(output, object if output.dtype.kind in "UT" else None, order="C")
        if dtype is None or output.dtype == dtype:
            _check_shape(compiled, index, output.shape)
            return output if output.flags.aligned else output.copy()
    elif wanted is None and isinstance(output, list | tuple | dict | None):
        return list(output) if isinstance(output, tuple) else output
    raise _wrong_type(compiled, index, output)


def _wrong_type(compiled: Compiled, index: int, output: Any) -> ProviderError:
    got = (
        f"{type(output).__name__} of {output.dtype}"
        if hasattr(output, "dtype")
        else type(output).__name__
    )
    expected = compiled.output_types[index] or "value"
    return _broken(compiled, f"gave {got} as output {index}, which is a {expected}")


def _check_shape(compiled: Compiled, index: int, shape: tuple[int, ...]) -> None:
    """An inferred shape holds in every run that succeeds, so a result that differs is wrong."""
    inferred = compiled.output_shapes[index]
    if inferred is not None and not fits(shape, inferred):
        name = compiled.output_names[index]
        raise _broken(compiled, f"gave {name!r} the shape {list(shape)}, not {list(inferred)}")
    compiled.checked_shapes[index] = shape


# A decoder has dozens of values of one shape, new with each token.
@functools.lru_cache(maxsize=256)
def fits(shape: tuple[int, ...], inferred: Shape) -> bool:
    """Whether a tensor has the inferred or declared rank, and each size that is known."""
    return len(inferred) == len(shape) and not any(
        type(due) is int and due != size for due, size in zip(inferred, shape, strict=True)
    )


def _broken(compiled: Compiled, how: str) -> ProviderError:
    return ProviderError(
        f"the executable of {compiled.name} {how}", provider=compiled.provider.name
    )
