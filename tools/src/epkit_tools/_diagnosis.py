"""Checks whether a provider is installed, loads, has a device, and computes correctly."""

from __future__ import annotations

import dataclasses
import importlib.metadata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import epkit
from epkit_tools._errors import UsageError
from epkit_tools._process import WorkerDied, WorkerProcess, conversation
from epkit_tools.conformance._examiner import Examiner, device_title
from epkit_tools.conformance._generated_cases import generated_cases
from epkit_tools.conformance._node_cases import node_cases
from epkit_tools.conformance._results import NotPassed, Outcome

_TIMEOUT = 120.0
_REPAIR = "reinstall it and its vendor libraries, or report this to its authors"


@dataclass(frozen=True)
class Diagnosis:
    """The result of each check, or `None` for one that was not reached."""

    name: str
    installed: bool = True
    package: str | None = None
    loads: bool | None = None
    device: str | None = None
    computes: bool | None = None
    cause: str | None = None
    remedy: str | None = None

    @property
    def is_broken(self) -> bool:
        return self.loads is False or self.computes is False


def known_providers() -> list[tuple[str, dict[str, str]]]:
    """Read from metadata, since importing a broken provider could end this process."""
    points = importlib.metadata.entry_points()
    groups = (points.select(group=group) for group in ("epkit.providers", "epkit.extras"))
    return [(name, {}) for name in sorted({point.name.lower() for g in groups for point in g})]


def diagnose(name: str, options: Mapping[str, str]) -> Diagnosis:
    """Try the provider in a process of its own."""
    diagnosis = Diagnosis(name)
    worker = WorkerProcess(__name__)
    try:
        while reply := worker.ask({"name": name, "options": options}, _TIMEOUT):
            if "error" in reply:
                raise UsageError(reply["error"])
            diagnosis = Diagnosis(**reply)
    except WorkerDied as death:
        failed = (
            replace(diagnosis, computes=False) if diagnosis.device else Diagnosis(name, loads=False)
        )
        return replace(failed, cause=str(death), remedy=_REPAIR)
    finally:
        worker.stop(timeout=5)
    return diagnosis


def _steps(name: str, options: Mapping[str, str]) -> Iterator[Diagnosis]:
    status = epkit.provider_status(name, options)
    diagnosis = Diagnosis(
        status.name,
        status.installed,
        package=status.distribution and f"{status.distribution} {status.version}",
        loads=status.loads if status.installed else None,
    )
    if status.unavailable:
        yield replace(diagnosis, cause=status.unavailable.cause, remedy=status.unavailable.remedy)
    elif status.device:
        diagnosis = replace(diagnosis, device=device_title(status.device))
        yield diagnosis
        yield _compute(diagnosis, options)


def _compute(diagnosis: Diagnosis, options: Mapping[str, str]) -> Diagnosis:
    """Judge by the first conformance case that the provider claims."""
    examiner = Examiner(diagnosis.name, options)
    for collect in (generated_cases, node_cases):
        for case in sorted(collect(), key=lambda case: case.operator not in ("MatMul", "Conv")):
            try:
                examiner.examine(case)
            except NotPassed as failure:
                if failure.outcome is Outcome.DECLINED:
                    continue
                cause = f"{case.name}: {failure.detail}"
                return replace(diagnosis, computes=False, cause=cause, remedy=_REPAIR)
            return replace(diagnosis, computes=True)
    cause = "it claims none of the conformance kit's cases, so nothing was computed"
    return replace(diagnosis, cause=cause, remedy="try it on your model with `epkit verify`")


def _serve() -> None:
    """Run one more check for each request, so that a crash shows which check caused it."""
    with conversation() as (requests, reply):
        try:
            for diagnosis in _steps(**next(requests)):
                reply(dataclasses.asdict(diagnosis))
                next(requests)
        except epkit.Error as error:
            reply({"error": str(error)})
        else:
            reply(None)


if __name__ == "__main__":
    _serve()
