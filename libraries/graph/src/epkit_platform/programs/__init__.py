"""Starting other programs, choosing their libraries, and saying how they ended."""

import sys

if sys.platform == "win32":
    from epkit_platform.programs._windows import *  # noqa: F403
else:
    from epkit_platform.programs._posix import *  # noqa: F403
