"""`epkit run`."""

from pathlib import Path
from typing import Annotated

import typer

from epkit_tools import _arguments as shared, _terminal


def run(
    model: shared.ModelPath,
    providers: shared.Providers = None,
    archive: shared.FeedArchive = None,
    files: shared.FeedFiles = None,
    shapes: shared.Shapes = None,
    buckets: shared.BucketTexts = None,
    pins: shared.Pins = None,
    exclusions: shared.Exclusions = None,
    fetch: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Compute this output alone. Repeatable."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.npz", help="Save the outputs.")
    ] = None,
    threads: shared.Threads = 0,
    strict: shared.Strict = False,
    check: shared.Check = False,
    as_json: shared.AsJson = False,
) -> None:
    """Run a model once and show its outputs."""
    from epkit_tools import _outputs
    from epkit_tools._feeds import gather_feeds

    shared.refuse_to_overwrite(output, shared.files_read(model, providers, archive, files))
    options = shared.session_options(buckets, pins, exclusions)
    options.check_providers = check
    with shared.open_session(model, providers, options, strict=strict, threads=threads) as session:
        feeds = gather_feeds(session, archive, files, shapes)
        names = fetch or [arg.name for arg in session.get_outputs()]
        with _terminal.progress("Running"):
            results = dict(zip(names, session.run(names, feeds), strict=True))
            if check:  # Only a second run shows whether outputs are reused.
                session.run(names, feeds)
        served = shared.served_by(session)

    if output:
        _outputs.save(output, results)
    if as_json:
        described = {name: _outputs.as_json(value) for name, value in results.items()}
        _terminal.print_json({"providers": served, "outputs": described})
        return
    _terminal.table(
        ["output", "type", "values"],
        (
            [name, _outputs.type_of(value), _outputs.preview(value)]
            for name, value in results.items()
        ),
    )
    _terminal.say(f"ran on {', '.join(served) or 'no provider'}")
