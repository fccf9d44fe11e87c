"""The arguments that several commands share."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple, TypeAlias

import typer

from epkit_tools import _terminal
from epkit_tools._errors import UsageError

if TYPE_CHECKING:
    from epkit import InferenceSession, SessionOptions

ModelPath: TypeAlias = Annotated[
    Path, typer.Argument(metavar="MODEL", help="An ONNX file, or a compiled one.")
]
Providers: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(
        "--provider",
        "-p",
        metavar="NAME[:KEY=VALUE,...]",
        help="A provider, or its .py file, and its options. Repeat it, the preferred one first.",
    ),
]
Strict: TypeAlias = Annotated[bool, typer.Option("--strict", help="Make every fallback an error.")]
Check: TypeAlias = Annotated[
    bool, typer.Option("--check", help="Check each call of a provider against the contract.")
]
Threads: TypeAlias = Annotated[
    int, typer.Option("--threads", min=0, help="Threads for one run; 0 lets providers choose.")
]
FeedArchive: TypeAlias = Annotated[
    Path | None, typer.Option("--inputs", metavar="FILE.npz", help="Feeds, by input name.")
]
FeedFiles: TypeAlias = Annotated[
    list[str] | None, typer.Option("--input", "-i", metavar="NAME=FILE.npy", help="One feed.")
]
Shapes: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME=SIZES",
        help="For made-up feeds: an input's shape (x=1,3,224,224) or a dimension's size (batch=8).",
    ),
]
_NODES = "PROVIDER:name=NAME|PROVIDER:op=OP"
Pins: TypeAlias = Annotated[
    list[str] | None,
    typer.Option("--pin", metavar=_NODES, help="Let only that provider take those nodes."),
]
Exclusions: TypeAlias = Annotated[
    list[str] | None,
    typer.Option("--exclude", metavar=_NODES, help="Keep those nodes off that provider."),
]
Fastest: TypeAlias = Annotated[
    bool, typer.Option("--fastest", help="Measure placements first, and use the fastest.")
]
_BUCKETS = "NAME=SIZES[:INPUT=FILL,...]"
BucketTexts: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(
        "--bucket",
        metavar=_BUCKETS,
        help="Pad a dimension to the next of these sizes (sequence=16,64), and trim the results.",
    ),
]
AsJson: TypeAlias = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


class Buckets(NamedTuple):
    """One `--bucket`. Core converts the fills to their inputs' types."""

    name: str
    sizes: tuple[int, ...]
    fill: dict[str, str]


def parse_provider(text: str) -> tuple[str, dict[str, str]]:
    """`"qnn:emulate=true,soc=57"` as a name and options. Core converts and checks the values."""
    # Only in the path of a file may a colon come before the one that starts the options.
    path = re.match(r"(?![\w.-]+:[^\\/]).+?\.py(?=:|$)", text)
    name = path[0] if path else text.partition(":")[0]
    listed = text[len(name) + 1 :]
    if not name.strip():
        raise UsageError(f"{text!r} names no provider; write NAME or NAME:KEY=VALUE,...")
    options = assignments(listed.split(",") if listed else (), f"provider {name!r}", "KEY=VALUE")
    return name.strip(), options


def parse_providers(texts: Iterable[str] | None) -> list[tuple[str, dict[str, str]]] | None:
    """`None` where the user gave no list, so that the default one applies."""
    return [parse_provider(text) for text in texts or ()] or None


def parse_sizes(texts: Iterable[str] | None) -> dict[str, tuple[int, ...]]:
    """What `--shape` says, by name."""
    sizes = {}
    for name, text in assignments(texts or (), "--shape", "NAME=SIZES").items():
        if not re.fullmatch(r"(\d{1,18}([,x]\d{1,18})*)?", text):
            raise UsageError(f"--shape {name}: expected sizes such as 1,3,224,224, not {text!r}")
        sizes[name] = tuple(int(size) for size in re.findall(r"\d+", text))
    return sizes


