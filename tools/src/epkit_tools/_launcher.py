"""Where the `epkit` command starts.

Importing the command line and epkit takes as long as a short-lived program does, and `exec` throws
all of it away. So an `exec` with nothing to check or to prepare runs its program from here.
"""

import os
import sys
from importlib.machinery import PathFinder

from epkit_tools._program import become


def main() -> int:
    if sys.argv[1:2] == ["exec"]:
        _exec_if_plain(sys.argv[2:])
    from epkit_tools import cli

    return cli.main()


def _exec_if_plain(arguments: list[str]) -> None:
    strict = arguments[:1] == ["--strict"]
    program = arguments[1:] if strict else arguments
    stand_in = _stand_in_folder()
    if stand_in is None or not program or not _is_program(program[0]):
        return
    if strict:
        os.environ["EPKIT_STRICT"] = "1"
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = stand_in + os.pathsep + inherited if inherited else stand_in
    sys.path.insert(0 if sys.flags.safe_path else 1, stand_in)
    become(program)


def _is_program(word: str) -> bool:
    return word in ("-m", "-c") if word.startswith("-") else os.path.exists(word)


def _stand_in_folder() -> str | None:
    """What `epkit.compat.install` puts on the path, found without importing epkit."""
    package = PathFinder.find_spec("epkit_onnxruntime")
    if package is None or package.origin is None:
        return None
    folder = os.path.join(os.path.dirname(os.path.abspath(package.origin)), "on-path")
    return folder if os.path.isdir(folder) else None
