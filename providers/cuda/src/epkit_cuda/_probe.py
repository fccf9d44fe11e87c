"""A script that prints, as JSON, what the driver says of its GPUs. It needs nothing installed."""

import ctypes
import json
import sys

DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

_MAJOR, _MINOR = 75, 76


class _Refused(Exception):
    pass


def _call(function: str, *arguments: object) -> None:
    if code := getattr(ctypes.CDLL(DRIVER), function)(*arguments):
        raise _Refused(function, code)


def _number(function: str, *arguments: object) -> int:
    result = ctypes.c_int()
    _call(function, ctypes.byref(result), *arguments)
    return result.value


def _describe(ordinal: int) -> dict[str, object]:
    device = _number("cuDeviceGet", ordinal)
    name = ctypes.create_string_buffer(256)
    _call("cuDeviceGetName", name, len(name), device)
    major, minor = (_number("cuDeviceGetAttribute", each, device) for each in (_MAJOR, _MINOR))
    return {"name": name.value.decode(errors="replace"), "architecture": 10 * major + minor}


def _survey() -> dict[str, object]:
    try:
        _call("cuInit", 0)
        gpus = [_describe(ordinal) for ordinal in range(_number("cuDeviceGetCount"))]
        return {"driver": _number("cuDriverGetVersion"), "gpus": gpus}
    except _Refused as refusal:
        function, code = refusal.args
        return {"failed": function, "code": code}


if __name__ == "__main__":
    print(json.dumps(_survey()))
