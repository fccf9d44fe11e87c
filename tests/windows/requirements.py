"""Prints what the given projects need from others on Windows x64, one requirement a line.

pip can fetch wheels for another system, but it evaluates markers for its own.
"""

import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

WINDOWS = {
    "os_name": "nt",
    "platform_machine": "AMD64",
    "platform_system": "Windows",
    "sys_platform": "win32",
}


def requirements_of(argument):
    folder, _, extra = argument.removesuffix("]").partition("[")
    project = tomllib.loads(Path(folder, "pyproject.toml").read_text("utf-8"))["project"]
    lines = project["dependencies"] + (project["optional-dependencies"][extra] if extra else [])
    for requirement in map(Requirement, lines):
        is_needed = requirement.marker is None or requirement.marker.evaluate(WINDOWS)
        if is_needed and not requirement.name.startswith("epkit-"):
            yield f"{requirement.name}{requirement.specifier}"


if __name__ == "__main__":
    print(*sorted({line for each in sys.argv[1:] for line in requirements_of(each)}), sep="\n")
