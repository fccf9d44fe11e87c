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
    strict: shared.Strict = False,
    as_json: shared.AsJson = False,
) -> None:
    """Show which provider runs each part of a model, and why."""
    from epkit_tools._explain import page, text

    shared.refuse_to_overwrite(html, shared.files_read(model, providers))
    refusal = None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)  # The report lists them.
        try:
            with shared.open_session(model, providers, strict=strict) as session:
                placement = session.placement
        except UnsupportedModel as error:
            if error.placement is None:
                raise
            placement, refusal = error.placement, error

    if html:
        with whole_file(html) as file:
            file.write(page.render(model.name, placement).encode())
    if as_json:
        _terminal.print_json({"model": str(model), **placement.to_dict()})
    else:
        text.show(model.name, placement, everything=everything)
    if html:
        _terminal.say(f"wrote {html}", stderr=True)
    if strict and refusal is not None:
        raise refusal
