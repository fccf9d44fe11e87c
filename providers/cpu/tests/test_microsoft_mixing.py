"""com.microsoft's operators that mix streams or choose experts, against onnxruntime."""

import numpy as np
import pytest
from cpu_testing import assert_same, node_model, normal, run_cpu, run_onnxruntime
from microsoft_testing import assert_fails, check

GROUPED = normal(2, 3, 4, 19)
FORMS = [(GROUPED, {}), (GROUPED.reshape(2, 3, -1), {"num_branches": 4})]


@pytest.mark.parametrize(("streams", "form"), FORMS)
@pytest.mark.parametrize("scale", [None, normal(19), normal(4, 19), normal(76)])
def test_branchwise_norm(streams, form, scale):
    check("BranchwiseRMSNorm", streams, scale, epsilon=0.1, **form)


@pytest.mark.parametrize(("streams", "form"), FORMS)
@pytest.mark.parametrize("per_token", [(4,), (4, 1), (4, 19)])
def test_hyper_connections(streams, form, per_token):
    gates = normal(2, 3, *per_token, seed=1)
    check("HyperConnectionPreMix", streams, gates, reduction_scale=0.25, **form)
    for mix in (None, normal(2, 3, 4, 4)):
        check("HyperConnectionPostMix", streams, normal(2, 3, 19), gates, mix, **form)


def test_flattened_gates():
    check("HyperConnectionPreMix", normal(3, 76), normal(3, 76, seed=1), num_branches=4)


def test_streams_of_halves_with_gates_of_floats():
    check("HyperConnectionPreMix", np.float16(GROUPED), normal(2, 3, 4), tolerance=2e-3)


@pytest.mark.parametrize("scale", [None, np.float32(-0.7), np.float16(2)])
def test_scaled_silu(scale):
    check("ScaledSiLU", 3 * normal(2, 9), scale, alpha=0.25)


ENGRAM = (
    GROUPED,
    normal(2, 3, 4, 19, seed=1),
    normal(2, 3, 19),
    normal(4, 19),
    normal(4, 19, seed=1),
)


def test_engram_gate():
    check("EngramGate", *ENGRAM)
    check("EngramGate", *ENGRAM, normal(4, 19, seed=2), epsilon=0.1, outputs=2)
    check("EngramGate", np.zeros_like(GROUPED), *ENGRAM[1:])


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 3},
        {"top_k": 4, "n_group": 4, "topk_group": 2},
        {"top_k": 2, "n_group": 8, "topk_group": 3, "group_topk": 9, "router_sentinel": -99.0},
    ],
)
def test_group_router(options):
    check("MoEGroupRouter", normal(2, 5, 24), normal(24) / 4, **options)
    check("MoEGroupRouter", np.zeros((1, 24), np.float32), np.zeros(24, np.float32), **options)


@pytest.mark.parametrize("projection", [None, normal(24, 256) / 16])
def test_router_that_gives_all_scores(projection):
    inputs = normal(5, 24 if projection is None else 256), normal(24), projection
    model, feeds = node_model("com.microsoft.MoEGroupRouter", *inputs, top_k=2, outputs=3)
    model.graph.node[0].output[0] = ""
    del model.graph.output[0]
    assert_same(run_cpu(model, feeds), run_onnxruntime(model, feeds))


LOGITS = normal(2, 12), normal(12)


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "cause"),
    [
        ("BranchwiseRMSNorm", (normal(5),), {}, "cannot have the shape"),
        ("BranchwiseRMSNorm", (normal(2, 0),), {}, "cannot have the shape"),
        ("BranchwiseRMSNorm", (normal(5),), {"num_branches": 2}, "cannot split"),
        ("BranchwiseRMSNorm", (normal(4),), {"num_branches": -2}, "cannot split"),
        ("BranchwiseRMSNorm", (GROUPED, normal(4)), {}, "does not fit"),
        ("HyperConnectionPreMix", (GROUPED, normal(3, 4)), {}, "pre_mix has the shape"),
        ("HyperConnectionPostMix", (GROUPED, normal(3, 19), GROUPED), {}, "block_output"),
        ("HyperConnectionPostMix", (GROUPED, ENGRAM[2], GROUPED, normal(4, 4)), {}, "stream_mix"),
        ("ScaledSiLU", (normal(2), normal(2)), {}, "reshape"),
        ("EngramGate", ENGRAM, {"outputs": 2}, "needs input 5"),
        ("EngramGate", (GROUPED[0], *ENGRAM[1:]), {}, "key must have the shape"),
        ("MoEGroupRouter", LOGITS, {"top_k": 0}, "positive"),
        ("MoEGroupRouter", LOGITS, {"top_k": 1, "n_group": 5}, "cannot split"),
        ("MoEGroupRouter", LOGITS, {"top_k": 1, "topk_group": 2}, "2 of 1 groups"),
        ("MoEGroupRouter", LOGITS, {"top_k": 4, "n_group": 4}, "cannot choose 4 experts"),
        ("MoEGroupRouter", (normal(2, 12), normal(11)), {"top_k": 1}, "broadcast"),
    ],
)
def test_bad_input(op_type, inputs, options, cause):
    assert_fails(cause, op_type, *inputs, **options)
