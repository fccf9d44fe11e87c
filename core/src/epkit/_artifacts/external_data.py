"""Which files a model consists of. Importing this imports onnx."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from epkit._artifacts.model_file import ModelFile
from epkit.errors import InvalidModel, ModelNotFound
from epkit_graph.load import wire
from epkit_graph.load.storage import Storage, absolute
from epkit_graph.support.interruptions import ignoring


def model_files(path: str | os.PathLike[str]) -> list[str]:
    """The absolute paths of a model's file and of its external data, whether or not they exist.

    No weights are read. A compiled file, or one that is no model, has only its own path.
    """
    own = absolute(path)
    locations: list[str] = []
    with (
        ignoring(DecodeError, InvalidModel, ModelNotFound),
        contextlib.closing(ModelFile.of(own)) as file,
    ):
        if not file.is_compiled_file():
            locations = locations_in(file.storage)
    folder = os.path.dirname(own)
    return [own, *(os.path.join(folder, os.path.normpath(each)) for each in locations)]


def locations_in(storage: Storage) -> list[str]:
    """The names of a model's files of external data, each once."""
    skeleton = onnx.ModelProto.FromString(wire.skeleton(storage))
    return list(dict.fromkeys(str(entry.value) for entry in location_entries(skeleton)))


def location_entries(message: Any) -> Iterator[onnx.StringStringEntryProto]:
    """The entries that name a file, wherever in the message their tensors are."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield from (entry for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "DESCRIPTOR") else value:
                yield from location_entries(child)
