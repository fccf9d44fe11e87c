"""What the native libraries of both bridges ask of Python."""

from __future__ import annotations

import logging
import traceback
from typing import Any

import numpy as np

from epkit import errors
from epkit.sdk import DataType
from epkit_graph.support.exit import run_exit_actions

# onnxruntime's `OrtErrorCode`.
_FAIL, _RUNTIME_EXCEPTION = 1, 6
_CODES: dict[type[BaseException], int] = {
    errors.InvalidInput: 2,
    errors.InvalidOption: 2,
    errors.ModelNotFound: 3,
    errors.SessionClosed: 4,
    errors.ProviderError: 5,
    errors.UnsupportedModel: 9,
    errors.InvalidModel: 10,
    errors.DeviceError: 11,
    errors.Error: _FAIL,
    MemoryError: _FAIL,
}

LOG_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)
"""By onnxruntime's severity."""


def severity_of(level: int) -> int:
    return sum(level >= each for each in LOG_LEVELS[1:])


def status_of(error: BaseException) -> tuple[int, bytes]:
    """onnxruntime's code for an exception, and its message. An unexpected one has its traceback."""
    code = next((_CODES[kind] for kind in type(error).__mro__ if kind in _CODES), None)
    text = "".join(traceback.format_exception(error)) if code is None else str(error)
    return code or _RUNTIME_EXCEPTION, (text or repr(error)).encode(errors="backslashreplace")


def dtype_of(number: int) -> np.dtype[Any]:
    return DataType(number).numpy


def number_of(dtype: np.dtype[Any]) -> int:
    return DataType.of(dtype)


def run_exit_handlers() -> None:
    """For an interpreter that is never finalized."""
    run_exit_actions()
    logging.shutdown()
