import sys

import pytest

from tests.processes.children import check_exit


@pytest.mark.skipif(sys.platform != "linux", reason="it needs the attach channel")
def test_a_process_ends_cleanly_while_daemon_threads_use_its_sessions(tmp_path):
    check_exit(0, tmp_path)
