"""The stored form of an executable.

It is a header, a JSON description, the constant results, and QNN's context binary. QNN loads a
binary with damaged weights without complaint, so the header has a checksum of all the rest.
"""

from __future__ import annotations

import dataclasses
import json
import struct
import zlib
from typing import Any

import numpy as np

from epkit.sdk import CompileError
from epkit_qnn._chips import NO_CHIP, Chip
from epkit_qnn._interface import Check, Interface, Port, Result
from epkit_qnn._program import Guard, Quantization

FORMAT_VERSION = 2
"""Version 1 does not say which chip it is for, nor where masks and caches are."""

_MAGIC = b"epkitqnn"
_HEADER = struct.Struct("<8sIIQ")  # Magic, version, checksum, and the description's length.
_ALIGNMENT = 64


def pack(target: str, chip: Chip, interface: Interface, binary: memoryview) -> bytes:
    description = dataclasses.asdict(dataclasses.replace(interface, constants=()))
    description["constants"] = [(array.dtype.name, array.shape) for array in interface.constants]
    text = json.dumps({"target": target, "chip": chip, **description}).encode()
    body = text + b"".join(array.tobytes() for array in interface.constants)
    body += bytes(-(_HEADER.size + len(body)) % _ALIGNMENT)
    checksum = zlib.crc32(binary, zlib.crc32(body))
    return b"".join([_HEADER.pack(_MAGIC, FORMAT_VERSION, checksum, len(text)), body, binary])


def unpack(data: memoryview, target: str) -> tuple[Chip, Interface, memoryview]:
    if len(data) < _HEADER.size or data[: len(_MAGIC)] != _MAGIC:
        raise CompileError("the stored bytes are not a QNN executable")
    _, version, checksum, length = _HEADER.unpack_from(data)
    if not 1 <= version <= FORMAT_VERSION:
        raise CompileError(f"the stored executable has format {version}, not {FORMAT_VERSION}")
    if zlib.crc32(data[_HEADER.size :]) != checksum:
        raise CompileError("the stored executable is damaged")
    offset = _HEADER.size + length
    try:
        fields = json.loads(bytes(data[_HEADER.size : offset]))
        constants = []
        for dtype, shape in fields["constants"]:
            constants.append(np.ndarray(shape, dtype, data, offset))
            offset += constants[-1].nbytes
        interface = Interface(
            inputs=tuple(map(_port, fields["inputs"])),
            sources=tuple(fields["sources"]),
            outputs=tuple(map(_port, fields["outputs"])),
            results=tuple(
                Result(r["dtype"], tuple(r["shape"]), r["source"]) for r in fields["results"]
            ),
            constants=tuple(constants),
            masks=_by_position(fields, "masks"),
            switches=tuple(fields.get("switches", ())),
            caches=_by_position(fields, "caches"),
            restored=_by_position(fields, "restored"),
            input_checks=tuple(map(_check, fields["input_checks"])),
            output_checks=tuple(map(_check, fields["output_checks"])),
            steps={name: (kind, tuple(nodes)) for name, (kind, nodes) in fields["steps"].items()},
        )
        compiled_for, chip = fields["target"], Chip(*fields.get("chip", NO_CHIP))
    except (ValueError, KeyError, TypeError) as error:
        raise CompileError(f"the stored executable is damaged: {error}") from error
    if compiled_for != target:
        raise CompileError(f"it was compiled for {compiled_for}, and this session has {target}")
    return chip, interface, data[offset + -offset % _ALIGNMENT :]


def _by_position(fields: dict[str, Any], name: str) -> dict[int, Any]:
    return {int(position): each for position, each in dict(fields.get(name, ())).items()}


def _port(fields: dict[str, Any]) -> Port:
    given = fields["quantization"]
    quantization = given and Quantization(tuple(given["scales"]), tuple(given["zero_points"]))
    return Port(fields["name"], fields["id"], fields["dtype"], tuple(fields["shape"]), quantization)


def _check(fields: dict[str, Any]) -> Check:
    return Check(fields["position"], Guard(**fields["guard"]))
