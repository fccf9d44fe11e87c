"""Download or export the models that are not there yet: `python -m benchmarks.prepare [NAME]`."""

from __future__ import annotations

import argparse
import os
import pkgutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.catalog import MODELS, Model


def prepare(model: Model) -> Path:
    """The model's file."""
    return build_if_missing(model.path, f"benchmarks.builders.{model.builder}", model.arguments)


def build_if_missing(path: Path, builder: str, arguments: Sequence[str]) -> Path:
    """Have the function of that full name write a file or a folder, unless `path` exists.

    An interrupted build leaves nothing behind.
    """
    if not path.exists():
        print(f"preparing {path.stem}", file=sys.stderr)
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        build = pkgutil.resolve_name(builder)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            built = Path(scratch, path.name)
            build(built, *arguments)
            built.replace(path)
    return path


def model_named(name: str) -> Model:
    if name not in MODELS:
        raise argparse.ArgumentTypeError(f"no model {name!r}; there are {', '.join(MODELS)}")
    return MODELS[name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=model_named, help="all of them by default")
    for model in parser.parse_args().models or MODELS.values():
        prepare(model)


if __name__ == "__main__":
    main()
