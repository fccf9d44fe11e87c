"""Showing and saving what a run returned."""

from __future__ import annotations

import itertools
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from epkit.sdk import Array
from epkit_toolkit import whole_file
from epkit_tools._errors import UsageError

_PREVIEW_ITEMS = 8


def type_of(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"{_dtype_name(value)}{list(value.shape)}"
    if isinstance(value, list | dict):
        return f"{'sequence' if isinstance(value, list) else 'map'} of {len(value)}"
    return "absent"


def preview(value: Any) -> str:
    """The first few elements."""
    if isinstance(value, np.ndarray):
        items = map(preview, _widened(value.ravel()[: _PREVIEW_ITEMS + 1]).tolist())
        return _first_few(items)
    if isinstance(value, list):
        return _first_few(f"[{preview(item)}]" for item in value)
    if isinstance(value, dict):
        return _first_few(f"{key!r}: {preview(item)}" for key, item in value.items())
    return f"{value:.6g}" if isinstance(value, float | complex) else repr(value)


def as_json(value: Any) -> object:
    if isinstance(value, np.ndarray):
        values = value.astype(str) if value.dtype.kind == "c" else _widened(value)
        return {"dtype": _dtype_name(value), "shape": value.shape, "values": values.tolist()}
    if isinstance(value, list):
        return [as_json(item) for item in value]
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    return value.item() if isinstance(value, np.generic) else value


def save(path: Path, results: Mapping[str, object]) -> None:
    """Write an .npz file that needs no pickle to read. `np.savez` would choke on some names."""
    arrays = {}
    for name, value in results.items():
        if not isinstance(value, np.ndarray):
            raise UsageError(f"output {name!r} is no tensor, so an .npz cannot hold it; use --json")
        arrays[name] = value.astype(str) if value.dtype == object else _widened(value)
    with whole_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _first_few(items: Iterator[str]) -> str:
    shown = list(itertools.islice(items, _PREVIEW_ITEMS))
    return " ".join(shown if next(items, None) is None else [*shown, "..."])


def _dtype_name(array: Array) -> str:
    return "string" if array.dtype == object else array.dtype.name


def _widened(array: Array) -> Array:
    """Types that numpy itself lacks, such as bfloat16 and int4, as ones that hold them exactly."""
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(np.int8 if "int" in array.dtype.name else np.float32)
