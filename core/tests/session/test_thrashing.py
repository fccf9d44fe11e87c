"""The warning that plans are compiled again and again."""

import warnings

import numpy as np
import pytest

import epkit
from core.tests.support import Accelerator, model
from epkit import ThrashingWarning

NEGATE = "g (float[batch, length] x) => (float[batch, length] y) { y = Neg(x) }"


def messages(session, all_feeds):
    """Each warning, by the number of the run that gave it."""
    found = {}
    for number, feeds in enumerate(all_feeds):
        with warnings.catch_warnings(record=True, action="always") as caught:
            session.run(None, feeds)
        for each in caught:
            assert (each.category, each.filename) == (ThrashingWarning, __file__)
            found[number] = str(each.message)
    return found


def of_lengths(lengths):
    return [{"x": np.zeros((2, length), np.float32)} for length in lengths]


@pytest.fixture
def session(register):
    register("npu", Accelerator())
    return epkit.InferenceSession(model(NEGATE), providers=["npu"])


def test_17_lengths_through_16_plans_warn_once(session):
    (message,) = messages(session, of_lengths([*range(2, 36, 2)] * 3)).values()
    assert "npu#0 keeps 16 plans" in message
    assert "add_dimension_buckets('length', sizes)" in message
    assert "max_specializations to 17" in message
    assert "batch" not in message


def test_lengths_that_never_repeat_are_not_helped_by_more_plans(session):
    (message,) = messages(session, of_lengths(range(2, 80, 2))).values()
    assert "max_specializations" not in message


def test_a_growing_dimension_warns_before_any_plan_is_evicted(session):
    found = messages(session, of_lengths(range(5, 50)))
    assert list(found) == [7]
    assert "'length' grew by one" in found[7]


def test_a_growing_cache_is_named_although_the_prompt_came_first(register):
    register("npu", Accelerator())
    text = "g (float[total] m, float[past] c) => (y, z) { y = Neg(m) z = Neg(c) }"
    session = epkit.InferenceSession(model(text), providers=["npu"])
    sizes = [(5, 0), *((past + 1, past) for past in range(5, 15))]
    feeds = [{"m": np.zeros(m, np.float32), "c": np.zeros(c, np.float32)} for m, c in sizes]
    (message,) = messages(session, feeds).values()
    assert "'total' and 'past' grew by one" in message


def test_lengths_that_fit_or_rarely_change_are_quiet(session):
    assert not messages(session, of_lengths([*range(2, 34, 2)] * 3))
    assert not messages(session, of_lengths(np.repeat(range(40, 50), 20)))


def test_an_axis_without_a_name_is_given_by_its_number(register):
    register("npu", Accelerator())
    unnamed = model("g (float[2, ?] x) => (float[2, ?] y) { y = Neg(x) }")
    session = epkit.InferenceSession(unnamed, providers=["npu"])
    (message,) = messages(session, of_lengths(range(1, 10))).values()
    assert "axis 1 of 'x'" in message


def test_values_that_a_provider_compiles_for_can_thrash_too(register):
    register("npu", Accelerator())
    reshape = model("g (float[6] x, int64[2] s) => (float[A, B] y) { y = Reshape(x, s) }")
    session = epkit.InferenceSession(reshape, epkit.SessionOptions(max_specializations=1), ["npu"])
    feeds = [{"x": np.zeros(6, np.float32), "s": shape} for shape in [[2, 3], [3, 2]] * 8]
    (message,) = messages(session, feeds).values()
    assert "values or inner shapes" in message
    assert "raise SessionOptions.max_specializations" in message
