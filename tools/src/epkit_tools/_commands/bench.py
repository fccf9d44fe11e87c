"""`epkit bench`."""

import dataclasses
import math
import time
from typing import Annotated

import typer

from epkit_tools import _arguments as shared, _terminal
from epkit_tools._errors import UsageError


def bench(
    model: shared.ModelPath,
    providers: shared.Providers = None,
    archive: shared.FeedArchive = None,
    files: shared.FeedFiles = None,
    shapes: shared.Shapes = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to measure.")] = 2.0,
    threads: shared.Threads = 0,
    strict: shared.Strict = False,
    as_json: shared.AsJson = False,
) -> None:
    """Time a model's loading and its runs."""
    from epkit_tools._feeds import gather_feeds
    from epkit_tools._timing import measure

    if not math.isfinite(seconds):
        raise UsageError(f"--seconds must be finite, not {seconds}")
    start = time.perf_counter()
    with shared.open_session(model, providers, strict=strict, threads=threads) as session:
        loading = time.perf_counter() - start
        feeds = gather_feeds(session, archive, files, shapes)
        timing = measure(lambda: session.run(None, feeds), seconds)
        served = shared.served_by(session)

    times = {"load": loading, **dataclasses.asdict(timing)}
    runs = times.pop("runs")
    if as_json:
        _terminal.print_json({"providers": served, "runs": runs, "seconds": times})
        return
    _terminal.say(f"{runs:,} runs on {', '.join(served) or 'no provider'}")
    _terminal.table([f">{name}" for name in times], [[*map(_terminal.duration, times.values())]])
