"""The cases of the suite `fusion` are valid, and leaving out a node or an attribute shows."""

import dataclasses

import numpy as np
import onnx

from epkit_tools.conformance import cases
from epkit_tools.conformance._graphs.evaluation import STRICT, Evaluation, permitted

ATTRIBUTES = {
    "alpha",
    "approximate",
    "beta",
    "count_include_pad",
    "epsilon",
    "mode",
    "transA",
    "transB",
}
# Each of these leaves the exact result as it is, or all but.
HARMLESS = {
    "fusion_attention_bias_along_queries: Add",
    "fusion_norm_layer_large_mean: Add",
    "fusion_activation_gelu_operator_none: approximate",
    "fusion_activation_hard_swish_by_hard_sigmoid: beta",
    "fusion_activation_hard_swish_default_alpha: beta",
    "fusion_activation_hard_swish_other_alpha: beta",
    "fusion_activation_hard_swish_gate_of_other_x: beta",
    "fusion_dense_gemm_unused_beta_then_bias: beta",
    "fusion_qdq_conv_relu_at_lowest_code: Relu",
}


def test_each_graph_is_valid_and_leaves_no_result_open():
    for case in cases(suites=["fusion"]):
        name, expectation = case.name, case.expectation
        onnx.checker.check_model(expectation.model, full_check=True)
        for output in expectation.graph.outputs:
            bounds = expectation.bounds(0, output, STRICT)
            assert not bounds.open.any(), name
            assert np.nanmedian(bounds.high - bounds.low) < 0.05 * np.nanstd(bounds.middle), name


def omissions(node, result):
    """The node without its work, where that keeps the shape, and without each attribute."""
    data = [tensor for tensor in node.inputs if tensor and tensor.constant is None][:1]
    keeps_shape = data and (data[0].shape, data[0].dtype) == (result.shape, result.dtype)
    if keeps_shape and node.op != "Identity":
        yield node.op, node._replace(op="Identity", inputs=data, attributes={})
    for name in ATTRIBUTES.intersection(node.attributes):
        others = {key: value for key, value in node.attributes.items() if key != name}
        yield name, node._replace(attributes=others)


def spoilt_outputs(graph):
    for index, (node, results) in enumerate(graph.nodes):
        for omitted, stand_in in omissions(node, results[0]):
            nodes = [*graph.nodes[:index], (stand_in, results), *graph.nodes[index + 1 :]]
            spoilt = Evaluation.of(dataclasses.replace(graph, nodes=nodes), 0, STRICT)
            yield omitted, [spoilt.output(each).middle.astype(each.dtype) for each in graph.outputs]


@np.errstate(all="ignore")
def test_an_omission_leaves_the_bounds():
    count, unseen = 0, {"model": [], "float16": [], "int8": []}
    for case in cases(suites=["fusion"]):
        if case.name.endswith(("_reader", "_is_output")):  # These repeat another case's nodes.
            continue
        for omitted, outputs in spoilt_outputs(case.expectation.graph):
            count += 1
            for precision, names in unseen.items():
                if case.expectation.mismatch(0, outputs, permitted([precision])) is None:
                    names.append(f"{case.name}: {omitted}")
    print(count, "omissions; unseen:", {key: len(names) for key, names in unseen.items()})
    assert set(unseen["model"]) == HARMLESS
    assert len(unseen["float16"]) < 0.1 * count
    assert len(unseen["int8"]) < 0.15 * count
