"""Running the programs that build wheels."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run(*command: object, cwd: Path | None = None) -> None:
    """Shows the command's output only if it fails, and then ends the program."""
    words = [str(word) for word in command]
    if not shutil.which(words[0]):
        sys.exit(f"Building wheels needs {words[0]}.")
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=cwd)
    if done.returncode:
        sys.exit(f"{done.stdout.decode(errors='replace')}\nThis failed: {shlex.join(words)}")


def python(module: str, *arguments: object, cwd: Path | None = None) -> None:
    run(sys.executable, "-m", module, *arguments, cwd=cwd)


def pip(*arguments: object) -> None:
    python("pip", *arguments)


def from_conda_forge(prefix: Path, *arguments: str) -> Path:
    """Installs packages into `prefix`, unless that has been done."""
    if not (prefix / ".ready").exists():
        run("micromamba", "create", "-y", "-q", "-p", prefix, "-c", "conda-forge", *arguments)
        (prefix / ".ready").touch()
    return prefix
