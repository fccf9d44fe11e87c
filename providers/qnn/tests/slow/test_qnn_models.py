"""Real models run as one partition on the simulator, and agree with the CPU provider."""

import numpy as np
from qnn_testing import cosine, on_cpu, on_qnn

from benchmarks import feeds as generators
from benchmarks.catalog import MODELS
from benchmarks.prepare import prepare


def run_as_one_partition(session, feeds):
    results = session.run(None, feeds)
    assert session.last_run.providers == ("qnn",)
    placements = [session.placement, *session.last_run.specializations]
    assert {len(placement.partitions) for placement in placements} == {1}
    return results[0]


def test_padded_minilm_at_three_lengths():
    path = prepare(MODELS["minilm"])
    with on_qnn(path) as session:
        for length in (7, 16, 24):
            feeds = generators.sentences(2, length)
            assert not feeds["attention_mask"].all()
            states, (expected,) = run_as_one_partition(session, feeds), on_cpu(path, feeds)
            assert min(map(cosine, states, expected)) >= 0.999


def test_mobilenetv2():
    path, feeds = prepare(MODELS["mobilenetv2"]), generators.images(1)
    with on_qnn(path) as session:
        assert cosine(run_as_one_partition(session, feeds), on_cpu(path, feeds)[0]) >= 0.999


def test_quantized_resnet18_on_photographs():
    """Logits share a large offset, so that without their mean removed any two look alike."""
    from benchmarks.builders.resnet18 import photographs

    path = prepare(MODELS["resnet18-int8"])
    with on_qnn(path) as session:
        assert [node.precision for node in session.placement.nodes if node.op == "Conv"] == [
            "int8"
        ] * 20
        answers = [(run_as_one_partition(session, x), on_cpu(path, x)[0]) for x in photographs()]
    ours, expected = (
        np.array(each) - np.mean(each, -1, keepdims=True) for each in zip(*answers, strict=True)
    )
    assert min(map(cosine, ours, expected)) >= 0.99
    assert max(map(cosine, ours, np.roll(expected, 1, 0))) < 0.9
