"""Whether a model ignores the padding that buckets add: one provider, with and without it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import epkit
from epkit_tools import _terminal
from epkit_tools._arguments import Buckets, add_buckets, open_session
from epkit_tools._errors import UsageError
from epkit_tools._feeds import sizes_in
from epkit_tools._verify.differences import Difference, Limit, difference
from epkit_tools._verify.sessions import Values

_MADE_UP_SIZE = 3


@dataclass(frozen=True)
class PaddingReport:
    """What padding does to each output, at worst.

    Attributes:
        sizes: For each dimension, its size in the feeds.
        tried: For each dimension, the smallest bucket on offer in each padded run.
    """

    sizes: Mapping[str, int]
    tried: Mapping[str, Sequence[int]]
    outputs: Sequence[Difference]

    @property
    def changed(self) -> list[str]:
        return [output.value for output in self.outputs if not output.agrees]

    def to_json(self) -> dict[str, Any]:
        return {"harmless": not self.changed, "changed": self.changed, **dataclasses.asdict(self)}

    def show(self) -> None:
        for name, size in self.sizes.items():
            _terminal.say(
                f"Padded {name} from {size} to {' and '.join(map(str, self.tried[name]))}"
            )
        if not self.changed:
            _terminal.say(("The padding changes no output.", "bold green"))
            return
        _terminal.table(
            ["changed output", ">relative error", ">largest error", ">tolerance", ""],
            (
                [each.value, *(f"{n:.2g}" for n in _figures(each)), each.note]
                for each in self.outputs
                if not each.agrees
            ),
        )
        _terminal.say(
            ("The padding changes the results. ", "bold red"),
            "Choose a fill that the model ignores, or do without these buckets.",
        )


def with_room_to_pad(shapes: Iterable[str], buckets: Sequence[Buckets]) -> list[str]:
    """`--shape` for made-up feeds, with a size for each dimension that some bucket exceeds."""
    sizes = {each.name: max(1, min(_MADE_UP_SIZE, max(each.sizes) - 1)) for each in buckets}
    given = {text.partition("=")[0]: text for text in shapes}
    return [*(f"{name}={size}" for name, size in sizes.items() if name not in given), *shapes]


def check_padding(
    model: Path,
    providers: Sequence[str],
    buckets: Sequence[Buckets],
    gather_feeds: Callable[[epkit.InferenceSession], Values],
    tolerance: float | None,
) -> PaddingReport:
    """The feeds stay as they are, and the buckets are those above them, so that all get padded."""

    def run(chosen: Sequence[Buckets]) -> list[Any]:
        options = add_buckets(epkit.SessionOptions(), chosen)
        with open_session(model, providers, options) as padded:
            return padded.run(None, feeds)

    # A model that cannot have these buckets is refused before any feed is looked at.
    open_session(model, providers, add_buckets(epkit.SessionOptions(), buckets)).close()
    with open_session(model, providers) as session, _terminal.progress("Checking the padding"):
        feeds = gather_feeds(session)
        found = sizes_in(feeds, session.get_inputs())
        sizes = {each.name: found[each.name][0] for each in buckets if each.name in found}
        larger = [_above(each, sizes.get(each.name, 0)) for each in buckets]
        largest = [each._replace(sizes=each.sizes[-1:]) for each in larger]
        trials = [larger] if largest == larger else [larger, largest]
        results = list(map(run, trials))
        # A compiled file may bring buckets of its own. One of the feeds' size pads nothing.
        exact = [each._replace(sizes=(sizes[each.name],)) for each in buckets]
        expected = run(exact)
        names = [output.name for output in session.get_outputs()]

    outputs = [
        max(
            (difference(name, each[at], expected[at], Limit(tolerance)) for each in results),
            key=lambda found: found.relative_error,
        )
        for at, name in enumerate(names)
    ]
    tried = {each.name: sorted({each.sizes[0], each.sizes[-1]}) for each in larger}
    return PaddingReport(sizes, tried, outputs)


def _above(buckets: Buckets, size: int) -> Buckets:
    larger = sorted(each for each in buckets.sizes if each > size)
    if not larger and not size == max(buckets.sizes) <= 1:
        raise UsageError(
            f"{buckets.name} is {size} in the feeds, which no bucket pads; give smaller feeds"
        )
    return buckets._replace(sizes=tuple(larger) or (size,))


def _figures(found: Difference) -> tuple[float, ...]:
    return found.relative_error, found.largest_error, found.tolerance
