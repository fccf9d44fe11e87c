"""The four functions of advapi32 that an ETW provider needs, as Microsoft documents them."""

from __future__ import annotations

import ctypes
import enum
import sys
import uuid
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_int, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

if sys.platform == "win32":
    _Library, _Callback = ctypes.WinDLL, ctypes.WINFUNCTYPE
else:
    _Library, _Callback = ctypes.CDLL, ctypes.CFUNCTYPE

_SET_TRAITS = 2
_TRACELOGGING_CHANNEL = 11


class Control(enum.IntEnum):
    """Why the enable callback is called."""

    DISABLE = 0
    ENABLE = 1
    CAPTURE_STATE = 2


class _DataKind(enum.IntEnum):
    PAYLOAD = 0
    EVENT_METADATA = 1
    PROVIDER_METADATA = 2


class _EventDescriptor(ctypes.Structure):
    _fields_ = (
        ("id", c_uint16),
        ("version", c_uint8),
        ("channel", c_uint8),
        ("level", c_uint8),
        ("opcode", c_uint8),
        ("task", c_uint16),
        ("keyword", c_uint64),
    )


class _DataDescriptor(ctypes.Structure):
    _fields_ = (("pointer", c_uint64), ("size", c_uint32), ("kind", c_uint32))


_Guid = c_uint32 * 4
# source, control code, level, keywords to match any of, keywords to match all of, filter, context
_EnableCallback = _Callback(
    None, c_void_p, c_uint32, c_uint8, c_uint64, c_uint64, c_void_p, c_void_p
)
_SIGNATURES = {
    "EventRegister": (POINTER(_Guid), _EnableCallback, c_void_p, POINTER(c_uint64)),
    "EventSetInformation": (c_uint64, c_int, c_void_p, c_uint32),
    "EventWriteTransfer": (
        c_uint64,
        POINTER(_EventDescriptor),
        c_void_p,
        c_void_p,
        c_uint32,
        POINTER(_DataDescriptor),
    ),
    "EventUnregister": (c_uint64,),
}


class Registration:
    """A provider's registration with ETW."""

    def __init__(self, library: str, traits: bytes) -> None:
        self._library = _Library(library)
        for name, arguments in _SIGNATURES.items():
            function = getattr(self._library, name)
            function.argtypes, function.restype = arguments, c_uint32
        self._traits = traits
        self._handle = c_uint64()

    def open(self, guid: uuid.UUID, on_control: Callable[[int, int, int, int], None]) -> None:
        """`on_control` gets the code, the level and the two keyword masks.

        ETW calls it on any thread, and before this returns if a trace is running.
        """
        self._callback = _EnableCallback(lambda *arguments: on_control(*arguments[1:5]))
        identity = _Guid.from_buffer_copy(guid.bytes_le)
        if status := self._library.EventRegister(identity, self._callback, None, self._handle):
            raise OSError(f"EventRegister failed with status {status}")
        if status := self._library.EventSetInformation(
            self._handle, _SET_TRAITS, self._traits, len(self._traits)
        ):
            self.close()
            raise OSError(f"EventSetInformation failed with status {status}")

    def write(self, level: int, keyword: int, metadata: bytes, payload: bytes) -> bool:
        """Write one event. False if ETW had no room for it."""
        parts: Sequence[tuple[bytes, _DataKind]] = (
            (self._traits, _DataKind.PROVIDER_METADATA),
            (metadata, _DataKind.EVENT_METADATA),
            (payload, _DataKind.PAYLOAD),
        )
        data = (_DataDescriptor * len(parts))(
            *(_DataDescriptor(_address_of(part), len(part), kind) for part, kind in parts)
        )
        event = _EventDescriptor(channel=_TRACELOGGING_CHANNEL, level=level, keyword=keyword)
        return not self._library.EventWriteTransfer(
            self._handle, event, None, None, len(parts), data
        )

    def close(self) -> None:
        self._library.EventUnregister(self._handle)


def _address_of(data: bytes) -> int | None:
    return ctypes.cast(ctypes.c_char_p(data), c_void_p).value
