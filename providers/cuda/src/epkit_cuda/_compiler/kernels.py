"""The hand-written kernels in `kernels/`, and the variants in which each is compiled."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from itertools import product
from typing import Literal, NamedTuple, TypeAlias, get_args

from epkit.sdk import DataType

C_TYPES = {
    DataType.BOOL: "bool",
    DataType.INT8: "i8",
    DataType.INT16: "i16",
    DataType.INT32: "i32",
    DataType.INT64: "i64",
    DataType.UINT8: "u8",
    DataType.UINT16: "u16",
    DataType.UINT32: "u32",
    DataType.UINT64: "u64",
    DataType.FLOAT16: "f16",
    DataType.BFLOAT16: "bf16",
    DataType.FLOAT: "f32",
    DataType.DOUBLE: "f64",
}
HALVES = (DataType.FLOAT16, DataType.BFLOAT16)
FLOATS = (*HALVES, DataType.FLOAT)

PACK_BYTES = 16
"""The most bytes that a kernel moves at once, and the most alignment that it counts on."""

WARP_SIZE = 32
TILES = (64, 128)
GEMV_ROWS = (1, 8)
HEAD_SIZES = (32, 64, 128)
TOP_K_FAN_IN = 64
STRIP_PIXELS = 64

Tiled: TypeAlias = Literal["gemm", "gemm_low_bit", "convolution"]
Gemv: TypeAlias = Literal["gemv", "gemv_low_bit"]
Fold: TypeAlias = Literal["Sum", "Mean", "Product", "Max", "Min"]
Search: TypeAlias = Literal["FirstMax", "LastMax", "FirstMin", "LastMin"]


class Kernel(NamedTuple):
    """An entry point, the source that has it, and the block that it is usually launched with."""

    name: str
    source: str
    threads: int = 256
    shared_bytes: int = 0


def full_pack(dtype: DataType) -> int:
    return PACK_BYTES // dtype.numpy.itemsize


def pack_width(dtype: DataType, length: int) -> int:
    """How many elements a thread can move at once, in dense rows of `length`."""
    return full_pack(dtype) if length % full_pack(dtype) == 0 else 1


def wide(dtype: DataType) -> DataType:
    """The type in which elements are computed."""
    return DataType.FLOAT if dtype in HALVES else dtype


def _source(file: str, **macros: object) -> str:
    definitions = (f"#define {name} {value}\n" for name, value in macros.items())
    return f'{"".join(definitions)}#include "{file}"\n'


@functools.cache
def tiled(name: Tiled, dtype: DataType, on_tensor_cores: bool, tile: int) -> Kernel:
    """The source checks that the threads and the shared memory are what CUTLASS needs."""
    threads = 128 if on_tensor_cores or tile == 64 else 256
    operands = {64: 32, 128: 48}[tile] if on_tensor_cores else {64: 20, 128: 36}[tile]
    shared_bytes = operands * 1024 + (256 if name == "convolution" else 0)
    source = _source(
        f"{name}.cu",
        ELEMENT=C_TYPES[dtype],
        TENSOR_CORES=int(on_tensor_cores),
        TILE=tile,
        THREADS=threads,
        SHARED_BYTES=shared_bytes,
    )
    return Kernel(name, source, threads, shared_bytes)


@functools.cache
def add_slices(dtype: DataType, width: int) -> Kernel:
    return Kernel("add_slices", _source("slices.cu", ELEMENT=C_TYPES[dtype], WIDTH=width))


@functools.cache
def gemv(name: Gemv, dtype: DataType, rows: int) -> Kernel:
    return Kernel(name, _source("gemv.cu", ELEMENT=C_TYPES[dtype], ROWS=rows), threads=128)


@functools.cache
def windows(name: Literal["pool", "depthwise"], dtype: DataType, width: int) -> Kernel:
    return Kernel(name, _source("windows.cu", ELEMENT=C_TYPES[dtype], WIDTH=width))


@functools.cache
def rows(name: Literal["softmax", "normalize"], dtype: DataType, width: int) -> Kernel:
    return Kernel(name, _source("rows.cu", ELEMENT=C_TYPES[dtype], WIDTH=width))


@functools.cache
def lines(
    name: Literal["reduce", "scan"], operation: Fold | Search, dtype: DataType, result: DataType
) -> Kernel:
    macros = {"ELEMENT": C_TYPES[dtype], "RESULT": C_TYPES[result], "OPERATION": operation}
    return Kernel(name, _source("reduce.cu", **macros))


@functools.cache
def moments(name: Literal["strip_moments", "group_moments"], dtype: DataType) -> Kernel:
    return Kernel(name, _source("moments.cu", ELEMENT=C_TYPES[dtype], STRIP=STRIP_PIXELS))


@functools.cache
def top_k(dtype: DataType) -> Kernel:
    return Kernel("top_k", _source("top_k.cu", ELEMENT=C_TYPES[dtype], FAN_IN=TOP_K_FAN_IN))


@functools.cache
def attention_tensor(dtype: DataType, head_size: int) -> Kernel:
    source = _source("attention_tensor.cu", ELEMENT=C_TYPES[dtype], DEPTH=head_size)
    return Kernel("attention_tensor", source, threads=128)


@functools.cache
def attention_merge(dtype: DataType) -> Kernel:
    return Kernel("attention_merge", _source("attention_merge.cu", ELEMENT=C_TYPES[dtype]))


@functools.cache
def attention_scalar(dtype: DataType, queries: int, head_size: int) -> Kernel:
    warps = 8 if queries == 1 else 4
    macros = {"ELEMENT": C_TYPES[dtype], "QUERIES": queries, "WARPS": warps, "DEPTH": head_size}
    return Kernel("attention_scalar", _source("attention_scalar.cu", **macros), warps * WARP_SIZE)


@functools.cache
def append(dtype: DataType, width: int) -> Kernel:
    return Kernel("append", _source("append.cu", ELEMENT=C_TYPES[dtype], WIDTH=width))


def catalog() -> Iterator[Kernel]:
    """One kernel for each source that models of `FLOATS` use, except generated ones."""
    for name, tile in product(get_args(Tiled), TILES):
        yield tiled(name, DataType.FLOAT, False, tile)
        yield from (tiled(name, dtype, True, tile) for dtype in FLOATS)
    for head_size in HEAD_SIZES:
        yield from (attention_tensor(dtype, head_size) for dtype in HALVES)
        yield attention_scalar(DataType.FLOAT, 8, head_size)
        yield from (attention_scalar(dtype, 1, head_size) for dtype in FLOATS)
    for dtype in FLOATS:
        yield from (gemv("gemv", dtype, count) for count in GEMV_ROWS)
        yield from (attention_merge(dtype), moments("strip_moments", dtype), top_k(dtype))
        for width in (1, full_pack(dtype)):
            yield add_slices(dtype, width)
            yield append(dtype, width)
            yield windows("pool", dtype, width)
            yield rows("softmax", dtype, width)
        yield from (lines("reduce", each, dtype, dtype) for each in get_args(Fold))
        yield from (lines("reduce", each, dtype, DataType.INT64) for each in get_args(Search))
