"""Comparing one com.microsoft node with onnxruntime."""

import pytest
from cpu_testing import assert_same, cpu_session, node_model, run_cpu, run_node, run_onnxruntime

import epkit

_ONNX_NAMES = {"float32": "float", "float64": "double", "object": "string"}


def check(op_type, *inputs, tolerance=2e-5, **options):
    """Also checks that the inferred types and shapes are the real ones. Gives the outputs."""
    model, feeds = node_model(f"com.microsoft.{op_type}", *inputs, **options)
    actual = run_cpu(model, feeds)
    assert_same(actual, run_onnxruntime(model, feeds), tolerance)
    for declared in model.graph.input:
        sizes = feeds[declared.name].shape
        for dim, size in zip(declared.type.tensor_type.shape.dim, sizes, strict=True):
            dim.dim_value = size
    with cpu_session(model) as session:
        assert_same(session.run(None, feeds), actual, tolerance)
        for got, promised in zip(actual, session.get_outputs(), strict=True):
            assert promised.type == f"tensor({_ONNX_NAMES.get(got.dtype.name, got.dtype.name)})"
            for size, promised_size in zip(got.shape, promised.shape or got.shape, strict=True):
                assert not isinstance(promised_size, int) or promised_size == size
    return actual


def run(op_type, *inputs, **options):
    return run_node(f"com.microsoft.{op_type}", *inputs, **options)


def assert_fails(cause, op_type, *inputs, **options):
    with pytest.raises(epkit.Error, match=cause):
        run(op_type, *inputs, **options)
