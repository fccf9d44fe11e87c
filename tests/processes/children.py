"""Running the scripts of this folder."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path


def python(*arguments, status=0, chatter=None, **environment):
    """What a new interpreter prints. It must end with `status`, and complain of nothing.

    Lines of standard error with `chatter` in them are no complaints.
    """
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    complaints = [line for line in done.stderr.splitlines() if not (chatter and chatter in line)]
    assert (done.returncode, complaints) == (status, []), done.stdout + done.stderr
    return done.stdout


def check_forks(activity, count):
    within_work = int(python("-m", "tests.processes.forking", activity, count))
    assert within_work >= count // 2


def check_exit_under_runs(session, feeds, folder, chatter=None):
    """A copy of the session is busy on daemon threads while its process ends."""
    (folder / "work").write_bytes(pickle.dumps((session, feeds)))
    assert python("-m", "tests.processes.outliving", folder / "work", chatter=chatter) == "ended\n"


def check_exit(seed, folder):
    sockets, trace = folder / "sockets", folder / "trace.json"
    python(
        *("-m", "tests.processes.exiting", seed, trace),
        status=7,
        EPKIT_DIAGNOSTICS_DIR=str(sockets),
    )
    assert "model_run" in [event["name"] for event in json.loads(trace.read_text())]
    assert list(sockets.iterdir()) == []
