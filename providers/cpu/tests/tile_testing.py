"""Running one hot loop at many sizes, for the tests of tiles' edges.

Operands are small whole numbers wherever that makes the answer exact, whatever the order of the
sums. Each fed array ends at a page that cannot be read, so a loop that overruns it crashes.
"""

import ctypes
import functools
import mmap
import sys

import numpy as np
import onnx
from cpu_testing import assert_same, cpu_session, graph_model


def around(*sizes):
    return sorted({size + step for size in sizes for step in (-1, 0, 1)})


# Vectors have 4, 8 or 16 lanes. Tiles are up to 6 rows high and up to 4 vectors wide.
WIDTHS = around(2, 4, 8, 12, 16, 32, 48, 64, 128)
HEIGHTS = [*range(1, 9), 11, 12, 13]
# Sums take 4 vectors a turn, and go into a double every 64 vectors.
LENGTHS = [*range(1, 70), *around(128, 256, 512, 1024)]

FENCED_BYTES = 4 << 20
TO_CHANNELS_FIRST = "Transpose <perm = [0, 3, 1, 2]>"
TO_CHANNELS_LAST = "Transpose <perm = [0, 2, 3, 1]>"


@functools.cache
def fenced_memory(name):
    """Bytes for the input of this name, with a page behind them that may not be touched."""
    memory = np.frombuffer(mmap.mmap(-1, FENCED_BYTES + mmap.PAGESIZE), np.uint8)
    fence = ctypes.c_void_p(memory.ctypes.data + FENCED_BYTES)
    size = ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        no_access, before = 1, ctypes.byref(ctypes.c_ulong())
        assert ctypes.windll.kernel32.VirtualProtect(fence, size, no_access, before)
    else:
        assert ctypes.CDLL(None).mprotect(fence, size, 0) == 0
    return memory[:FENCED_BYTES]


def at_fence(name, array):
    placed = fenced_memory(name)[-array.nbytes :].view(array.dtype).reshape(array.shape)
    placed[...] = array
    return placed


def sweep(nodes, cases, oracle, *, kernel, tolerance=0, **constants):
    """Run `nodes`, which must become the one `kernel`, on each of `cases`. `oracle` gives y."""
    cases = list(cases)
    model = graph_model([onnx.parser.parse_node(node) for node in nodes], cases[0], constants)
    with cpu_session(model) as session:
        with session.profile() as profile:
            session.run(None, cases[0])
        used = [event["args"]["kernel"] for event in profile.events if event.get("cat") == "Node"]
        assert used == [kernel]
        for feeds in cases:
            (y,) = session.run(None, {name: at_fence(name, x) for name, x in feeds.items()})
            expected = oracle(**feeds).astype(y.dtype)
            if not np.array_equal(y, expected):
                print("shapes:", {name: x.shape for name, x in (feeds | constants).items()})
                assert_same(y, expected, tolerance)


_WHOLE_NUMBERS = np.random.default_rng(0).integers(-4, 5, 1 << 20).astype(np.float32)


def whole(*shape, seed=0):
    return _WHOLE_NUMBERS[1009 * seed :][: np.prod(shape)].reshape(shape)


def windows(x, kernel, stride=1, pad=0, fill=0):
    """[batch, row, column, channel, kernel row, kernel column] of a channels-last image."""
    padded = np.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)], constant_values=fill)
    view = np.lib.stride_tricks.sliding_window_view(padded, kernel, axis=(1, 2))
    return view[:, ::stride, ::stride]


def dense(x, w, **window):
    return np.tensordot(windows(x, w.shape[2:], **window), w, ([3, 4, 5], [1, 2, 3]))


def depthwise(x, w, **window):
    return (windows(x, w.shape[2:], **window) * w[:, 0]).sum((4, 5))


def channels_last(*nodes):
    """`nodes` lead from t to u. Around them, the kernel reads the fed array itself."""
    return [f"t = {TO_CHANNELS_FIRST} (x)", *nodes, f"y = {TO_CHANNELS_LAST} (u)"]


def window_attributes(stride, pad):
    return f"strides = [{stride}, {stride}], pads = {[pad] * 4}"
