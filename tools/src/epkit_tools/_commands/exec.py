"""`epkit exec`."""

import os
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from epkit_platform import programs
from epkit_tools import _arguments as shared
from epkit_tools._errors import UsageError

PASS_ARGUMENTS_ON = {"allow_interspersed_args": False, "ignore_unknown_options": True}


def execute(
    program: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT | -m MODULE | PROGRAM", help="And then its own arguments."),
    ],
    providers: shared.Providers = None,
    buckets: shared.BucketTexts = None,
    strict: shared.Strict = False,
    check: shared.Check = False,
    profile: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a trace of every session.")
    ] = None,
) -> None:
    """Run a program written for onnxruntime on epkit: a Python script, or a native program."""
    import epkit

    native = _native_file(program[0])
    if native is None and program[0] not in ("-m", "-c") and not os.path.exists(program[0]):
        kind = "option" if program[0].startswith("-") else "script"
        raise UsageError(f"there is no {kind} {program[0]!r}")
    arguments = [*program, *(word.partition("=")[2] for word in program)]
    shared.refuse_to_overwrite(profile, [*arguments, *shared.files_read(None, providers)])
    for name, options in shared.parse_providers(providers) or ():
        epkit.provider_status(name, options)  # Reports a misspelt name before the program runs.
    if providers:
        os.environ["EPKIT_PROVIDERS"] = ";".join(map(_from_any_folder, providers))
    if buckets:
        shared.session_options(buckets)  # Reports bad sizes before the program runs.
        os.environ["EPKIT_BUCKETS"] = ";".join(buckets)
    if strict:
        os.environ["EPKIT_STRICT"] = "1"
    if check:
        os.environ["EPKIT_CHECK_PROVIDERS"] = "1"
    epkit.compat.install(profile=profile)
    sys.stdout.flush()
    if native is not None:
        _become(native, program, epkit.compat.native_environment())
    # A new interpreter, since the program may need to set variables before numpy is imported.
    programs.become(sys.executable, [sys.executable, *program])


def _native_file(word: str) -> str | None:
    """Any other file is Python's to run. A name that is no file here is looked for on PATH."""
    if os.path.exists(word):
        return word if programs.is_native(word) else None
    return None if word.startswith("-") else shutil.which(word)


def _become(file: str, program: list[str], variables: dict[str, str]) -> None:
    from epkit_onnxruntime import get_c_library_path

    os.environ.update(variables)
    try:
        programs.become_native(file, program, get_c_library_path())
    except OSError as error:
        raise UsageError(f"cannot run {program[0]!r}: {error.strerror}") from None


def _from_any_folder(provider: str) -> str:
    """With a file's whole path, since the program may change its working directory."""
    name, _ = shared.parse_provider(provider)
    if not (name.endswith(".py") and os.path.isfile(path := os.path.expanduser(name))):
        return provider
    path = os.path.abspath(path)
    if "," in path or ";" in path:
        raise UsageError(f"EPKIT_PROVIDERS cannot hold the ',' or ';' in the path {path}")
    return path + provider.removeprefix(name)
