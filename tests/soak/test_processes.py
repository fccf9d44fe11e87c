"""The forks and exits of `tests/processes`, often enough to meet their rarer interleavings."""

import pytest

from tests.processes.children import check_exit, check_forks


@pytest.mark.parametrize("activity", ["running", "profiling", "switching"])
def test_many_forks(activity):
    check_forks(activity, 200)


@pytest.mark.parametrize("seed", range(1, 31))
def test_many_exits(seed, tmp_path):
    check_exit(seed, tmp_path)
