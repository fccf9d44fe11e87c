"""The package that `epkit new` writes: the templates of `common`, and of `python` or `native`."""

from __future__ import annotations

import importlib.util
import re
import shutil
import string
from pathlib import Path

from epkit_platform import can_name_file
from epkit_toolkit import get_include
from epkit_tools._diagnosis import known_providers
from epkit_tools._errors import UsageError

_TEMPLATES = Path(__file__).parent


class _Template(string.Template):
    delimiter = "%"


def write_package(name: str, folder: Path, *, native: bool) -> list[Path]:
    """Create `folder`, which must not exist. Gives the files written."""
    module = f"epkit_{name.replace('-', '_')}"
    _check(name, module)
    if folder.exists() or folder.is_symlink():
        raise UsageError(f"{folder} already exists")
    folder.mkdir()
    written = []
    try:
        for source in (_TEMPLATES / "common", _TEMPLATES / ("native" if native else "python")):
            for template in source.rglob("*.template"):
                relative = str(template.relative_to(source).with_suffix(""))
                path = folder / relative.replace("MODULE", module)
                path.parent.mkdir(parents=True, exist_ok=True)
                text = _Template(template.read_text("utf-8")).substitute(name=name, module=module)
                path.write_text(text, "utf-8")
                written.append(path)
        if native:
            written += _copy_headers(folder / "native")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return sorted(written)


def _copy_headers(folder: Path) -> list[Path]:
    """The package gets its own copy, since pip builds it in an environment that has no epkit."""
    (folder / "epkit").mkdir()
    headers = Path(get_include(), "epkit").glob("*.h")
    return [shutil.copyfile(header, folder / "epkit" / header.name) for header in headers]


def _check(name: str, module: str) -> None:
    if len(name) > 64 or not re.fullmatch(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*", name):
        raise UsageError(
            f"{name!r} cannot name a provider: use up to 64 lower-case letters and digits, "
            "starting with a letter, with single '-' or '_' between them"
        )
    if not can_name_file(name):
        raise UsageError(f"{name!r} cannot name a folder on this system")
    if name.endswith("executionprovider"):
        raise UsageError("leave out 'executionprovider': epkit adds it to make the long name")
    if name == "core" or name in dict(known_providers()) or importlib.util.find_spec(module):
        raise UsageError(f"the name {name!r} is taken by a package that is installed")
