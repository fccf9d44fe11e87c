"""The `epkit` command."""

from __future__ import annotations

import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from epkit.errors import Error
from epkit_platform import programs
from epkit_tools import _terminal
from epkit_tools._commands.bench import bench
from epkit_tools._commands.cache import cache
from epkit_tools._commands.compile import compile
from epkit_tools._commands.demo import demo
from epkit_tools._commands.doctor import doctor
from epkit_tools._commands.exec import PASS_ARGUMENTS_ON, execute
from epkit_tools._commands.explain import explain
from epkit_tools._commands.new import new
from epkit_tools._commands.profile import profile
from epkit_tools._commands.ps import ps
from epkit_tools._commands.run import run
from epkit_tools._commands.test import test
from epkit_tools._commands.trace import trace
from epkit_tools._commands.verify import verify

__all__ = ["main"]

_COMMANDS = (
    demo,
    doctor,
    run,
    explain,
    bench,
    profile,
    verify,
    compile,
    cache,
    ps,
    trace,
    new,
    test,
)

_app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for _command in _COMMANDS:
    _app.command()(_command)
_app.command("exec", context_settings=PASS_ARGUMENTS_ON)(execute)


@_app.callback(invoke_without_command=True)
def _epkit(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Run, inspect and extend ONNX inference."""
    if version:
        import epkit

        print(f"epkit {epkit.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and give its exit status. A user's error is one line, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names may not fit the locale's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _terminal.warn(str(message))
            status = _app(arguments, prog_name="epkit", standalone_mode=False)
        sys.stdout.flush()
    except typer.TyperException as error:
        _terminal.error(error.format_message())
        return 2
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except (Error, OSError, MemoryError) as error:
        if isinstance(error, OSError) and programs.is_closed_pipe(error):
            # Without this, Python would fail again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        else:
            _terminal.error(_describe(error))
        return 1
    return status if isinstance(status, int) else 0


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__
