"""`epkit compile`."""

from pathlib import Path
from typing import Annotated

import typer

from epkit_tools import _arguments as shared, _terminal


def compile(
    model: shared.ModelPath,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="By default, MODEL ending in .epkit."),
    ] = None,
    providers: shared.Providers = None,
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape",
            metavar="NAME=SIZES",
            help="Fix an input's shape (x=1,3,224,224) or a dimension's size (batch=8).",
        ),
    ] = None,
    buckets: shared.BucketTexts = None,
    pins: shared.Pins = None,
    exclusions: shared.Exclusions = None,
    strict: shared.Strict = False,
    as_json: shared.AsJson = False,
) -> None:
    """Compile ahead of time, into one file that sessions open."""
    import epkit

    output = output or model.parent / f"{model.stem}.epkit"
    listed, sizes = shared.parse_providers(providers), shared.parse_sizes(shapes)
    options = shared.session_options(buckets, pins, exclusions)
    with _terminal.progress(f"Compiling {model.name}"):
        placement = epkit.compile(
            model, output, providers=listed, sess_options=options, shapes=sizes, strict=strict
        )
    size = output.stat().st_size
    if as_json:
        _terminal.print_json({"output": str(output), "size": size, "counts": placement.counts})
    else:
        nodes = ", ".join(f"{name} {count}" for name, count in placement.counts.items())
        _terminal.say(f"Wrote {output} ({_terminal.size(size)}); nodes: {nodes or 'none'}")
