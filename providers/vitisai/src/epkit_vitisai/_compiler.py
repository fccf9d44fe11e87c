"""Getting an export compiled: by AMD's compiler now, or by the user beforehand."""

from __future__ import annotations

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from epkit.sdk import CompileError
from epkit_toolkit import whole_file
from epkit_vitisai._messages import logger
from epkit_vitisai._targets import Target

_LINES_QUOTED = 5


def write_compiler_inputs(
    folder: Path, name: str, xmodel: bytes, target: Target
) -> tuple[Path, Path]:
    model, architecture = folder / f"{name}.xmodel", folder / "arch.json"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with whole_file(model) as file:
            file.write(xmodel)
        with whole_file(architecture) as file:
            file.write(json.dumps({"fingerprint": hex(target.fingerprint)}).encode())
    except OSError as error:
        raise CompileError(f"the export cannot be written: {error}") from error
    return model, architecture


def run_compiler(compiler: str, name: str, xmodel: bytes, target: Target) -> bytes:
    program = shutil.which(compiler)
    if program is None:
        raise CompileError(
            f"AMD's compiler {compiler!r} was not found; it comes in the Vitis AI containers. "
            "Give its path as the option `compiler`, or a file that it compiled as `xmodel`"
        )
    with tempfile.TemporaryDirectory(prefix="epkit-vitisai-") as scratch:
        model, architecture = write_compiler_inputs(Path(scratch), name, xmodel, target)
        folder = Path(scratch, "compiled")
        folder.mkdir()
        try:
            process = subprocess.run(
                [program, "-x", model, "-a", architecture, "-o", folder, "-n", name],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            raise CompileError(f"{program} cannot be started: {error}") from error
        output = process.stdout.decode(errors="replace").strip()
        logger.debug("%s said:\n%s", program, output)
        result = folder / model.name
        if process.returncode != 0 or not result.is_file():
            ending = "\n".join(output.splitlines()[-_LINES_QUOTED:])
            raise CompileError(
                f"{program} made no model (exit status {process.returncode}): {ending}"
            )
        return result.read_bytes()


def read_precompiled(path: Path, name: str) -> bytes:
    try:
        return (path / f"{name}.xmodel" if path.is_dir() else path).read_bytes()
    except OSError as error:
        raise CompileError(f"the precompiled xmodel cannot be read: {error}") from error
