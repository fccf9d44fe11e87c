"""Where a model names its files of external data. Importing this imports onnx."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx

from epkit_graph.load import wire
from epkit_graph.load.storage import Storage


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
