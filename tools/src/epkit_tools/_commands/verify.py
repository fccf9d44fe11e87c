"""`epkit verify`."""

import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from epkit_tools import _arguments as shared, _terminal
from epkit_tools._errors import UsageError

if TYPE_CHECKING:
    from epkit import InferenceSession

_LONGEST_TIMEOUT = 86_400


def verify(
    model: shared.ModelPath,
    providers: shared.Providers = None,
    trusted: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PROVIDER",
            help="Whom to compare with: by default cpu, or reference if cpu comes first in -p.",
        ),
    ] = None,
    archive: shared.FeedArchive = None,
    files: shared.FeedFiles = None,
    shapes: shared.Shapes = None,
    buckets: shared.BucketTexts = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="Relative L2, in place of every default limit.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(help="The seconds that one compilation or run may take.")
    ] = 600.0,
    as_json: shared.AsJson = False,
) -> None:
    """Compare each node with a trusted provider, and name the first that diverges."""
    from epkit_tools._feeds import gather_feeds
    from epkit_tools._verify import padding, verification

    if os.environ.get("EPKIT_PROVIDERS"):
        raise UsageError("EPKIT_PROVIDERS would put both sides on the same providers; unset it")
    if os.environ.get("EPKIT_BUCKETS"):
        raise UsageError("EPKIT_BUCKETS would pad both sides; unset it, and use --bucket")
    if not 0 < timeout <= _LONGEST_TIMEOUT:
        raise UsageError(f"--timeout must be above 0 s and at most a day, not {timeout}")
    parsed = shared.parse_buckets(buckets)
    if parsed and not (archive or files):
        shapes = padding.with_room_to_pad(shapes or (), parsed)
    feeds: dict[str, Any] = {}

    def feeds_for(session: "InferenceSession") -> dict[str, Any]:
        feeds.update(feeds or gather_feeds(session, archive, files, shapes))
        return feeds

    padded = {}
    if parsed:
        found = padding.check_padding(model, trusted or ["cpu"], parsed, feeds_for, tolerance)
        padded["padding"] = found.to_json()
        if not as_json:
            found.show()
            _terminal.say()
        elif found.changed:
            _terminal.print_json({"agrees": False, "verdict": "padding matters", **padded})
        if found.changed:
            raise typer.Exit(1)
    report = verification.verify(
        verification.Request(
            model,
            providers or (),
            trusted or (),
            feeds_for,
            tolerance,
            timeout,
            shared.session_options(buckets),
        )
    )
    if as_json:
        _terminal.print_json(report.to_json() | padded)
    else:
        report.show()
        if report.verdict == "agrees" and (shapes or not (archive or files)):
            hint = "Made-up feeds leave masks and indices at 1, so verify with real ones too."
            _terminal.say((hint, "dim"), stderr=True)
    if report.verdict != "agrees":
        raise typer.Exit(1)
