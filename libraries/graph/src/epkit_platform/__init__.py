"""All that differs between operating systems, for epkit's own Python. Providers use the toolkit.

This module has paths, files, folders, processors and forks. `programs` starts other programs, and
`channels` connects two processes of one user. Each has a `_posix` module, whose docstrings are the
contract, and a `_windows` module with the same names. Nothing here imports the rest of epkit.
"""

import sys

if sys.platform == "win32":
    from epkit_platform._windows import *  # noqa: F403
else:
    from epkit_platform._posix import *  # noqa: F403
