"""`SessionOptions.optimized_model_filepath`. Importing this imports onnx."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

import onnx

from epkit._session.compiled_source import CompiledFile
from epkit._session.model_files import location_entries, locations_in
from epkit._session.options import SessionOptions
from epkit._session.origin import Origin
from epkit._writing import is_among, replacing
from epkit.errors import InvalidOption
from epkit_graph.load.storage import blocks_of

_DATA_NAME = "session.optimized_model_external_initializers_file_name"
_MAX_OPEN_FILES = 128

Blocks: TypeAlias = Iterable[bytes | memoryview]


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
    data = {location: origin.files.open(location) for location in locations_in(origin.storage)}
    if not data:
        _write(target, blocks_of(origin.storage), {})
        return

    if Path(data_name).name != data_name or data_name == target.name:
        raise ValueError(f"{_DATA_NAME} must name another file in its folder, not {data_name!r}")
    names = {
        location: f"{data_name}.{index}" if index else data_name
        for index, location in enumerate(data)
    }
    model = onnx.ModelProto.FromString(origin.storage.read(0, origin.storage.size).tobytes())
    for entry in location_entries(model):
        entry.value = names[entry.value]
    files: dict[Path, Blocks] = {
        target.with_name(names[location]): blocks_of(storage) for location, storage in data.items()
    }
    for path in (target, *files):
        if is_among(path, origin.paths):
            raise ValueError(f"{path} is part of the source model")
    _write(target, [model.SerializeToString()], files)


def _write(target: Path, model: Blocks, data: dict[Path, Blocks]) -> None:
    """No file appears until all are whole, unless they are too many. The model's is the last."""
    with replacing(target, mode=0o666, durable=False) as file, contextlib.ExitStack() as finished:
        file.writelines(model)
        file.flush()
        for count, (path, blocks) in enumerate(data.items(), 1):
            data_file = finished.enter_context(replacing(path, mode=0o666, durable=False))
            data_file.writelines(blocks)
            data_file.flush()
            if count % _MAX_OPEN_FILES == 0:
                finished.close()
