"""A model's own files, kept as sections of a compiled file."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from epkit._artifacts.container import Container, Damaged
from epkit.errors import InvalidModel
from epkit.sdk import Array
from epkit_graph.load.storage import ExternalFiles, Storage


class SectionStorage:
    """One such file. Its checksum is verified when it is read, which most sessions never do."""

    def __init__(self, container: Container, number: int, name: str) -> None:
        self._container = container
        self._number = number
        self._name = name
        self._offset, self.size = container.span(number)

    def read(self, offset: int, length: int, alignment: int = 1) -> Array:
        try:
            length = max(0, min(length, self.size - offset))
            data = self._container.read(self._offset + offset, length)
            self._container.check(self._number)  # Afterwards, to catch a write in between.
            return np.frombuffer(data, np.uint8)
        except Damaged as error:
            raise InvalidModel(f"{self._name} {error}") from None
        except OSError as error:
            raise InvalidModel(f"cannot read {self._name}: {error.strerror}") from error

    def digest(self) -> str:
        return self._container.digest(self._number)

    def close(self) -> None:
        """Whoever opened the container closes it."""


class EmbeddedFiles(ExternalFiles):
    """External data, by the locations that the model gives."""

    def __init__(self, sections: Mapping[str, SectionStorage]) -> None:
        super().__init__(None)
        self.opened.update(sections)

    def open(self, location: str) -> Storage:
        if location not in self.opened:
            raise InvalidModel(f"the compiled file lacks its external data {location!r}")
        return self.opened[location]
