"""Where the `epkit` command starts.

`epkit exec` replaces this process with a new Python. Importing the command line and epkit first
would take as long as many programs run. So when there are no providers to check and no profile to
prepare, the program is started from here.
"""

import os
import sys

from epkit_platform import programs


def main() -> int:
    if sys.argv[1:2] == ["exec"]:
        _exec_if_plain(sys.argv[2:])
    from epkit_tools import cli

    return cli.main()


def _exec_if_plain(arguments: list[str]) -> None:
    strict = arguments[:1] == ["--strict"]
    program = arguments[1:] if strict else arguments
    stand_in = _stand_in_folder()
    if stand_in is None or not program or not _is_python_program(program[0]):
        return
    if strict:
        os.environ["EPKIT_STRICT"] = "1"
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = stand_in + os.pathsep + inherited if inherited else stand_in
    programs.become(sys.executable, [sys.executable, *_interpreter_options(), *program])


def _interpreter_options() -> list[str]:
    """The options that this Python was started with, such as `-u` or `-X dev`, to pass them on."""
    if sys.flags.ignore_environment:  # `-E` and `-I` would hide the stand-in on PYTHONPATH.
        return []
    options = sys.orig_argv[1 : -len(sys.argv)]
    if options and sys.modules["__main__"].__spec__ is not None:
        options[-1] = options[-1].removesuffix("m")  # The `-m` or `-um` before our module's name.
    return [option for option in options if option != "-"]


def _is_python_program(word: str) -> bool:
    if word.startswith("-"):
        return word in ("-m", "-c")
    return os.path.exists(word) and not programs.is_native(word)


def _stand_in_folder() -> str | None:
    """The folder that `epkit.compat.install` puts on the path, found without importing epkit."""
    folders = (os.path.abspath(f"{entry or '.'}/epkit_onnxruntime/on-path") for entry in sys.path)
    return next(filter(os.path.isdir, folders), None)
