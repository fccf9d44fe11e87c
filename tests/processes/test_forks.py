import sys

import pytest

from epkit_cpu import _native
from tests.processes.children import check_forks, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs fork and /proc")


@pytest.mark.parametrize("activity", ["running", "profiling", "switching"])
def test_a_fork_in_the_middle_of_other_threads_work_harms_neither_side(activity):
    check_forks(activity, 20)


WITH_ALL_OUR_THREADS = """
import os, threading, warnings
os.environ["OPENBLAS_NUM_THREADS"] = "1"
import epkit
from tests.processes.forking import MODEL, check_run

def warnings_of_a_fork():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if (pid := os.fork()) == 0:
            os._exit(0)
    os.waitpid(pid, 0)
    return len(caught)

session = epkit.InferenceSession(MODEL, providers=["cpu"])
warned = 0
with session.profile():
    for _ in range(200):
        check_run(session)
        assert {"epkit-channel", "epkit-profile"} < {each.name for each in threading.enumerate()}
        assert len(os.listdir("/proc/self/task")) > threading.active_count(), "the pool is idle"
        warned += warnings_of_a_fork()
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    print(warned, warnings_of_a_fork())
"""


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python warns from 3.12 on")
@pytest.mark.skipif(_native.pool_size() < 2, reason="the pool has no workers")
def test_python_warns_of_a_fork_for_the_users_threads_and_not_for_ours():
    assert python("-c", WITH_ALL_OUR_THREADS).split() == ["0", "1"]
