"""An xmodel with its edges, and the bytes that stand for it in the cache and in compiled files."""

from __future__ import annotations

import dataclasses
import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from epkit.sdk import CompileError
from epkit_vitisai._edges import Edge

_FORMAT_VERSION = 1
_HEADER = struct.Struct("<II")
"""The version and the size of the edges, which follow as JSON. The rest is the xmodel."""


@dataclass(frozen=True)
class Compiled:
    xmodel: bytes
    inputs: Sequence[Edge]
    outputs: Sequence[Edge]

    def pack(self) -> list[bytes]:
        sides = [
            [dataclasses.asdict(edge) for edge in side] for side in (self.inputs, self.outputs)
        ]
        edges = json.dumps(sides).encode()
        return [_HEADER.pack(_FORMAT_VERSION, len(edges)), edges, self.xmodel]

    @staticmethod
    def unpack(data: memoryview) -> Compiled:
        try:
            version, size = _HEADER.unpack_from(data)
            if version != _FORMAT_VERSION:
                raise CompileError(f"the compiled partition has the unknown version {version}")
            end = _HEADER.size + size
            inputs, outputs = (
                [Edge(**edge | {"shape": tuple(edge["shape"])}) for edge in side]
                for side in json.loads(bytes(data[_HEADER.size : end]))
            )
        except (KeyError, TypeError, ValueError, struct.error) as error:
            raise CompileError(f"the compiled partition is damaged: {error}") from error
        return Compiled(bytes(data[end:]), inputs, outputs)
