"""Streams of bytes between two processes of one user. A listener is found by a file's path."""

import sys

if sys.platform == "win32":
    from epkit_platform.channels._windows import *  # noqa: F403
else:
    from epkit_platform.channels._posix import *  # noqa: F403
