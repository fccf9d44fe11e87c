"""`epkit verify`."""

from __future__ import annotations

import dataclasses
import os
from typing import TYPE_CHECKING, Annotated

import typer

from epkit_tools import _arguments as shared, _terminal
from epkit_tools._errors import UsageError

if TYPE_CHECKING:
    from epkit_tools._divergence import Difference, Divergence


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
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="Relative L2; by default it follows the precision.")
    ] = None,
    as_json: shared.AsJson = False,
) -> None:
    """Compare with a trusted provider, and name the first node that diverges."""
    import epkit
    from epkit_tools._divergence import Comparison
    from epkit_tools._feeds import gather_feeds

    if os.environ.get("EPKIT_PROVIDERS"):
        raise UsageError("EPKIT_PROVIDERS would put both sides on the same providers; unset it")
    with shared.open_session(model, providers) as tested:
        first = next(iter(tested.placement.counts), None)
        if providers:
            first = epkit.provider_status(shared.parse_provider(providers[0])[0]).name
        trusted = trusted or ["reference" if first == "cpu" else "cpu"]
        with shared.open_session(model, trusted, optimize=False) as oracle:
            feeds = gather_feeds(tested, archive, files, shapes)
            comparison = Comparison(tested, oracle, feeds, tolerance)
            with _terminal.progress("Comparing"):
                outputs = comparison.differences([arg.name for arg in tested.get_outputs()])
                sides = {"providers": shared.served_by(tested), "trusted": shared.served_by(oracle)}
                if first not in sides["providers"]:
                    raise UsageError(
                        f"{first or 'each provider'} ran no node, so nothing is verified"
                    )
                wrong = next((output for output in outputs if not output.agrees), None)
                divergence = comparison.first_divergence(wrong) if wrong else None

    if as_json:
        listed = [dataclasses.asdict(output) | {"agrees": output.agrees} for output in outputs]
        report = {"agrees": not wrong, **sides, "outputs": listed}
        _terminal.print_json(report | {"first_divergence": divergence and _as_json(divergence)})
    else:
        _terminal.say(" against ".join(", ".join(side) for side in sides.values()))
        _show(outputs, divergence)
    if wrong:
        raise typer.Exit(1)


def _as_json(divergence: Divergence) -> dict[str, object]:
    step = divergence.step
    node = {"node": step.name, "op": step.op, "provider": step.provider}
    return {
        **node,
        **dataclasses.asdict(divergence.difference),
        "when_fused": divergence.when_fused,
    }


def _show(outputs: list[Difference], divergence: Divergence | None) -> None:
    _terminal.table(
        ["output", ">relative error", ">largest error", ">tolerance", "verdict"],
        (
            [
                output.value,
                *(
                    f"{n:.2g}"
                    for n in (output.relative_error, output.largest_error, output.tolerance)
                ),
                ("agrees", "green") if output.agrees else (output.note or "diverges", "red"),
            ]
            for output in outputs
        ),
    )
    if divergence is None:
        return
    step, difference = divergence.step, divergence.difference
    size = f"relative error {difference.relative_error:.2g}, largest {difference.largest_error:.2g}"
    _terminal.say()
    _terminal.say(
        "First node that diverges: ", (step.name, "bold"), f" ({step.op}) on {step.provider}"
    )
    _terminal.say(f"  value {difference.value}: {difference.note or size}")
    if divergence.when_fused:
        _terminal.say("  It agrees when the values before it are fetched too: suspect a fusion.")
