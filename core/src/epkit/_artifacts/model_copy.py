"""Copying a model with its external data. Importing this imports onnx."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

import onnx

from epkit._artifacts.compiled_file import CompiledFile
from epkit._artifacts.external_data import location_entries, locations_in
from epkit._artifacts.model_file import Edit, ModelFile
from epkit.errors import InvalidOption
from epkit_graph.load.storage import blocks_of
from epkit_graph.support.files import is_among, replacing

_DATA_NAME = "session.optimized_model_external_initializers_file_name"
_MAX_OPEN_FILES = 128

Blocks: TypeAlias = Iterable[bytes | memoryview]


def write_model_copy(
    model: str | bytes | None,
    edit: Edit | None,
    output: str | os.PathLike[str],
    config: Mapping[str, str],
) -> list[Path]:
    """Write the source model, with its own copy of any external data, for programs to open later.

    The copy is not optimised: epkit's optimised form is not ONNX, and is in the compile cache.
    Gives the files that were written, the model first.
    """
    try:
        target = Path(output)
        if target.suffix == ".ort":
            raise ValueError("only onnxruntime writes the .ort format")
        if model is None:
            raise ValueError("a model of over 2 GiB must be given by its path")
        if isinstance(model, str) and target.exists() and target.samefile(model):
            if edit is not None:
                raise ValueError("it is the source model, whose own weights would be lost")
            return []
        with _opened(model) as file, contextlib.closing(edit(file) if edit else file) as source:
            return _copy(source, target, config.get(_DATA_NAME) or f"{target.name}.data")
    except (OSError, TypeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidOption(
            f"optimized_model_filepath {output!r} cannot be written: {cause}"
        ) from error


@contextlib.contextmanager
def _opened(model: str | bytes) -> Iterator[ModelFile]:
    with contextlib.closing(ModelFile.of(model)) as source:
        if not source.is_compiled_file():
            yield source
            return
    with contextlib.closing(CompiledFile(model)) as file:
        yield file.source


def _copy(source: ModelFile, target: Path, data_name: str) -> list[Path]:
    """Each file of external data is copied whole, so that its offsets stay right."""
    data = {location: source.external.open(location) for location in locations_in(source.storage)}
    if not data:
        _write(target, blocks_of(source.storage), {})
        return [target]

    if Path(data_name).name != data_name or data_name == target.name:
        raise ValueError(f"{_DATA_NAME} must name another file in its folder, not {data_name!r}")
    names = {
        location: f"{data_name}.{index}" if index else data_name
        for index, location in enumerate(data)
    }
    model = onnx.ModelProto.FromString(source.storage.read(0, source.storage.size).tobytes())
    for entry in location_entries(model):
        entry.value = names[entry.value]
    files: dict[Path, Blocks] = {
        target.with_name(names[location]): blocks_of(storage) for location, storage in data.items()
    }
    for path in (target, *files):
        if is_among(path, source.paths):
            raise ValueError(f"{path} is part of the source model")
    _write(target, [model.SerializeToString()], files)
    return [target, *files]


def _write(target: Path, model: Blocks, data: dict[Path, Blocks]) -> None:
    """No file appears until all are written, unless there are very many. The model comes last."""
    with replacing(target, mode=0o666, durable=False) as file, contextlib.ExitStack() as finished:
        file.writelines(model)
        file.flush()
        for count, (path, blocks) in enumerate(data.items(), 1):
            data_file = finished.enter_context(replacing(path, mode=0o666, durable=False))
            data_file.writelines(blocks)
            data_file.flush()
            if count % _MAX_OPEN_FILES == 0:
                finished.close()
