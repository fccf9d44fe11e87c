"""`epkit new`."""

from pathlib import Path
from typing import Annotated

import typer

from epkit_tools import _terminal


def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="As users will write it after -p.")],
    native: Annotated[bool, typer.Option("--native", help="With kernels in C++.")] = False,
) -> None:
    """Write a working provider, with its tests, into ./NAME."""
    from epkit_tools._scaffold import write_package

    for path in write_package(name, Path(name), native=native):
        _terminal.say(f"wrote {path}")
    _terminal.say()
    _terminal.say(("Next:", "bold"))
    _terminal.say(f'  pip install -e "./{name}[test]"')
    _terminal.say(f"  epkit test {name}")
    _terminal.say(f"  pytest {name}")
