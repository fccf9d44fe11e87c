"""All that commands print. Results go to standard output, everything else to standard error.

Text from models, providers and users is never interpreted as markup or as terminal escapes.
"""

from __future__ import annotations

import contextlib
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

Styled: TypeAlias = str | tuple[str, str]
"""Text, or text and the name of its style: `("ok", "green")`."""

_UNLIMITED_WIDTH = 10_000


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(*parts: Styled, stderr: bool = False) -> None:
    """Print one line."""
    _console(stderr=stderr).print(_text(*parts), soft_wrap=True)


def warn(message: str) -> None:
    say(("warning: ", "yellow"), _joined_lines(message), stderr=True)


def error(message: str) -> None:
    say(("error: ", "bold red"), _joined_lines(message), stderr=True)


def table(columns: Sequence[str], rows: Iterable[Sequence[Styled]]) -> None:
    """Print a table. A column whose heading starts with `>` is aligned to the right."""
    from rich.table import Table

    grid = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        justify: Any = "right" if column.startswith(">") else "left"
        grid.add_column(_text(column.removeprefix(">")), justify=justify, overflow="fold")
    for row in rows:
        grid.add_row(*(_text(cell) for cell in row))
    console = _console()
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_json(report: object) -> None:
    """Print strict JSON, in which numbers that are not finite appear as strings."""
    print(json.dumps(_finite(report), indent=2, allow_nan=False))


@contextlib.contextmanager
def progress(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Show progress if there is a terminal. Gives a function to call with each amount done."""
    if not sys.stderr.isatty():
        yield lambda amount: None
        return
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    console = _console(stderr=True)
    with Progress(*columns, console=console, transient=True, refresh_per_second=2) as display:
        task = display.add_task(printable(description), total=total)
        yield lambda amount: display.advance(task, amount)


def first_few(names: Sequence[str], most: int = 3) -> str:
    """The names, or the first of them and the number of the others."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def duration(seconds: float) -> str:
    """Three significant digits, in a unit that suits them."""
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:.0f} s"


def size(count: int) -> str:
    """A number of bytes, in a unit that suits it."""
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def _console(*, stderr: bool = False) -> Console:
    from rich.console import Console

    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _UNLIMITED_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def _text(*parts: Styled) -> Text:
    from rich.text import Text

    styled = ((part, "") if isinstance(part, str) else part for part in parts)
    return Text.assemble(*((printable(text), style) for text, style in styled))


def _joined_lines(message: str) -> str:
    return " ".join(line.strip() for line in message.split("\n") if line.strip())


def _finite(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value
