"""Check and time epkit on this machine's GPU. It needs no network, and leaves Python as it is.

Each stage has a time limit and a log. The stages that are named run, or else all of them.
"""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO, TypeAlias

_HERE = Path(__file__).absolute().parent
_SOURCE, _SITE = _HERE / "source", _HERE / "site"
_TESTS = "providers/cuda/tests"
_PYTHON = sys.executable
_JOBS = str(min(8, len(os.sched_getaffinity(0))))

Command: TypeAlias = list[str]


def _stages(rehearse: bool) -> dict[str, list[Command]]:
    """A rehearsal has the stand-in driver, which is slow, so it does a sample of each stage."""

    def on_the_driver(*arguments: str) -> Command:
        return [_PYTHON, f"{_TESTS}/cuda_driver.py", _PYTHON, "-m", *arguments]

    def tests(*names: str) -> Command:
        files = (f"{_TESTS}/test_{name}.py" for name in names)
        return [_PYTHON, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *files]

    def sanitized(tool: str, *names: str) -> Command:
        return ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", *tests(*names)]

    def gpu_benchmark(*scenarios: str) -> Command:
        return on_the_driver("benchmarks.gpu", *rehearsal, "--scenarios", *scenarios)

    rehearsal = ["--rehearse"] if rehearse else []
    # That file needs a disassembler, and no GPU.
    all_tests = [*tests(), _TESTS, f"--ignore={_TESTS}/test_machine_code.py"]
    parallel = ["--numprocesses", _JOBS]
    kit_sample = ["--op", "Add,MatMul,Softmax", "--suite", "node"] if rehearse else []
    return {
        "doctor": [
            *([] if rehearse else [["nvidia-smi"]]),
            on_the_driver("epkit", "doctor", "-p", "cuda", "-p", "cpu"),
            on_the_driver("epkit", "demo", "-p", "cuda"),
        ],
        "tests": [
            [*all_tests, "--collect-only", "-q"],
            [*tests("runtime", "decompositions"), *parallel],
        ]
        if rehearse
        else [[*all_tests, *parallel]],
        # It needs a real driver. Races are sought where kernels share memory within a block.
        "sanitizer": []
        if rehearse
        else [
            sanitized("memcheck", "models", "products", "attention", "operators"),
            sanitized("racecheck", "attention"),
        ],
        "kit": [on_the_driver("epkit", "test", "cuda", "--jobs", _JOBS, *kit_sample)],
        "benchmark": [gpu_benchmark("fixed")],
        "sequences": [gpu_benchmark("lengths", "decoding")],
        "cpu-scaling": [[_PYTHON, "-m", "benchmarks.gpu.host_scaling", *rehearsal]],
    }


def _install() -> None:
    """Into a folder that comes first on the path, since the machine's own onnx may be too old."""
    wheels = sorted(_HERE.glob("wheels/*.whl"))
    stamp = _SITE / ".installed"
    if stamp.exists() and stamp.stat().st_mtime > max(wheel.stat().st_mtime for wheel in wheels):
        return
    shutil.rmtree(_SITE, ignore_errors=True)
    offline = ["--quiet", "--no-index", "--no-deps", "--disable-pip-version-check"]
    command = [_PYTHON, "-m", "pip", "install", *offline, "--target", _SITE, *wheels]
    if subprocess.call(list(map(str, command))) != 0:
        sys.exit("The wheels cannot be installed. Is the bundle for this Python (GPU_PYTHON)?")
    stamp.touch()


def _environment(rehearse: bool) -> dict[str, str]:
    return os.environ | {
        "EPKIT_TEST_DRIVER": "stand-in" if rehearse else "real",
        "HF_HUB_OFFLINE": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        "PATH": os.pathsep.join([str(_SITE / "bin"), os.environ["PATH"], "/usr/local/cuda/bin"]),
        "PYTHONPATH": str(_SITE),
        "PYTHONUNBUFFERED": "1",
    }


def _run(command: Command, environment: dict[str, str], seconds: float, log: TextIO) -> str | None:
    """Its output goes to the log and to ours. Gives what went wrong, if anything did."""
    print(f"$ {shlex.join(command)}", file=log, flush=True)
    try:
        process = subprocess.Popen(
            command,
            cwd=_SOURCE,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            process_group=0,
        )
    except OSError as error:
        return f"{command[0]} cannot be started: {error.strerror}"

    def kill() -> None:
        os.killpg(process.pid, signal.SIGKILL)

    started, timer = time.monotonic(), threading.Timer(seconds, kill)
    timer.start()
    try:
        for line in process.stdout or ():
            for stream in (log, sys.stdout):
                print(line, end="", file=stream, flush=True)
    except KeyboardInterrupt:
        kill()
        raise
    finally:
        timer.cancel()
    if process.wait() == 0:
        return None
    is_late = time.monotonic() - started >= seconds
    return "ran out of time" if is_late else f"failed with status {process.returncode}"


def _run_stage(name: str, commands: Sequence[Command], options: argparse.Namespace) -> str | None:
    environment, deadline = _environment(options.rehearse), time.monotonic() + options.limit
    with open(options.logs / f"{name}.log", "w", encoding="utf-8") as log:
        problems = [
            _run([*command, *options.extra], environment, deadline - time.monotonic(), log)
            for command in commands
        ]
    return next(filter(None, problems), None)


def _parse() -> argparse.Namespace:
    names = list(_stages(rehearse=False))
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"among: {', '.join(names)}")
    add("--logs", type=Path, default=_HERE / "logs", metavar="FOLDER")
    add("--limit", type=float, default=540, metavar="SECONDS", help="of each stage")
    add("--extra", type=shlex.split, default=[], metavar="TEXT", help="added to each command")
    add("--rehearse", action="store_true", help="without a GPU, on the stand-in driver")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(names):
        parser.error(f"there is no stage {min(unknown)!r}; there are {', '.join(names)}")
    options.stages = options.stages or names
    return options


def main() -> int:
    options = _parse()
    _install()
    options.logs.mkdir(parents=True, exist_ok=True)
    stages, summary, has_failed = _stages(options.rehearse), [], False
    for name in options.stages:
        print(f"\n=== {name}", flush=True)
        started = time.monotonic()
        problem = _run_stage(name, stages[name], options)
        outcome = problem or ("passed" if stages[name] else "skipped: it needs a real GPU")
        summary.append(f"{name:12} {time.monotonic() - started:4.0f} s  {outcome}")
        has_failed |= problem is not None
    print("", *summary, f"The logs are in {options.logs}.", sep="\n")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
