"""Becoming `python SCRIPT` or `python -m MODULE`, without the time of another start."""

from __future__ import annotations

import builtins
import os
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType, TracebackType

TYPE_CHECKING = False  # Importing `typing` would take a third of what is saved.
if TYPE_CHECKING:
    from typing import NoReturn


def become(program: list[str]) -> NoReturn:
    """Run what follows `python` on a command line. Little may have been imported so far."""
    word = program[0]
    arguments: list[object]
    if word == "-m" and len(program) > 1:
        import runpy

        _new_main(program, argv=["-m", *program[2:]], folder=os.getcwd())
        # What the interpreter itself calls. `run_module` takes `__main__` away again afterwards.
        start, arguments = vars(runpy)["_run_module_as_main"], [program[1]]
    elif not word.startswith("-") and (code := _compile_script(word)) is not None:
        main = _new_main(program, argv=program, folder=os.path.dirname(os.path.realpath(word)))
        loader = SourceFileLoader("__main__", code.co_filename)
        vars(main).update(__file__=code.co_filename, __cached__=None, __loader__=loader)
        start, arguments = exec, [code, vars(main)]
    else:
        start_anew(program)
    try:
        start(*arguments)
    except SystemExit:
        raise
    except BaseException as error:
        _report_only(error.__traceback__ and error.__traceback__.tb_next)
        raise
    sys.exit()


def start_anew(program: list[str]) -> NoReturn:
    os.execv(sys.executable, [sys.executable, *program])


def _compile_script(path: str) -> CodeType | None:
    """`None` for a folder, a pipe, an archive or a faulty script, which Python knows best."""
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            return compile(file.read(), os.path.join(os.getcwd(), path), "exec", dont_inherit=True)
    except Exception:
        return None


def _new_main(program: list[str], *, argv: list[str], folder: str) -> ModuleType:
    sys.argv[:] = argv
    sys.orig_argv[:] = [sys.executable, *program]
    if not sys.flags.safe_path:
        sys.path[0] = folder
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    return main


def _report_only(frames: TracebackType | None) -> None:
    """Keep the launcher's own frames out of the traceback that is about to be printed."""
    report = sys.excepthook

    def trimming(kind: type[BaseException], error: BaseException, _: object) -> None:
        sys.excepthook = report
        report(kind, error.with_traceback(frames), frames)

    sys.excepthook = trimming
