"""`epkit cache`."""

import dataclasses
import enum
import time
from typing import Annotated

import typer

from epkit_tools import _arguments as shared, _terminal


class Action(enum.StrEnum):
    LIST = "list"
    CLEAR = "clear"


def cache(
    action: Annotated[Action, typer.Argument(help="What to do.")] = Action.LIST,
    as_json: shared.AsJson = False,
) -> None:
    """List or clear the compile cache."""
    import epkit.cache

    folder, limit = epkit.cache.folder(), epkit.cache.size_limit()
    entries = epkit.cache.clear() if action is Action.CLEAR else epkit.cache.entries()
    size = sum(entry.size for entry in entries)
    if as_json:
        listed = [dataclasses.asdict(entry) for entry in entries]
        name = "removed" if action is Action.CLEAR else "entries"
        _terminal.print_json({"folder": str(folder), "limit": limit, "size": size, name: listed})
        return

    amount = f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {_terminal.size(size)}"
    if action is Action.CLEAR:
        _terminal.say(f"Removed {amount} from {folder}")
        return
    if entries:
        rows = (
            [
                entry.key[:12],
                entry.kind,
                ", ".join(entry.providers),
                _terminal.size(entry.size),
                time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used)),
                entry.subject,
            ]
            for entry in entries
        )
        _terminal.table(["key", "kind", "providers", ">size", "last used", "model"], rows)
    bound = f"at most {_terminal.size(limit)}" if limit else "the cache is off"
    _terminal.say(f"{amount} in {folder} ({bound})")
