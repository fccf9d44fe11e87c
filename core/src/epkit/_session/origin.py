"""The bytes of a model, before anything has parsed them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from epkit._cache.container import MAGIC, Container, Damaged, OtherVersion, open_for_reading
from epkit.errors import InvalidModel
from epkit_graph.load.storage import ExternalFiles, FileStorage, MemoryStorage, Storage
from epkit_graph.support.frozen import frozen

if TYPE_CHECKING:
    from epkit_graph.load.model import Model


@frozen()
class Origin:
    """A model's file, held open, and the files of its external data."""

    storage: Storage
    files: ExternalFiles
    path: str | None

    @staticmethod
    def of(model: str | bytes) -> Origin:
        """`model` is an absolute path, or the contents."""
        if isinstance(model, bytes):
            return Origin(MemoryStorage(model), ExternalFiles(None), None)
        return Origin(FileStorage(model), ExternalFiles(model), model)

    @property
    def size(self) -> int:
        """Of the model, and of the external data that has been opened."""
        return sum(each.size for each in (self.storage, *self.files.opened.values()))

    @property
    def paths(self) -> tuple[str, ...]:
        """Of the model, and of the external data that has been opened."""
        return (*filter(None, [self.path]), *self.files.paths)

    def is_compiled_file(self) -> bool:
        return self.storage.read(0, min(self.storage.size, len(MAGIC))).tobytes() == MAGIC

    def load(self) -> Model:
        from epkit_graph.load.model import read_model  # Slow: it imports onnx.

        return read_model(self.storage, self.files, self.path)

    def close(self) -> None:
        self.storage.close()
        self.files.close()


def open_container(model: str | bytes, name: str) -> Container:
    try:
        return Container(model if isinstance(model, bytes) else open_for_reading(model), name)
    except Damaged as error:
        raise unusable_file(name, error) from None
    except OSError as error:
        raise InvalidModel(f"cannot read {name}: {error.strerror}") from error


def unusable_file(name: str, error: Damaged) -> InvalidModel:
    remedy = "Upgrade epkit, or compile" if isinstance(error, OtherVersion) else "Compile"
    return InvalidModel(f"{name} {error}. {remedy} the model again.")
