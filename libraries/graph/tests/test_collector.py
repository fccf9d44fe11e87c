import gc

import pytest

from epkit_graph.support.collector import (
    LARGE_GRAPH,
    full_collections_postponed,
    full_collections_postponed_if_large,
)


@pytest.fixture(autouse=True)
def thresholds():
    usual = gc.get_threshold()
    gc.set_threshold(100, 2, 2)
    yield gc.get_threshold()
    gc.set_threshold(*usual)


def test_only_full_collections_wait():
    before = [generation["collections"] for generation in gc.get_stats()]
    with full_collections_postponed():
        kept = [[] for _ in range(len(gc.get_objects()))]
        after = [generation["collections"] for generation in gc.get_stats()]
    assert kept
    assert after[0] + after[1] > before[0] + before[1]
    assert after[2] == before[2]


def test_only_a_large_graph_changes_the_thresholds(thresholds):
    with full_collections_postponed_if_large(LARGE_GRAPH - 1):
        assert gc.get_threshold() == thresholds
    with full_collections_postponed_if_large(LARGE_GRAPH):
        assert gc.get_threshold() != thresholds


def test_the_last_of_overlapping_users_restores_the_threshold(thresholds):
    first, second = full_collections_postponed(), full_collections_postponed()
    first.__enter__()
    postponing = gc.get_threshold()
    second.__enter__()
    first.__exit__(None, None, None)
    assert gc.get_threshold() == postponing
    second.__exit__(None, None, None)
    assert gc.get_threshold() == thresholds


def test_a_threshold_that_the_program_sets_meanwhile_stays():
    with full_collections_postponed():
        gc.set_threshold(200, 3, 4)
        chosen = gc.get_threshold()
    assert gc.get_threshold() == chosen
