"""Build the language models that are not there yet: `python -m benchmarks.llm.models NAME...`."""

from __future__ import annotations

import argparse
from pathlib import Path

from benchmarks.catalog import model_folder
from benchmarks.prepare import build_if_missing

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRECISIONS = ("fp32", "int4")
FAMILIES = (
    "llama",
    "gemma2",
    "gemma3",
    "qwen3",
    "phi3",
    "phi3-longrope",
    "lfm2",
    "lfm2-moe",
    "qwen3.5",
    "qwen3.5-moe",
    "gpt-oss",
)

# For each model, a function under `benchmarks.llm.builders`, and its arguments after the folder.
_TINY = {
    f"tiny-{family}-{precision}": ("tiny.random_model", family, precision)
    for family in FAMILIES
    for precision in PRECISIONS
}
_BUILDERS: dict[str, tuple[str, ...]] = {
    "smollm2-int4": ("exports.with_genai", CHECKPOINT, "int4"),
    "smollm2-fp32": ("exports.with_genai", CHECKPOINT, "fp32"),
    "smollm2-optimum": ("exports.with_optimum", CHECKPOINT),
    "smollm2-q4_0": ("llama_cpp.quantized", CHECKPOINT),
    **_TINY,
}


def folder_of(name: str) -> Path:
    return model_folder() / "llm" / name


def prepare(name: str) -> Path:
    """The model's folder."""
    builder, *arguments = _BUILDERS[name]
    return build_if_missing(folder_of(name), f"benchmarks.llm.builders.{builder}", arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="+", choices=[*_BUILDERS, "tiny"], help="or all `tiny` ones"
    )
    for choice in parser.parse_args().models:
        for name in _TINY if choice == "tiny" else [choice]:
            prepare(name)


if __name__ == "__main__":
    main()
