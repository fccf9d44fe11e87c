"""A placement with what it costs: the sizes of its copies, fragmentation, and measured times."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from epkit_tools import _terminal

if TYPE_CHECKING:
    from epkit import Copy, PartitionTiming, Placement

MIN_FRAGMENTS = 4
"""A provider with this many partitions is flagged."""

_OPERATORS = 4


@dataclasses.dataclass(frozen=True)
class Fragmentation:
    """A provider whose work is cut into many partitions.

    Attributes:
        cut_by: How many nodes of each operator it leaves to others between its partitions.
    """

    provider: str
    partitions: int
    nodes: int
    cut_by: dict[str, int]

    def __str__(self) -> str:
        shown = [f"{count} {op}" for op, count in self.cut_by.items()][:_OPERATORS]
        between = ", ".join(shown + ["..."] * (len(self.cut_by) > len(shown)))
        return (
            f"provider {self.provider!r} has {self.nodes} nodes in {self.partitions} partitions, "
            f"cut by {between}. Each cut costs a call, often a copy, and any fusion across it. "
            'Remedy: see whether it pays with --measure, or set placement_policy="fastest".'
        )


@dataclasses.dataclass(frozen=True)
class Report:
    """What `epkit explain` shows.

    Attributes:
        dimensions: Sizes for named dimensions, with which the sizes of copies are worked out.
        timings: `None` if nothing was measured.
    """

    title: str
    placement: Placement
    dimensions: Mapping[str, int]
    timings: Sequence[PartitionTiming] | None

    def bytes_of(self, copy: Copy) -> int | None:
        sizes = [self.dimensions.get(d) if isinstance(d, str) else d for d in copy.shape or ()]
        known = [size for size in sizes if size is not None]
        if copy.shape is None or copy.item_size is None or len(known) < len(sizes):
            return None
        return math.prod(known) * copy.item_size

    def size_of(self, copy: Copy) -> str:
        """In bytes, or else as a product with the dimensions that only a run shows."""
        if (count := self.bytes_of(copy)) is not None:
            return _terminal.size(count)
        if copy.shape is None or copy.item_size is None:
            return "unknown"
        free = [dim or "?" for dim in copy.shape if not isinstance(dim, int)]
        fixed = math.prod(dim for dim in copy.shape if isinstance(dim, int)) * copy.item_size
        return " x ".join([*free, _terminal.size(fixed)])

    def fragmentation(self) -> Iterator[Fragmentation]:
        """Only what a provider refused counts, so the one that fills the gaps is not blamed."""
        placement = self.placement
        counts = Counter(each.provider for each in placement.partitions if each.parent is None)
        for provider, partitions in counts.items():
            own = [at for at, node in enumerate(placement.nodes) if node.provider == provider]
            cut_by = Counter(
                node.op
                for node in placement.nodes[own[0] : own[-1]]
                if any(refusal.provider == provider for refusal in node.refusals)
            )
            if partitions >= MIN_FRAGMENTS and cut_by:
                nodes = placement.counts[provider]
                yield Fragmentation(provider, partitions, nodes, dict(cut_by.most_common()))

    def to_dict(self) -> dict[str, Any]:
        report = self.placement.to_dict()
        for stored, copy in zip(report["copies"], self.placement.copies, strict=True):
            stored["bytes"] = self.bytes_of(copy)
        report["fragmentation"] = list(map(dataclasses.asdict, self.fragmentation()))
        if self.timings is not None:
            report["timings"] = list(map(dataclasses.asdict, self.timings))
        return report

    def timing_rows(self) -> list[list[str]]:
        """The partition, its time, its rivals, their time, and the verdict. The worst is first."""
        timings = sorted(
            self.timings or (), key=lambda each: (each.rival_seconds or math.inf) - each.seconds
        )
        return [
            [", ".join(each.partitions), _terminal.duration(each.seconds), *_against(each)]
            for each in timings
        ]


def _against(timing: PartitionTiming) -> list[str]:
    if timing.rival_seconds is None:
        return ["nobody", "", ""]
    ratio = timing.rival_seconds / timing.seconds
    verdict = f"{ratio:.2f}x as fast" if ratio >= 1 else f"{1 / ratio:.2f}x as slow"
    return [", ".join(timing.rivals), _terminal.duration(timing.rival_seconds), verdict]
