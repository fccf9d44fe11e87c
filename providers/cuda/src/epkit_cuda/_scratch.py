"""Sharing memory among the intermediate tensors of a plan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from epkit_cuda._tracing.symbols import example, larger
from epkit_cuda._tracing.tensors import Buffer


def share_scratch(uses: Sequence[Sequence[Buffer]]) -> tuple[list[int], dict[Buffer, int]]:
    """The sizes of the blocks to allocate, and each buffer's block, from what each launch uses."""
    last_use = {buffer: step for step, used in enumerate(uses) for buffer in used}
    sizes: list[int] = []
    places: dict[Buffer, int] = {}
    free: list[int] = []
    tenants: defaultdict[int, list[int]] = defaultdict(list)
    for step, used in enumerate(uses):
        for buffer in used:
            if buffer in places:
                continue
            if not free:
                free.append(len(sizes))
                sizes.append(0)
            # The smallest block that is large enough, or else the one that has to grow least.
            room = {place: example(sizes[place]) - example(buffer.nbytes) for place in free}
            place = places[buffer] = min(free, key=lambda at: (room[at] < 0, abs(room[at])))
            free.remove(place)
            if not any(buffer.nbytes is size for size in tenants[place]):  # Layers repeat theirs.
                tenants[place].append(buffer.nbytes)
                sizes[place] = larger(sizes[place], buffer.nbytes)
        free += [places[buffer] for buffer in dict.fromkeys(used) if last_use[buffer] == step]
    return sizes, places
