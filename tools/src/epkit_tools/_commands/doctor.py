"""`epkit doctor`."""

from __future__ import annotations

import dataclasses
import platform
from typing import TYPE_CHECKING

import typer

from epkit_tools import _arguments as shared, _terminal
from epkit_tools._errors import UsageError

if TYPE_CHECKING:
    from epkit_tools._diagnosis import Diagnosis


def doctor(providers: shared.Providers = None, as_json: shared.AsJson = False) -> None:
    """Show which providers work here, and what to do about those that do not."""
    import importlib.metadata

    from epkit_tools._diagnosis import diagnose, known_providers

    chosen = shared.parse_providers(providers)
    with _terminal.progress("Trying each provider"):
        diagnoses = [diagnose(*provider) for provider in chosen or known_providers()]
    if not diagnoses:
        raise UsageError("no provider is installed; install the `epkit` distribution")
    versions = {
        "epkit": importlib.metadata.version("epkit-core"),
        "onnx": importlib.metadata.version("onnx"),
        "numpy": importlib.metadata.version("numpy"),
        "Python": platform.python_version(),
    }
    problem = _native_problem()
    if as_json:
        listed = [dataclasses.asdict(diagnosis) for diagnosis in diagnoses]
        c_api = {"works": problem is None, "cause": problem}
        _terminal.print_json({"versions": versions, "providers": listed, "c_api": c_api})
    else:
        words = ", ".join(f"{name} {version}" for name, version in versions.items())
        _terminal.say(f"{words}, {platform.system()} {platform.machine()}")
        _terminal.say()
        _show(diagnoses)
        if problem is not None:
            _terminal.say()
            _terminal.say(("Programs in C, C++ and Node", "bold"), f": {problem}")

    # Missing hardware counts as a failure only if the user asked for that provider.
    if any(d.is_broken or (chosen and not d.device) for d in diagnoses):
        raise typer.Exit(1)


def _native_problem() -> str | None:
    import epkit

    try:
        epkit.compat.native_environment()
    except epkit.errors.InvalidOption as error:
        return str(error)
    return None


def _show(diagnoses: list[Diagnosis]) -> None:
    _terminal.table(
        ["provider", "installed", "loads", "device", "computes"],
        (
            [
                diagnosis.name,
                diagnosis.package or _answer(diagnosis.installed),
                _answer(diagnosis.loads),
                diagnosis.device or _answer(False if diagnosis.loads else None),
                _answer(diagnosis.computes),
            ]
            for diagnosis in diagnoses
        ),
    )
    for diagnosis in diagnoses:
        if diagnosis.cause:
            _terminal.say()
            _terminal.say((diagnosis.name, "bold"), f": {diagnosis.cause}")
            _terminal.say(f"  Remedy: {diagnosis.remedy}")


def _answer(value: bool | None) -> _terminal.Styled:
    return {True: ("yes", "green"), False: ("no", "red"), None: ("-", "dim")}[value]
