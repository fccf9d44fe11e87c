"""Running the scripts of this folder."""

import json
import os
import subprocess
import sys
from pathlib import Path


def python(*arguments, status=0, **environment):
    """What a new interpreter prints. It must end with `status`, and complain of nothing."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert (done.returncode, done.stderr) == (status, ""), done.stdout + done.stderr
    return done.stdout


def check_forks(activity, count):
    within_work = int(python("-m", "tests.processes.forking", activity, count))
    assert within_work >= count // 2


def check_exit(seed, folder):
    sockets, trace = folder / "sockets", folder / "trace.json"
    python(
        *("-m", "tests.processes.exiting", seed, trace),
        status=7,
        EPKIT_DIAGNOSTICS_DIR=str(sockets),
    )
    assert "model_run" in [event["name"] for event in json.loads(trace.read_text())]
    assert list(sockets.iterdir()) == []
