"""`SessionOptions.optimized_model_filepath`."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from epkit.errors import InvalidOption

if TYPE_CHECKING:
    from epkit._graph.loading import ModelSource


def write_model_copy(model: ModelSource, output: str | os.PathLike[str]) -> None:
    """Write the model as it is: programs expect a file that they can open later.

    What epkit makes of a model is not ONNX, and lives in the compile cache.
    """
    import tempfile  # Both are slow to import, and few sessions come here.

    import onnx

    try:
        target = Path(output)
        if isinstance(model, str | os.PathLike):
            if target.exists() and target.samefile(model):
                return
            data = Path(model).read_bytes()
        else:
            data = model.SerializeToString() if isinstance(model, onnx.ModelProto) else bytes(model)
        if target.suffix == ".ort" or _has_external_data(data):
            raise ValueError("it can be neither an .ort file nor a model with external data")
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            Path(scratch, "model").write_bytes(data)
            Path(scratch, "model").replace(target)
    except (OSError, TypeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidOption(
            f"optimized_model_filepath {output!r} cannot be written: {cause}"
        ) from error


def _has_external_data(data: bytes) -> bool:
    import onnx
    from google.protobuf.message import DecodeError

    with contextlib.suppress(DecodeError):  # A compiled file holds all its data.
        return _mentions_external_data(onnx.ModelProto.FromString(data))
    return False


def _mentions_external_data(message: Any) -> bool:
    if message.DESCRIPTOR.name == "TensorProto":
        return bool(message.external_data)
    return any(
        _mentions_external_data(child)
        for field, value in message.ListFields()
        if field.message_type is not None
        for child in ([value] if hasattr(value, "DESCRIPTOR") else value)
    )
