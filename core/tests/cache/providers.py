"""A provider that offers bytes, and a model for it."""

import dataclasses
import json
import os

import numpy as np

from epkit import sdk
from epkit._artifacts import container

KERNELS = {"Add": np.add, "Mul": np.multiply, "Neg": np.negative, "Less": np.less}


@dataclasses.dataclass(frozen=True)
class Options:
    level: int = 0
    clock: int = dataclasses.field(default=0, metadata={"run_time": True, "aliases": ["speed"]})


class Program:
    """Steps as JSON. `padding` makes the bytes as large as a test needs them."""

    def __init__(self, text, padding=0):
        self.text, self.padding = text, padding
        self.inputs, self.constants, self.steps, self.outputs = json.loads(text)

    def __call__(self, inputs, context):
        values = {name: np.array(each, dtype) for name, (each, dtype) in self.constants.items()}
        values.update(zip(self.inputs, inputs, strict=True))
        for op, reads, written in self.steps:
            values[written] = np.asarray(KERNELS[op](*(values[name] for name in reads)))
        return [values[name] for name in self.outputs]

    def serialize(self):
        return [self.text.encode(), b" " * self.padding]


class Storing:
    """Counts its compiles and loads.

    Attributes:
        load_error: Raised by `epkit_load`, if set.
    """

    def __init__(self, ops=KERNELS, **traits):
        self.ops, self.traits = set(ops), traits
        self.device = sdk.Device("chip", identity="chip 1, library 1.0", kind="cpu")
        self.compiles = self.loads = self.padding = 0
        self.load_error = None
        self.capabilities = 0

    @sdk.hookimpl
    def epkit_describe(self):
        return sdk.Description(api_version=1, options=Options, **self.traits)

    @sdk.hookimpl
    def epkit_devices(self):
        return [self.device]

    @sdk.hookimpl
    def epkit_capability(self, nodes):
        self.capabilities += 1
        return [sdk.Claim(node) for node in nodes if node.op in self.ops]

    @sdk.hookimpl
    def epkit_compile(self, partition):
        self.compiles += 1
        read = [value for node in partition.nodes for value in node.inputs]
        described = [
            [value.name for value in partition.inputs],
            {v.name: (v.constant.tolist(), v.constant.dtype.name) for v in read if v.is_constant},
            [(n.op, [value.name for value in n.inputs], n.output().name) for n in partition.nodes],
            [value.name for value in partition.outputs],
        ]
        return Program(json.dumps(described), self.padding)

    @sdk.hookimpl
    def epkit_load(self, data):
        assert data.readonly
        assert np.frombuffer(data, np.uint8).ctypes.data % 64 == 0
        if self.load_error is not None:
            raise self.load_error
        self.loads += 1
        return Program(bytes(data).decode().strip())


def affine(scale=2, shape="n", op="Add"):
    """The text of a model that computes `scale * x + 1`."""
    return f"""
        affine (float[{shape}] x) => (float[{shape}] y) <float s = {{{scale}}}, float b = {{1}}> {{
            scaled = Mul(x, s)
            y = {op}(scaled, b)
        }}"""


LOOPED = """
    looped (float[n] x, int64 trips, float[1] offset) => (float[n] y, string[2] words)
        <float[1] offset = {1}, float s = {2}, string[2] words = {"a", "b"}> {
        shifted = Add(x, offset)
        y = Loop(trips, , shifted) <
            body = step (int64 i, bool go, float[n] v) => (bool go, float[n] w) { w = Mul(v, s) }
        >
    }"""
"""A model with a body that core drives, an overridable initializer and a constant output."""


def overwrite(path, offset, data):
    os.chmod(path, 0o600)
    with open(path, "r+b") as file:
        file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        file.write(data)


def index_of(data):
    """The index of a compiled file or a cache entry."""
    return json.loads(data[container._HEADER.unpack_from(data)[3] :])


def resealed(data, index):
    """That file with another index, and a checksum to match."""
    magic, version, flags, offset, _, _ = container._HEADER.unpack_from(data)
    text = json.dumps(index).encode()
    fields = magic, version, flags, offset, len(text), container.blake3(text).digest()
    return container._HEADER.pack(*fields) + data[container._HEADER.size : offset] + text
