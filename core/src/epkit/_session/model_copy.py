"""`SessionOptions.optimized_model_filepath`. Importing this imports onnx."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import onnx

from epkit._graph import wire
from epkit._graph.storage import FileStorage, Storage, blocks_of
from epkit._session.compiled_source import CompiledFile
from epkit._session.options import SessionOptions
from epkit._session.origin import Origin
from epkit.errors import InvalidOption

_DATA_NAME = "session.optimized_model_external_initializers_file_name"


def write_model_copy(model: str | bytes | None, options: SessionOptions) -> None:
    """Write the source model, with its own copy of any external data, for programs to open later.

    What epkit makes of a model is not ONNX, and lives in the compile cache.
    """
    output = options.optimized_model_filepath
    try:
        target = Path(output)
        if target.suffix == ".ort":
            raise ValueError("only onnxruntime writes the .ort format")
        if model is None:
            raise ValueError("a model of over 2 GiB must be given by its path")
        if isinstance(model, str) and target.exists() and target.samefile(model):
            return
        with _opened(model) as origin:
            _copy(origin, target, options._config.get(_DATA_NAME) or f"{target.name}.data")
    except (OSError, TypeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidOption(
            f"optimized_model_filepath {output!r} cannot be written: {cause}"
        ) from error


@contextlib.contextmanager
def _opened(model: str | bytes) -> Iterator[Origin]:
    with contextlib.closing(Origin.of(model)) as origin:
        if not origin.is_compiled_file():
            yield origin
            return
    file = CompiledFile(model)
    with contextlib.closing(file.container):
        yield file.origin


def _copy(origin: Origin, target: Path, data_name: str) -> None:
    """Each file of external data is copied whole, so that its offsets stay right."""
    skeleton = onnx.ModelProto.FromString(wire.skeleton(origin.storage))
    locations = dict.fromkeys(entry.value for entry in _locations(skeleton))
    data = {location: origin.files.open(location) for location in locations}
    if not data:
        _write({target: blocks_of(origin.storage)})
        return

    if Path(data_name).name != data_name or data_name == target.name:
        raise ValueError(f"{_DATA_NAME} must name another file in its folder, not {data_name!r}")
    names = {
        location: f"{data_name}.{index}" if index else data_name
        for index, location in enumerate(data)
    }
    model = onnx.ModelProto.FromString(origin.storage.read(0, origin.storage.size).tobytes())
    for entry in _locations(model):
        entry.value = names[entry.value]
    files: dict[Path, Iterable[bytes | memoryview]] = {
        target.with_name(names[location]): blocks_of(storage) for location, storage in data.items()
    }
    files[target] = [model.SerializeToString()]
    _spare([origin.storage, *data.values()], files)
    _write(files)


def _locations(message: Any) -> Iterator[onnx.StringStringEntryProto]:
    """The entries that name a file, wherever in the message their tensors are."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield from (entry for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "DESCRIPTOR") else value:
                yield from _locations(child)


def _spare(sources: Iterable[Storage], targets: Iterable[Path]) -> None:
    own = {os.path.realpath(each.path) for each in sources if isinstance(each, FileStorage)}
    for target in targets:
        if os.path.realpath(target) in own:
            raise ValueError(f"{target} is part of the source model")


def _write(files: dict[Path, Iterable[bytes | memoryview]]) -> None:
    """They are in one folder, and none appears until all are whole."""
    with tempfile.TemporaryDirectory(dir=next(iter(files)).parent) as scratch:
        for path, blocks in files.items():
            with Path(scratch, path.name).open("wb") as file:
                file.writelines(blocks)
        for path in files:
            os.replace(Path(scratch, path.name), path)
