"""Weights and seeds that are given beside a model. `epkit-onnxruntime` writes them into it."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field

from epkit._artifacts.model_file import Edit
from epkit.errors import InvalidOption
from epkit.sdk import Array

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"

_seed: int | None = None


def set_seed(seed: int) -> None:
    """Make the random operators repeatable, in the sessions that are created from now on."""
    global _seed
    if not isinstance(seed, numbers.Integral):
        raise InvalidOption(f"the seed must be an integer, not {seed!r}")
    _seed = int(seed)


@dataclass(frozen=True, repr=False)
class Weights:
    """What `SessionOptions` was given to use in place of a model's own weights."""

    initializers: Mapping[str, Array] = field(default_factory=dict)
    external_initializers: Mapping[str, Array] = field(default_factory=dict)
    data_files: Mapping[str, bytes] = field(default_factory=dict)

    def names(self) -> list[str]:
        return [*self.initializers, *self.external_initializers, *self.data_files]

    def edit(self, config: Mapping[str, str], *, seeded: bool) -> Edit | None:
        """What to do to the model, if anything. One that is to be stored is not `seeded`."""
        seed, folder = _seed if seeded else None, config.get(_DATA_FOLDER) or None
        if seed is None and folder is None and not self.names():
            return None
        from epkit_onnxruntime._edits import edited  # Slow: it imports onnx.

        return functools.partial(edited, **vars(self), data_folder=folder, seed=seed)
