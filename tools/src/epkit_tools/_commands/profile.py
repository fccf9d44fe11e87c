"""`epkit profile`."""

import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from epkit_toolkit import whole_file
from epkit_tools import _arguments as shared, _terminal
from epkit_tools._errors import UsageError
from epkit_tools._summary import SLOWEST_NODES, show_summary


def profile(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL|TRACE.json",
            help="An ONNX file to run, or a trace of epkit's or onnxruntime's to summarise.",
        ),
    ],
    providers: shared.Providers = None,
    archive: shared.FeedArchive = None,
    files: shared.FeedFiles = None,
    shapes: shared.Shapes = None,
    buckets: shared.BucketTexts = None,
    pins: shared.Pins = None,
    exclusions: shared.Exclusions = None,
    runs: Annotated[int, typer.Option(min=1, help="How many runs to add up.")] = 10,
    warmup: Annotated[
        int | None,
        typer.Option(min=0, help="Runs to leave out first. [default: 1; for a trace, 0]"),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE.json", help="The trace. [default: MODEL.trace.json]"
        ),
    ] = None,
    slowest: Annotated[
        int, typer.Option(min=0, help="How many nodes to list. JSON has them all.")
    ] = SLOWEST_NODES,
    threads: shared.Threads = 0,
    strict: shared.Strict = False,
    as_json: shared.AsJson = False,
) -> None:
    """Show where a model's time goes, and write a trace that Perfetto opens."""
    import epkit
    from epkit.diagnostics import read_trace, summarize
    from epkit_tools._feeds import gather_feeds

    if _is_trace(source):
        if providers or archive or files or shapes or buckets or pins or exclusions or output:
            raise UsageError(f"{source} is a trace; providers, feeds and --output need a model")
        trace = source
        summary = summarize(read_trace(trace), skip_runs=warmup or 0)
    else:
        trace = output or Path(f"{source.stem}.trace.json")
        shared.refuse_to_overwrite(trace, shared.files_read(source, providers, archive, files))
        if not trace.parent.is_dir():
            raise UsageError(f"{trace.parent}: no such folder")
        warmup = 1 if warmup is None else warmup
        # Only enable_profiling sees a session's creation, and it chooses the file's name itself.
        with tempfile.TemporaryDirectory() as folder:
            options = shared.session_options(buckets, pins, exclusions)
            options.intra_op_num_threads = threads
            options.enable_profiling = True
            options.profile_file_prefix = f"{folder}/trace"
            with _terminal.progress(f"Loading {source.name}"):
                chosen = shared.parse_providers(providers)
                session = epkit.InferenceSession(source, options, chosen, strict=strict)
            with session, _terminal.progress("Running", warmup + runs) as advance:
                feeds = gather_feeds(session, archive, files, shapes)
                for _ in range(warmup + runs):
                    session.run(None, feeds)
                    advance(1)
                recorded = session.end_profiling()
            summary = summarize(read_trace(recorded), skip_runs=warmup)
            with open(recorded, "rb") as original, whole_file(trace) as copy:
                shutil.copyfileobj(original, copy)

    if as_json:
        _terminal.print_json({"trace": str(trace), **summary.to_dict()})
        return
    show_summary(summary, slowest)
    if trace != source:
        _terminal.say()
        _terminal.say(f"wrote {trace}")


def _is_trace(path: Path) -> bool:
    """Whether the file is a JSON trace. An ONNX file never starts with a bracket."""
    if path.suffix == ".json":
        return True
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(1) == "["
