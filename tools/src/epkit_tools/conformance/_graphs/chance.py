"""All the randomness of one graph."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from epkit.sdk import Array

_T = TypeVar("_T")


class Chance:
    def __init__(self, seed: int) -> None:
        self._choices = random.Random(seed)
        self.values = np.random.default_rng(seed)
        self._near_misses = self.choose(0, 0.02, 0.05, 0.12)

    def choose(self, *options: _T) -> _T:
        """An option that is listed twice is twice as likely."""
        return self._choices.choice(options)

    def happens(self, probability: float = 0.5) -> bool:
        return self._choices.random() < probability

    def deviates(self, weight: float = 1) -> bool:
        """Whether a motif is to depart from its usual form here, and so become a near miss."""
        return self.happens(self._near_misses * weight)

    def usually(self, usual: _T, *others: _T) -> _T:
        return self.choose(*others) if self.deviates() else usual

    def between(self, low: int, high: int) -> int:
        """Both are included."""
        return self._choices.randint(low, high)

    def shuffled(self, items: Sequence[_T]) -> list[_T]:
        return self._choices.sample(items, len(items))

    def normal(self, shape: Sequence[int]) -> Array:
        return np.asarray(self.values.standard_normal(shape))
