"""A partition in the form that onnxruntime is given, and as bytes for the compile cache."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from epkit import sdk

_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True, kw_only=True)
class Model:
    """An ONNX model whose large weights are apart from it, as if each were a file.

    Attributes:
        read_weights: Gives those files by name. They are not held, since onnxruntime copies them.
        inputs: The name and the element type of each, which is 0 for what is no tensor.
            Likewise `outputs`.
        nodes: For each node, those in bodies too, its name and the name of its first output.
        digest: Tells it from other models in an accelerator's own cache.
        is_alone: No other provider works between its runs.
    """

    skeleton: bytes
    read_weights: Callable[[], Mapping[str, memoryview]]
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]
    nodes: Mapping[str, str]
    digest: str
    is_alone: bool

    def to_bytes(self, runs_on: Mapping[str, str]) -> list[bytes | memoryview]:
        """The length of a JSON header, that header, the skeleton and the weights."""
        weights = self.read_weights()
        header = {
            "model": {
                name: getattr(self, name)
                for name in ("inputs", "outputs", "nodes", "digest", "is_alone")
            },
            "runs_on": runs_on,
            "files": list(weights),
            "sizes": [len(self.skeleton), *map(len, weights.values())],
        }
        text = json.dumps(header).encode()
        return [_LENGTH.pack(len(text)), text, self.skeleton, *weights.values()]

    @staticmethod
    def from_bytes(data: memoryview) -> tuple[Model, Any]:
        """The inverse of `to_bytes`."""
        try:
            end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
            header = json.loads(bytes(data[_LENGTH.size : end]))
            skeleton, *contents = _split(data[end:], header["sizes"])
            weights = dict(zip(header["files"], contents, strict=True))
            model = Model(skeleton=bytes(skeleton), read_weights=lambda: weights, **header["model"])
            return model, header["runs_on"]
        except (KeyError, TypeError, ValueError, struct.error) as error:
            raise sdk.CompileError(f"the stored model is damaged: {error!r}") from error


def _split(data: memoryview, sizes: Sequence[int]) -> list[memoryview]:
    if sum(sizes) != len(data):
        raise ValueError("its length has changed")
    pieces = []
    for size in sizes:
        pieces.append(data[:size])
        data = data[size:]
    return pieces
