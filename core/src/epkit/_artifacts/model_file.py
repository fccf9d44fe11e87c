"""What a user passed as a model, before anything has parsed it. Only `load` imports onnx."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from epkit._artifacts.container import MAGIC
from epkit_graph.load.storage import ExternalFiles, FileStorage, MemoryStorage, Storage
from epkit_graph.support.frozen import frozen
from epkit_graph.support.interruptions import reraise_interruption
from epkit_platform import absolute

if TYPE_CHECKING:
    from epkit_graph.load.model import Model, ModelSource

MAX_MESSAGE_BYTES = (1 << 31) - 1


def as_path_or_bytes(model: ModelSource) -> str | bytes | None:
    """The model in a form that its owner cannot change afterwards, or `None` if it has none."""
    if isinstance(model, str | os.PathLike):
        return absolute(model)
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    onnx = sys.modules.get("onnx")
    if onnx is None or not isinstance(model, onnx.ModelProto):
        return None
    from google.protobuf.message import EncodeError

    try:
        data: bytes = model.SerializeToString()
    except (EncodeError, ValueError):  # Protobuf writes no message above 2 GiB.
        reraise_interruption()
        return None
    return data if 0 < len(data) <= MAX_MESSAGE_BYTES else None


@frozen()
class ModelFile:
    """A model's file or bytes, held open, and the files of its external data."""

    storage: Storage
    external: ExternalFiles
    path: str | None

    @staticmethod
    def of(model: str | bytes) -> ModelFile:
        """`model` is an absolute path, or the contents."""
        if isinstance(model, bytes):
            return ModelFile(MemoryStorage(model), ExternalFiles(None), None)
        return ModelFile(FileStorage(model), ExternalFiles(model), model)

    @property
    def size(self) -> int:
        """The bytes in the model, and in the external data that has been opened."""
        return sum(each.size for each in (self.storage, *self.external.opened.values()))

    @property
    def paths(self) -> tuple[str, ...]:
        """The paths of the model, and of the external data that has been opened."""
        return (*filter(None, [self.path]), *self.external.paths)

    def is_compiled_file(self) -> bool:
        return self.storage.read(0, min(self.storage.size, len(MAGIC))).tobytes() == MAGIC

    def load(self) -> Model:
        from epkit_graph.load.model import read_model

        return read_model(self.storage, self.external, self.path)

    def close(self) -> None:
        self.storage.close()
        self.external.close()


Edit: TypeAlias = Callable[[ModelFile], ModelFile]
"""Gives the file to use and to close instead. It keeps its `storage` if the graph is the same."""


class ModelMessage:
    """A `ModelProto` that is too large to be turned into bytes. `load` refuses anything else."""

    path = None
    paths: tuple[str, ...] = ()

    def __init__(self, message: ModelSource) -> None:
        self._messages = [message]

    def load(self) -> Model:
        """Call this only once. The message is not kept, since it is so large."""
        from epkit_graph.load.model import load_model

        return load_model(self._messages.pop())

    def close(self) -> None:
        """There is no file."""
