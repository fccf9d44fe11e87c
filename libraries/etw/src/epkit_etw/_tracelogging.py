"""TraceLogging's encoding, in which each event carries the names and types of its own fields."""

from __future__ import annotations

import hashlib
import struct
import uuid
from collections.abc import Mapping
from typing import TypeAlias

Fields: TypeAlias = Mapping[str, str | int | bool]

MAX_TEXT_BYTES = 14_000
"""For one field. An event has at most four long fields, and ETW refuses events above 64 KiB."""

_NAME_SPACE = bytes.fromhex("482c2db2c39047c887f81a15bfc130fb")
_UTF16_TEXT, _INT64, _BOOL32 = 1, 9, 13


def provider_guid(name: str) -> uuid.UUID:
    """The id that Windows' tools derive from a provider's name, written `*Name` in a profile."""
    text = name.upper().encode("utf-16-be")
    digest = bytearray(hashlib.sha1(_NAME_SPACE + text, usedforsecurity=False).digest()[:16])
    digest[7] = digest[7] & 0x0F | 0x50
    return uuid.UUID(bytes_le=bytes(digest))


def provider_traits(name: str) -> bytes:
    return _sized(_name(name))


def encode_event(name: str, fields: Fields) -> tuple[bytes, bytes]:
    """An event's metadata and its payload."""
    no_tags = b"\0"
    metadata, payload = [no_tags, _name(name)], []
    for field, value in fields.items():
        if isinstance(value, bool):
            kind, data = _BOOL32, struct.pack("<i", value)
        elif isinstance(value, int):
            kind, data = _INT64, struct.pack("<q", value)
        else:
            kind, data = _UTF16_TEXT, _text(value)
        metadata.append(_name(field) + bytes([kind]))
        payload.append(data)
    return _sized(b"".join(metadata)), b"".join(payload)


def _name(name: str) -> bytes:
    return name.encode() + b"\0"


def _sized(data: bytes) -> bytes:
    return struct.pack("<H", 2 + len(data)) + data


def _text(text: str) -> bytes:
    # A NUL would end the field early, and shift all that follows it.
    data = text.replace("\0", "\ufffd").encode("utf-16-le", "replace")
    if len(data) > MAX_TEXT_BYTES:
        data = data[:MAX_TEXT_BYTES].decode("utf-16-le", "ignore").encode("utf-16-le")
    return data + b"\0\0"
