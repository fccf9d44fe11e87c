"""Serving listed providers that cannot be used, through one that wraps a runtime with them.

Nothing here is called for a list whose providers all work.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from epkit._events import core_logger
from epkit._plugins import registry
from epkit._plugins.options import EMULATE
from epkit._plugins.plugin import guard
from epkit.errors import Error
from epkit.sdk import Unavailable
from epkit_graph.support.interruptions import reraise_interruption

if TYPE_CHECKING:
    from epkit._plugins.requests import Requests


class Substitution(NamedTuple):
    """One provider in the place of others.

    Attributes:
        served: The long names of those others, by their short ones.
        requests: The list, with `provider` where the first of them was.
    """

    provider: str
    served: Mapping[str, str]
    requests: Requests


def offers(wanted: Collection[str] = ()) -> Iterator[tuple[str, dict[str, str]]]:
    """Each substitute, with the long names of what it can serve, by their short ones."""
    for name in registry.substitute_names():
        plugin = registry.load(name)
        if isinstance(plugin, Unavailable):
            continue
        try:
            with guard(name, "epkit_substitutes"):
                names = plugin.call("epkit_substitutes", wanted=tuple(wanted)) or ()
                offer = {registry.resolve(each): each for each in names}
        except Error as error:
            reraise_interruption()
            core_logger.warning("%s", error)
        else:
            yield name, offer


def find_substitution(requests: Requests, unusable: Collection[str]) -> Substitution | None:
    """An emulator is one provider's own, so a request for one is left as it is."""
    wanted = [name for name in requests if name in unusable and EMULATE not in requests[name]]
    for substitute, offer in offers(wanted) if wanted else ():
        served = {name: offer[name] for name in wanted if name in offer}
        if served and not requests.get(substitute):
            return Substitution(substitute, served, _replaced(requests, substitute, served, offer))
    return None


def _replaced(
    requests: Requests, substitute: str, served: Collection[str], offer: Mapping[str, str]
) -> Requests:
    names = [name for name in requests if name != substitute]
    place = min(map(names.index, served))
    # The substitute leaves no nodes over, so it also needs the later providers that work here.
    handed = [n for n in names[place:] if n in offer and EMULATE not in requests[n]]
    options: dict[str, object] = {"provider": "+".join(offer[name] for name in handed)}
    for name in handed:
        options |= {f"{offer[name]}.{key}": value for key, value in requests[name].items()}
    names.insert(place, substitute)
    return {n: options if n == substitute else requests[n] for n in names if n not in served}
