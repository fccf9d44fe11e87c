"""Download or export the models that are not there yet: `python -m benchmarks.prepare [NAME]`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.catalog import MODELS, Model


def prepare(model: Model) -> Path:
    """The model's file. An interrupted build leaves nothing behind."""
    if not model.path.exists():
        print(f"preparing {model.name}", file=sys.stderr)
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        module, function = model.builder.split(".")
        build = getattr(importlib.import_module(f"benchmarks.builders.{module}"), function)
        model.path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=model.path.parent) as scratch:
            built = Path(scratch, model.path.name)
            build(built, *model.arguments)
            built.replace(model.path)
    return model.path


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
