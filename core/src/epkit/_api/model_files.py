"""`epkit.model_files`."""

from __future__ import annotations

import contextlib
import os

from epkit._artifacts.model_file import ModelFile
from epkit.errors import InvalidModel, ModelNotFound
from epkit_graph.support.interruptions import ignoring
from epkit_platform import absolute, can_name_file, is_anchored


def model_files(path: str | os.PathLike[str]) -> list[str]:
    """The absolute paths of a model's file and of its external data, whether or not they exist.

    No weights are read. A compiled file, or one that is no model, has only its own path.
    A location that is not a relative path is left out, since no session would open it.
    """
    from google.protobuf.message import DecodeError

    from epkit._artifacts.external_data import locations_in  # Slow: this imports onnx.

    own = absolute(path)
    locations: list[str] = []
    with (
        ignoring(DecodeError, InvalidModel, ModelNotFound),
        contextlib.closing(ModelFile.of(own)) as file,
    ):
        if not file.is_compiled_file():
            locations = locations_in(file.storage)
    folder = os.path.dirname(own)
    relative = (each for each in locations if can_name_file(each) and not is_anchored(each))
    return [own, *(absolute(os.path.join(folder, os.path.normpath(each))) for each in relative)]