def parse_buckets(texts: Iterable[str] | None) -> list[Buckets]:
    parsed = []
    for name, text in assignments(texts or (), "--bucket", _BUCKETS).items():
        sizes, _, fills = text.partition(":")
        if not re.fullmatch(r"\d{1,18}(,\d{1,18})*", sizes):
            raise UsageError(f"--bucket {name}: expected sizes such as 16,64,256, not {sizes!r}")
        fill = assignments(fills.split(",") if fills else (), f"--bucket {name}", "INPUT=FILL")
        parsed.append(Buckets(name, tuple(map(int, sizes.split(","))), fill))
    return parsed


def add_buckets(options: SessionOptions, buckets: Iterable[Buckets]) -> SessionOptions:
    for name, sizes, fill in buckets:
        options.add_dimension_buckets(name, sizes, fill=fill)
    return options


def assignments(texts: Iterable[str], where: str, form: str) -> dict[str, str]:
    """Parse texts such as `"a=b"` into a mapping. `where` and `form` appear in error messages."""
    assigned: dict[str, str] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise UsageError(f"{where}: expected {form}, not {text!r}")
        if key in assigned:
            raise UsageError(f"{where}: {key!r} is given twice")
        assigned[key] = value
    return assigned


def session_options(
    buckets: Iterable[str] | None,
    pins: Iterable[str] | None = None,
    exclusions: Iterable[str] | None = None,
    *,
    fastest: bool = False,
) -> SessionOptions:
    """What `--bucket`, `--pin`, `--exclude` and `--fastest` say. A pin overrides an exclusion."""
    import epkit

    options = epkit.SessionOptions(placement_policy="fastest" if fastest else "priority")
    for flag, texts, add_rule in (
        ("--exclude", exclusions, options.exclude_nodes),
        ("--pin", pins, options.pin_nodes),
    ):
        for text in texts or ():
            parts = re.fullmatch(r"(.+?):(name|op)=(.+)", text, re.DOTALL)
            if parts is None:
                raise UsageError(f"{flag}: expected {_NODES.replace('|', ' or ')}, not {text!r}")
            provider, kind, chosen = parts.groups()
            add_rule(provider, **{f"{kind}s": [chosen]})
    return add_buckets(options, parse_buckets(buckets))


def settle_placement(session: InferenceSession, feeds: Mapping[str, object]) -> None:
    """Give the policy "fastest" a run to measure on, and wait for its choice."""
    with _terminal.progress("Measuring placements"):
        session.run(None, feeds)
        if not session.wait_for_placement():
            _terminal.warn("a device failed, so the placements were not measured")


def open_session(
    model: Path,
    providers: Iterable[str] | None,
    options: SessionOptions | None = None,
    *,
    strict: bool = False,
    threads: int = 0,
    optimize: bool = True,
) -> InferenceSession:
    import epkit

    options = options or epkit.SessionOptions()
    options.intra_op_num_threads = threads
    if not optimize:
        options.graph_optimization_level = epkit.GraphOptimizationLevel.ORT_DISABLE_ALL
    with _terminal.progress(f"Loading {model.name}"):
        return epkit.InferenceSession(model, options, parse_providers(providers), strict=strict)


def served_by(session: InferenceSession) -> list[str]:
    """The providers of this thread's last run."""
    return list(session.last_run.providers) if session.last_run else []


def refuse_to_overwrite(output: Path | None, inputs: Iterable[str | Path | None]) -> None:
    """Raise if `output` is the same file as one of `inputs`, even through a link.

    `inputs` is iterated only if `output` exists.
    """
    if output is None or not os.path.isfile(output):
        return
    for source in inputs:
        if source is not None and os.path.isfile(source) and output.samefile(source):
            raise UsageError(f"{output} is the input {source}; name another file to write")


def files_read(
    model: str | Path | None,
    providers: Iterable[str] | None = None,
    archive: Path | None = None,
    files: Iterable[str] | None = None,
) -> Iterator[str | Path | None]:
    """The files that these arguments may name, a model's external data included."""
    import epkit

    yield archive
    yield from assignments(files or (), "--input", "NAME=FILE.npy").values()
    for name, options in parse_providers(providers) or ():
        yield name if name.endswith(".py") else None
        yield from options.values()
    if model is not None:
        yield from epkit.model_files(model)
