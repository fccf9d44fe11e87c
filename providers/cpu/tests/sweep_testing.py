"""Runs kernels at the sizes that real models have, and compares them with onnxruntime.

A test under `@sweeps` takes a Trial and some sizes. Each size in turn is held at a round number or
its neighbour while the others are drawn. EPKIT_SWEEP=full tries every such number, not a sample.
"""

import inspect
import math
import os
import random
import zlib

import numpy as np
import onnx
from cpu_testing import graph_model, run_cpu, run_onnxruntime

ROUND = [64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096]
LARGE = [size + step for size in ROUND for step in (-1, 0, 1)]
SMALL = [1, 2, 3, 8, 16, 24, 32, 48]

_NORMAL = np.random.default_rng(0).standard_normal(1 << 20, np.float32)


class Trial:
    """One seeded case: its choices, its data, and the comparison."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._numbers = np.random.default_rng(zlib.crc32(seed.encode()))

    def pick(self, *options):
        return self._random.choice(options)

    def floats(self, *shape, scale=1):
        start = self._random.randrange(len(_NORMAL) // 2)
        return np.resize(_NORMAL[start:], shape) * np.float32(scale)

    def integers(self, bound, *shape, dtype=np.int64):
        return self._numbers.integers(0, bound, shape, dtype)

    def codes(self, *shape):
        """Bytes over the whole range, or near its middle as trained weights are."""
        if self.pick(False, True):
            return self.integers(256, *shape, dtype=np.uint8)
        return (self.floats(*shape, scale=20) + 128).clip(0, 255).astype(np.uint8)

    def draw_sizes(self, names, held, limit):
        """Sizes for `names` whose product is at most `limit`, as far as those `held` allow."""
        sizes = {name: self.pick(*SMALL, *LARGE) for name in names if name not in held}
        while math.prod((sizes | held).values()) > limit and max(sizes.values(), default=1) > 1:
            largest = max(sizes, key=sizes.get)
            sizes[largest] = max(size for size in SMALL + LARGE if size < sizes[largest])
        return sizes | held

    def check(self, nodes, feeds, weights=None, *, tolerance=1e-4, opset=None, **constants):
        """`weights` are constants in most trials, and otherwise fed and so packed at run time.

        Outputs are named y, y1 and so on. `tolerance` is a share of an output's largest magnitude
        for floats, and a number of steps for integers.
        """
        if self.pick(False, False, True):
            feeds = feeds | (weights or {})
        else:
            constants |= weights or {}
        nodes = [onnx.parser.parse_node(node) for node in nodes.split(";")]
        outputs = [name for node in nodes for name in node.output if name.startswith("y")]
        static = self.pick(False, True)
        model = graph_model(nodes, feeds, constants, outputs=outputs, opset=opset, static=static)
        actual = run_cpu(model, feeds, threads=self.pick(0, 0, 1))
        for got, expected in zip(actual, run_onnxruntime(model, feeds), strict=True):
            _assert_close(got, expected, tolerance)


def _assert_close(actual, expected, tolerance):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if not np.array_equal(actual, expected):
        scale = np.abs(expected).max() if expected.dtype.kind == "f" else 1
        assert np.abs(actual.astype(float) - expected).max() <= tolerance * max(scale, 1)


def sweeps(limit):
    """`limit` bounds the product of the test's sizes."""

    def decorate(body):
        _, *names = inspect.signature(body).parameters

        def test():
            for name in names:
                for size in _sizes_to_hold(f"{body.__name__} {name}"):
                    trial = Trial(f"{body.__name__} {name} {size}")
                    sizes = trial.draw_sizes(names, {name: size}, limit)
                    print(sizes)  # With pytest's -s, the last line names a case that crashed.
                    body(trial, **sizes)

        return test

    return decorate


def _sizes_to_hold(seed):
    if os.environ.get("EPKIT_SWEEP") == "full":
        return LARGE
    # Powers of two are where strides and blocks line up, so two of them are in every sample.
    return sorted({512, ROUND[-1], random.Random(seed).choice(LARGE)})
