"""Sessions with `precision = "bfloat16"`, by a method of the test's choice."""

import contextlib
import os

import ml_dtypes
import numpy as np
import onnx
from cpu_testing import graph_model

import epkit
import epkit_cpu
from epkit_cpu import _bfloat16, _native

BFLOAT16 = ("cpu", {"precision": "bfloat16"})

epkit_cpu._choose_device()
# The emulated builds name the method, so that it fails there if it is missing.
_HAS_INSTRUCTIONS = _native.has_bfloat16() or os.environ.get("EPKIT_CPU_BFLOAT16") == "instructions"
METHODS = ["weights", "portable", *(["instructions"] if _HAS_INSTRUCTIONS else [])]


@contextlib.contextmanager
def use_method(monkeypatch, method):
    monkeypatch.setenv("EPKIT_CPU_BFLOAT16", method)
    _bfloat16.support.cache_clear()
    try:
        yield
    finally:
        _bfloat16.support.cache_clear()


def model_of(nodes, feeds, **constants):
    """From nodes in ONNX's text syntax, each named after its result."""
    parsed = [onnx.parser.parse_node(node) for node in nodes]
    for node in parsed:
        node.name = node.output[0]
    return graph_model(parsed, feeds, constants)


def bfloat16_session(model, *, optimize=True):
    options = epkit.SessionOptions()
    if not optimize:
        options.graph_optimization_level = epkit.GraphOptimizationLevel.ORT_DISABLE_ALL
    return epkit.InferenceSession(model, options, providers=[BFLOAT16], strict=True)


def compiled_size(model, provider, path):
    """The bytes of the compiled file, less those of its source model."""
    epkit.compile(model, path, providers=[provider])
    return path.stat().st_size - model.ByteSize()


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)
