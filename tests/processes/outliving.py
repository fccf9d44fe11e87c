"""Ends while daemon threads run a pickled session: `python -m tests.processes.outliving FILE`."""

import os
import pickle
import sys
import threading
import time
from pathlib import Path

from tests.processes.exiting import keep


class Lingering:
    """Keeps the interpreter half shut down until every thread has asked for the GIL."""

    def __init__(self):
        self.held = threading.Lock()
        self.held.acquire()

    def __del__(self, write=os.write):
        self.held.acquire(timeout=0.5)  # On Windows, `time.sleep` no longer works by now.
        write(1, b"ended\n")


if __name__ == "__main__":
    session, feeds = pickle.loads(Path(sys.argv[1]).read_bytes())
    session.run(None, feeds)
    for _ in range(4):
        keep(lambda: session.run(None, feeds))
    time.sleep(0.1)
    sys.modules["lingering"] = Lingering()  # Python empties this once it stops other threads.
