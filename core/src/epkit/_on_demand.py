"""Names of a package that are imported when first used, so that it starts sooner."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def on_demand(
    namespace: dict[str, Any], parts: Mapping[str, Sequence[str]]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """`__getattr__` and `__dir__` for a package, given its globals and each submodule's names."""
    package = namespace["__name__"]
    homes = {name: f"{package}.{part}" for part, names in parts.items() for name in names}

    def find(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = getattr(importlib.import_module(homes[name]), name)
        return namespace[name]

    return find, lambda: sorted({*namespace, *homes})
