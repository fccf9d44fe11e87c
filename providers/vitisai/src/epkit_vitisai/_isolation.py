"""AMD's libraries abort the process on errors, so risky calls are tried in a child process."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from epkit.sdk import reraise_interruption
from epkit_vitisai import _native
from epkit_vitisai._messages import logger

_TIME_LIMIT_S = 120
_FATAL = re.compile(r"^F\d+ [^\]]*\] (.*)", re.MULTILINE)


class ChildFailed(Exception):
    """The call failed, for the reason that the message gives."""


def in_child(command: str, *arguments: object, data: bytes = b"") -> Any:
    """What the function named `command` in `_child.py` answers, with `data` as its input."""
    script = str(Path(__file__).with_name("_child.py"))
    line = [sys.executable, "-I", "-S", script, _native.__file__, command, *map(str, arguments)]
    try:
        child = subprocess.run(line, input=data, capture_output=True, timeout=_TIME_LIMIT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        reraise_interruption()
        raise ChildFailed(f"a helper process gave no answer: {error}") from error
    if child.returncode == 0:
        return json.loads(child.stdout.splitlines()[-1])
    output = child.stderr.decode(errors="replace").strip()
    logger.debug("the helper process for %r failed:\n%s", command, output)
    if fatal := _FATAL.search(output):
        raise ChildFailed(fatal[1].strip())
    if child.returncode < 0:
        raise ChildFailed(f"AMD's libraries crashed with signal {-child.returncode}")
    raise ChildFailed(output.rpartition("\n")[2])
