"""Ends while daemon threads run a pickled session: `python -m tests.processes.outliving FILE`."""

import os
import pickle
import sys
import time
from pathlib import Path

from tests.processes.exiting import keep


class Lingering:
    """Keeps the interpreter half shut down until every thread has asked for the GIL."""

    def __del__(self, sleep=time.sleep, write=os.write):
        sleep(0.5)
        write(1, b"ended\n")


if __name__ == "__main__":
    session, feeds = pickle.loads(Path(sys.argv[1]).read_bytes())
    session.run(None, feeds)
    for _ in range(4):
        keep(lambda: session.run(None, feeds))
    time.sleep(0.1)
    sys.modules["lingering"] = Lingering()  # Python empties this once it stops other threads.
