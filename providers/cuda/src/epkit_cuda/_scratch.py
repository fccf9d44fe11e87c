"""Sharing memory among the intermediate tensors of a plan."""

from __future__ import annotations

from collections.abc import Sequence

from epkit_cuda._tracing.tensors import Buffer


def share_scratch(uses: Sequence[Sequence[Buffer]]) -> tuple[list[int], dict[Buffer, int]]:
    """The sizes of the blocks to allocate, and each buffer's block, from what each launch uses."""
    last_use = {buffer: step for step, used in enumerate(uses) for buffer in used}
    sizes: list[int] = []
    places: dict[Buffer, int] = {}
    free: list[int] = []
    for step, used in enumerate(uses):
        for buffer in used:
            if buffer in places:
                continue
            if not free:
                free.append(len(sizes))
                sizes.append(0)
            # The smallest block that is large enough, or else the one that has to grow least.
            fitting = [place for place in free if sizes[place] >= buffer.nbytes]
            size_of = sizes.__getitem__
            place = places[buffer] = (
                min(fitting, key=size_of) if fitting else max(free, key=size_of)
            )
            free.remove(place)
            sizes[place] = max(sizes[place], buffer.nbytes)
        free += [places[buffer] for buffer in dict.fromkeys(used) if last_use[buffer] == step]
    return sizes, places
