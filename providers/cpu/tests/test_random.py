"""Random operators: their distributions, and what a seed promises."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cpu_testing import cpu_session, node_model, run_cpu, run_node
from onnx import TensorProto

import epkit

COUNT = 100_001


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_normal_and_uniform_have_the_right_quantiles(dtype):
    like = np.zeros(COUNT, dtype)
    [normal] = run_node("RandomNormalLike", like, mean=3.0, scale=2.0, seed=1.0)
    [uniform] = run_node("RandomUniformLike", like, low=-1.0, high=3.0, seed=1.0)
    assert normal.dtype == uniform.dtype == dtype
    quantiles = np.quantile(normal.astype("d"), [0.02275, 0.15866, 0.5, 0.84134, 0.97725])
    np.testing.assert_allclose(quantiles, [-1, 1, 3, 5, 7], atol=0.06)
    quantiles = np.quantile(uniform.astype("d"), [0, 0.25, 0.5, 0.75, 1])
    np.testing.assert_allclose(quantiles, [-1, 0, 1, 2, 3], atol=0.03)
    for lag in (1, 64):
        assert abs(np.corrcoef(normal[lag:], normal[:-lag])[0, 1]) < 0.015


def test_a_seed_fixes_the_series_of_runs_on_any_number_of_threads():
    model, _ = node_model("RandomNormal", shape=[COUNT], seed=7.0)
    with cpu_session(model, threads=1) as alone, cpu_session(model) as shared:
        series = [alone.run(None, {})[0].tobytes() for _ in range(4)]
        with ThreadPoolExecutor(4) as pool:
            raced = list(pool.map(lambda _: shared.run(None, {})[0].tobytes(), range(4)))
    assert len(set(series)) == 4
    assert set(raced) == set(series)


def test_sessions_without_a_seed_differ():
    model, _ = node_model("RandomUniform", shape=[2, 8], dtype=TensorProto.DOUBLE)
    [first], [second] = run_cpu(model, {}), run_cpu(model, {})
    assert (first.shape, first.dtype) == ((2, 8), np.float64)
    assert (first != second).all()


def test_bernoulli_is_one_with_the_given_chance():
    chances = np.tile(np.array([0, 0.2, 0.9, 1], np.float32), (COUNT, 1))
    [y] = run_node("Bernoulli", chances, dtype=TensorProto.INT8, seed=0.0)
    assert y.dtype == np.int8
    np.testing.assert_allclose(y.mean(axis=0), chances[0], rtol=0.02)


def test_multinomial_follows_the_softmax():
    logits = np.array([[1000, 1000 + np.log(3), -np.inf], [-np.inf, 0, 0]], np.float32)
    [y] = run_node("Multinomial", logits, sample_size=COUNT, seed=0.0)
    shares = [np.bincount(row, minlength=3) / COUNT for row in y]
    np.testing.assert_allclose(shares, [[0.25, 0.75, 0], [0, 0.5, 0.5]], rtol=0.02)


def test_multinomial_refuses_a_row_without_a_distribution():
    with pytest.raises(epkit.InvalidInput, match="NaN"):
        run_node("Multinomial", np.array([[0, np.nan]], np.float32))
