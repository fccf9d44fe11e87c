"""`epkit exec`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from epkit_tools import _arguments as shared
from epkit_tools._errors import UsageError
from epkit_tools._program import start_anew

PASS_ARGUMENTS_ON = {"allow_interspersed_args": False, "ignore_unknown_options": True}


def execute(
    program: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT | -m MODULE", help="And then the program's own arguments."),
    ],
    providers: shared.Providers = None,
    strict: shared.Strict = False,
    profile: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a trace of every session.")
    ] = None,
) -> None:
    """Run a Python program in which `import onnxruntime` gives epkit."""
    import epkit

    if program[0] not in ("-m", "-c") and not os.path.exists(program[0]):
        kind = "option" if program[0].startswith("-") else "script"
        raise UsageError(f"there is no {kind} {program[0]!r}")
    arguments = [*program, *(word.partition("=")[2] for word in program)]
    shared.refuse_to_overwrite(profile, [*arguments, *shared.files_read(None, providers)])
    for name, options in shared.parse_providers(providers) or ():
        epkit.provider_status(name, options)  # A misspelling should not wait for the first session.
    if providers:
        os.environ["EPKIT_PROVIDERS"] = ";".join(providers)
    if strict:
        os.environ["EPKIT_STRICT"] = "1"
    epkit.compat.install(profile=profile)
    sys.stdout.flush()
    start_anew(program)  # The program may want its say before numpy, for one, is imported.
