"""The onnx package's node cases. Making them takes many seconds, so they are kept in a cache.

The cache is a zip file for each version of onnx: an index, and for each case its model and its
values as protobuf messages.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import io
import json
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from epkit_toolkit import user_cache_folder, whole_file
from epkit_tools.conformance._case import Case, Contents, Example, Suite
from epkit_tools.conformance._comparison import Tolerance

FORMAT_VERSION = 1

_INDEX = "index.json"
_TWIN_SUFFIX = re.compile(r"_expanded(_ver\d+)?$")
# Core answers these from a static shape, and the provider would never be asked.
_FOLDED_FROM_SHAPES = ("Shape", "Size")


@functools.cache
def node_cases() -> tuple[Case, ...]:
    archive = _open_cache()
    return tuple(
        Case(
            entry["name"],
            _suite_of(entry["name"]),
            entry["operator"],
            functools.partial(_read_case, archive, entry["name"]),
            Tolerance(entry["atol"], entry["rtol"]),
        )
        for entry in json.loads(archive.read(_INDEX))
    )


def cache_path() -> Path:
    # ml_dtypes computes the expected values of casts to narrow types, and its releases differ.
    versions = (f"{name}-{importlib.metadata.version(name)}" for name in ("onnx", "ml_dtypes"))
    name = f"node-cases-v{FORMAT_VERSION}-{'-'.join(versions)}.zip"
    return Path(user_cache_folder("epkit-conformance"), name)


def _suite_of(name: str) -> Suite:
    return "expanded" if _TWIN_SUFFIX.search(name) else "node"


def _open_cache() -> zipfile.ZipFile:
    path = cache_path()
    with contextlib.suppress(
        OSError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error
    ):
        archive = zipfile.ZipFile(io.BytesIO(path.read_bytes()))
        if archive.testzip() is None and _INDEX in archive.namelist():
            return archive
    data = _pack_cases()
    with contextlib.suppress(OSError):  # On a read-only or full disk, go without a cache.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with whole_file(path) as file:
            file.write(data)
    return zipfile.ZipFile(io.BytesIO(data))


def _pack_cases() -> bytes:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):  # Some overflow on purpose.
        collected: dict[str, Any] = {case.name: case for case in collect_testcases()}

    index = []
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, case in sorted(collected.items()):
            node = collected.get(_TWIN_SUFFIX.sub("", name), case).model.graph.node[0]
            operator = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
            if operator in _FOLDED_FROM_SHAPES:
                for dimension in case.model.graph.input[0].type.tensor_type.shape.dim:
                    dimension.Clear()
            ((inputs, outputs),) = case.data_sets
            archive.writestr(f"{name}/model", case.model.SerializeToString())
            archive.writestr(f"{name}/values", _pack_values([*inputs, *outputs]))
            index.append({"name": name, "operator": operator, "rtol": case.rtol, "atol": case.atol})
        archive.writestr(_INDEX, json.dumps(index))
    return data.getvalue()


def _read_case(archive: zipfile.ZipFile, name: str) -> Contents:
    model = archive.read(f"{name}/model")
    graph = onnx.ModelProto.FromString(model).graph
    packed = onnx.SequenceProto.FromString(archive.read(f"{name}/values"))
    values = (_from_optional(value) for value in packed.optional_values)
    feeds = {value.name: next(values) for value in graph.input}
    outputs = {value.name: next(values) for value in graph.output}
    return Contents(model, [Example(feeds, outputs)])


def _pack_values(values: Iterable[Any]) -> bytes:
    """Store each value as an OptionalProto, which can hold a tensor, a sequence or nothing."""
    return onnx.SequenceProto(optional_values=map(_to_optional, values)).SerializeToString()


def _to_optional(value: Any) -> onnx.OptionalProto:
    if value is None:
        return onnx.OptionalProto()
    if isinstance(value, list):
        sequence = onnx.SequenceProto(optional_values=map(_to_optional, value))
        return onnx.OptionalProto(sequence_value=sequence)
    if not isinstance(value, onnx.TensorProto):
        value = numpy_helper.from_array(np.asarray(value))
    return onnx.OptionalProto(tensor_value=value)


def _from_optional(optional: onnx.OptionalProto) -> Any:
    if optional.HasField("sequence_value"):
        return [_from_optional(item) for item in optional.sequence_value.optional_values]
    if optional.HasField("tensor_value"):
        return numpy_helper.to_array(optional.tensor_value).copy()
    return None
