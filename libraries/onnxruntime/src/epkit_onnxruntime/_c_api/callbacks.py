"""Functions of the program, which it gave by address. ctypes calls them without the GIL."""

from __future__ import annotations

import functools
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_char_p, c_int, c_void_p
from typing import Any

LOG_FUNCTION = CFUNCTYPE(None, c_void_p, c_int, c_char_p, c_char_p, c_char_p, c_char_p)
FALLBACK_CALLBACK = CFUNCTYPE(None, c_void_p, c_char_p, c_char_p, c_char_p)

Callback = Callable[..., None]


def callback(signature: Any, address: int, user_data: int) -> Callback | None:
    """A function of the arguments after the first, which may be `str`. `None` for null."""
    return functools.partial(_call, signature(address), user_data) if address else None


def _call(function: Callback, *arguments: int | str) -> None:
    function(*(x.encode(errors="backslashreplace") if isinstance(x, str) else x for x in arguments))
