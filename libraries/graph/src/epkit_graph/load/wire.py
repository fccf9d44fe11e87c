"""Cuts the large tensors out of a serialised model, so that protobuf parses only its skeleton.

Only the messages that can hold a weight are entered, and only when they are large. A tensor's
contents are replaced by an `external_data` entry that says where in the storage they lie.
"""

from __future__ import annotations

import os
from typing import NamedTuple

from epkit_graph.errors import InvalidModel
from epkit_graph.ir.limits import MAX_NESTING
from epkit_graph.load.storage import Storage

LARGE_BYTES = 16 << 10
"""Smaller tensors stay in the skeleton, and so in memory."""

SPAN_KEY = f"span-{os.urandom(8).hex()}"
"""The key of such an entry, which no model can forge. Its value is "field offset length"."""

FLOAT_DATA, RAW_DATA, DOUBLE_DATA = 4, 9, 10
_EXTERNAL_DATA = 13
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5

# For each message, the fields that lead to tensors.
_CHILDREN: dict[str, dict[int, str]] = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
# With more fields than this, a tensor or an attribute is a list of numbers, each with its own tag.
_MAX_LEAF_FIELDS = 128
_MAX_DEPTH = 3 * (MAX_NESTING + 2)
_WINDOW_BYTES = 16 << 10
_MAX_HEADER_BYTES = 20


class _Field(NamedTuple):
    number: int
    start: int
    payload: int
    end: int


def skeleton(storage: Storage) -> bytes:
    """The `ModelProto` in `storage`, without the contents of its large tensors."""
    return _Scanner(storage).rewrite("model", 0, storage.size, depth=0)


class _Scanner:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._window = b""
        self._window_start = 0

    def rewrite(self, message: str, start: int, end: int, depth: int) -> bytes:
        fields = self._large_fields(message, start, end) if depth < _MAX_DEPTH else []
        if message == "tensor":
            fields = [f for f in fields if f.number in (FLOAT_DATA, RAW_DATA, DOUBLE_DATA)]
            if len(fields) > 1:  # Protobuf knows how to merge them.
                fields = []
        else:
            fields = [f for f in fields if f.number in _CHILDREN[message]]

        pieces = []
        for field in fields:
            pieces.append(self._copy(start, field.start))
            if message == "tensor":
                span = f"{field.number} {field.payload} {field.end - field.payload}"
                entry = _delimited(1, SPAN_KEY.encode()) + _delimited(2, span.encode())
                pieces.append(_delimited(_EXTERNAL_DATA, entry))
            else:
                child = _CHILDREN[message][field.number]
                contents = self.rewrite(child, field.payload, field.end, depth + 1)
                pieces.append(_delimited(field.number, contents))
            start = field.end
        pieces.append(self._copy(start, end))
        return b"".join(pieces)

    def _large_fields(self, message: str, position: int, end: int) -> list[_Field]:
        fields = []
        allowance = _MAX_LEAF_FIELDS if message in ("tensor", "attribute") else end
        while position < end:
            allowance -= 1
            if allowance < 0:
                return []
            self._slide_to(position)
            start = position
            tag, position = self._varint(position)
            wire_type = tag & 7
            if wire_type == _DELIMITED and tag > 7:
                length, position = self._varint(position)
                if length >= LARGE_BYTES:
                    fields.append(_Field(tag >> 3, start, position, position + length))
                position += length
            elif wire_type == _VARINT and tag > 7:
                _, position = self._varint(position)
            elif wire_type in (_FIXED32, _FIXED64):
                position += 4 if wire_type == _FIXED32 else 8
            else:
                raise InvalidModel(f"byte {start} is not the start of a protobuf field")
        if position > end:
            if message == "model":
                raise InvalidModel(f"it is truncated: {end} bytes of at least {position}")
            raise InvalidModel(f"a field of a {message} runs past that {message}'s end")
        return fields

    def _slide_to(self, position: int) -> None:
        if not 0 <= position - self._window_start <= len(self._window) - _MAX_HEADER_BYTES:
            length = min(_WINDOW_BYTES, self._storage.size - position)
            self._window = self._storage.read(position, length).tobytes()
            self._window_start = position

    def _varint(self, position: int) -> tuple[int, int]:
        index = position - self._window_start
        value = shift = 0
        for byte in self._window[index : index + 10]:
            value |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                return value, position + shift // 7
        raise InvalidModel(f"it is truncated or damaged at byte {position}")

    def _copy(self, start: int, end: int) -> bytes:
        index = start - self._window_start
        if index >= 0 and end - self._window_start <= len(self._window):
            return self._window[index : index + end - start]
        return self._storage.read(start, end - start).tobytes() if end > start else b""


def _delimited(number: int, payload: bytes) -> bytes:
    header = bytearray([number << 3 | _DELIMITED])
    length = len(payload)
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    header.append(length)
    return bytes(header) + payload
