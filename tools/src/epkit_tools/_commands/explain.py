"""`epkit explain`."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from epkit.errors import FallbackWarning, UnsupportedModel
from epkit_toolkit import whole_file
from epkit_tools import _arguments as shared, _terminal


def explain(
    model: shared.ModelPath,
    providers: shared.Providers = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write one self-contained page.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="List every partition, copy and refused node.")
    ] = False,
    measure: Annotated[
        bool, typer.Option("--measure", help="Time each partition against the next provider.")
    ] = False,
    fastest: shared.Fastest = False,
    pins: shared.Pins = None,
    exclusions: shared.Exclusions = None,
    archive: shared.FeedArchive = None,
    files: shared.FeedFiles = None,
    shapes: shared.Shapes = None,
    buckets: shared.BucketTexts = None,
    strict: shared.Strict = False,
    as_json: shared.AsJson = False,
) -> None:
    """Show which provider runs each part of a model, and why."""
    from epkit_tools._explain import page, text
    from epkit_tools._explain.report import Report
    from epkit_tools._feeds import gather_feeds, sizes_in

    shared.refuse_to_overwrite(html, shared.files_read(model, providers, archive, files))
    options = shared.session_options(buckets, pins, exclusions, fastest=fastest)
    sizes = shared.parse_sizes(shapes)
    refusal = timings = None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)  # The report lists them.
        try:
            with shared.open_session(model, providers, options, strict=strict) as session:
                if measure or fastest or archive or files or shapes:
                    feeds = gather_feeds(session, archive, files, shapes)
                    sizes |= sizes_in(feeds, session.get_inputs())
                if fastest:
                    shared.settle_placement(session, feeds)
                if measure:
                    with _terminal.progress("Measuring"):
                        timings = session.time_partitions(feeds)
                placement = session.placement
        except UnsupportedModel as error:
            if error.placement is None:
                raise
            placement, refusal = error.placement, error

    dimensions = {name: shape[0] for name, shape in sizes.items() if len(shape) == 1}
    report = Report(model.name, placement, dimensions, timings)
    if html:
        with whole_file(html) as file:
            file.write(page.render(report).encode())
    if as_json:
        _terminal.print_json({"model": str(model), **report.to_dict()})
    else:
        text.show(report, everything=everything)
    if html:
        _terminal.say(f"wrote {html}", stderr=True)
    if strict and refusal is not None:
        raise refusal
