"""Feeds from the command line: read from files, or made up to fit the model."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from epkit.sdk import Array, DataType
from epkit_tools import _terminal
from epkit_tools._arguments import assignments, parse_sizes
from epkit_tools._errors import UsageError

if TYPE_CHECKING:
    from epkit import InferenceSession, NodeArg

MAX_MADE_UP_ELEMENTS = 2**30

_TENSOR_TYPES = {f"tensor({dtype})": dtype for dtype in DataType}


def gather_feeds(
    session: InferenceSession,
    archive: Path | None = None,
    files: Iterable[str] | None = None,
    shapes: Iterable[str] | None = None,
) -> dict[str, Array]:
    """The feeds of `--inputs` and `-i`. With `--shape`, or with no feed, the rest is made up."""
    feeds = _read_archive(archive) if archive else {}
    for name, path in assignments(files or (), "--input", "NAME=FILE.npy").items():
        feeds[name] = _read_array(Path(path))
    if (archive or files) and not shapes:
        return feeds

    missing = [arg for arg in session.get_inputs() if arg.name not in feeds]
    sizes = sizes_in(feeds, session.get_inputs()) | parse_shapes(shapes, missing)
    rng = np.random.default_rng(0)
    made_up = {arg.name: _make_up(arg, sizes, rng) for arg in missing}
    if made_up:
        listed = (f"{name} {array.dtype}{list(array.shape)}" for name, array in made_up.items())
        _terminal.say((f"made-up feeds: {', '.join(listed)}", "dim"), stderr=True)
    return feeds | made_up


def parse_shapes(
    texts: Iterable[str] | None, inputs: Sequence[NodeArg]
) -> dict[str, tuple[int, ...]]:
    """The sizes that `--shape` gives to `inputs`, and to their named dimensions."""
    names = [arg.name for arg in inputs]
    dimensions = {dim: None for arg in inputs for dim in arg.shape or () if isinstance(dim, str)}
    shapes = parse_sizes(texts)
    for name, shape in shapes.items():
        if name not in names and name not in dimensions:
            known = ", ".join([*names, *dimensions]) or "none"
            raise UsageError(f"--shape: {name!r} is no unfed input or dimension; there are {known}")
        if name not in names and len(shape) != 1:
            raise UsageError(f"--shape {name}: a dimension has one size, not {len(shape)}")
    return shapes


def sizes_in(feeds: Mapping[str, Array], inputs: Sequence[NodeArg]) -> dict[str, tuple[int, ...]]:
    """The sizes that the feeds give to named dimensions."""
    return {
        dim: (size,)
        for arg in inputs
        if arg.name in feeds
        for dim, size in zip(arg.shape or (), feeds[arg.name].shape, strict=False)
        if isinstance(dim, str)
    }


def _make_up(arg: NodeArg, sizes: Mapping[str, tuple[int, ...]], rng: np.random.Generator) -> Array:
    if arg.type not in _TENSOR_TYPES:
        raise UsageError(f"input {arg.name!r} is a {arg.type}, and only tensors can be made up")
    dtype = _TENSOR_TYPES[arg.type]
    shape = sizes.get(arg.name)
    if shape is None:
        shape = tuple(_size_of(dim, sizes) for dim in arg.shape or ())
    if len(shape) > 32 or math.prod(size or 1 for size in shape) > MAX_MADE_UP_ELEMENTS:
        raise UsageError(
            f"input {arg.name!r}: {list(shape)} is too large to make up; "
            f"the limits are 32 dimensions and {MAX_MADE_UP_ELEMENTS:,} elements"
        )
    if dtype is DataType.STRING:
        return np.full(shape, "text", dtype=object)
    if dtype is DataType.DOUBLE or "FLOAT" in dtype.name:
        return np.asarray(rng.random(shape, dtype=np.float32)).astype(dtype.numpy, copy=False)
    # Integers are mostly indices, masks or lengths, and 1 is valid as each of them.
    return np.ones(shape, dtype.numpy)


def _size_of(dim: int | str | None, sizes: Mapping[str, tuple[int, ...]]) -> int:
    if isinstance(dim, str) and len(sizes.get(dim, ())) == 1:
        return sizes[dim][0]
    return dim if isinstance(dim, int) and dim >= 0 else 1


def _read_archive(path: Path) -> dict[str, Array]:
    contents = _load(path)
    if not isinstance(contents, dict):
        raise UsageError(f"{path} holds one array with no name; pass it as -i NAME={path}")
    return contents


def _read_array(path: Path) -> Array:
    contents = _load(path)
    if isinstance(contents, dict):
        raise UsageError(f"{path} holds named arrays; pass it as --inputs {path}")
    return contents


def _load(path: Path) -> Array | dict[str, Array]:
    with path.open("rb") as file:
        try:
            contents = np.load(file, allow_pickle=False)
            return contents if isinstance(contents, np.ndarray) else dict(contents)
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            cause = "it is damaged, of another format, or holds Python objects"
            raise UsageError(f"{path} is not a .npy or .npz file of arrays: {cause}") from error
