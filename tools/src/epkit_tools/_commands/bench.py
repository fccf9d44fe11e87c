"""`epkit bench`."""

import contextlib
import dataclasses
import functools
import math
import os
import time
from typing import Annotated, Any

import typer

from epkit_tools import _arguments as shared, _terminal
from epkit_tools._errors import UsageError
from epkit_tools._timing import Timing, measure, measure_in_turns


def bench(
    model: shared.ModelPath,
    providers: shared.Providers = None,
    against: Annotated[
        list[str] | None,
        typer.Option(metavar="PROVIDER", help="A second list, timed in turns with the first."),
    ] = None,
    archive: shared.FeedArchive = None,
    files: shared.FeedFiles = None,
    shapes: shared.Shapes = None,
    buckets: shared.BucketTexts = None,
    pins: shared.Pins = None,
    exclusions: shared.Exclusions = None,
    fastest: shared.Fastest = False,
    seconds: Annotated[float, typer.Option(min=0, help="How long to measure each list.")] = 2.0,
    threads: shared.Threads = 0,
    strict: shared.Strict = False,
    as_json: shared.AsJson = False,
) -> None:
    """Time a model's loading and its runs."""
    from epkit_tools._feeds import gather_feeds

    if not math.isfinite(seconds):
        raise UsageError(f"--seconds must be finite, not {seconds}")
    if against and os.environ.get("EPKIT_PROVIDERS"):
        raise UsageError("EPKIT_PROVIDERS would put both sides on the same providers; unset it")
    sides = [(providers, shared.session_options(buckets, pins, exclusions, fastest=fastest))]
    if against:
        sides.append((against, shared.session_options(buckets)))
    with contextlib.ExitStack() as stack:
        sessions, loading = [], []
        for listed, options in sides:
            start = time.perf_counter()
            session = shared.open_session(model, listed, options, strict=strict, threads=threads)
            loading.append(time.perf_counter() - start)
            sessions.append(stack.enter_context(session))
        feeds = gather_feeds(sessions[0], archive, files, shapes)
        if fastest:
            shared.settle_placement(sessions[0], feeds)
        runs = [functools.partial(session.run, None, feeds) for session in sessions]
        timings = measure_in_turns(runs, seconds) if against else [measure(runs[0], seconds)]
        report, *others = map(_report, map(shared.served_by, sessions), loading, timings)

    if against:
        report |= {"against": others[0], "ratio": timings[0].median / timings[1].median}
    if as_json:
        _terminal.print_json(report)
    elif against:
        _show_both(report, others[0])
    else:
        _terminal.say(f"{report['runs']:,} runs on {_served(report)}")
        _terminal.table([f">{name}" for name in report["seconds"]], [_durations(report)])


def _report(served: list[str], loading: float, timing: Timing) -> dict[str, Any]:
    times = {"load": loading, **dataclasses.asdict(timing)}
    return {"providers": served, "runs": times.pop("runs"), "seconds": times}


def _show_both(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    _terminal.table(
        ["served by", ">runs", *(f">{name}" for name in ours["seconds"])],
        ([_served(side), f"{side['runs']:,}", *_durations(side)] for side in (ours, theirs)),
    )
    _terminal.say()
    ratio = f"{ours['ratio']:.3g} times"
    _terminal.say(f"{_served(ours)} takes ", (ratio, "bold"), f" as long as {_served(theirs)}.")


def _served(report: dict[str, Any]) -> str:
    return ", ".join(report["providers"]) or "no provider"


def _durations(report: dict[str, Any]) -> list[str]:
    return [_terminal.duration(seconds) for seconds in report["seconds"].values()]
