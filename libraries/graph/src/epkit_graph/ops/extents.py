"""Lengths that the specification leaves open. Inference and the toolkit must agree on them."""

from __future__ import annotations

import math

import numpy as np


def scaled_size(size: int, scale: float) -> int:
    """The length of an axis that is resized by `scale`.

    Exporters write 7/10 as a float32 that falls short of it, and mean 10 to become 7. So the
    product is rounded to float32 first, as in onnxruntime, as far as float32 can count.
    """
    product = size * scale
    return math.floor(np.float32(product) if product < 2**24 else product)


def stops_on_short_axis(shortfall: int, stride: int) -> int | None:
    """How often a pool stops on a padded axis that is `shortfall` shorter than its window.

    onnxruntime rounds the usual quotient towards zero. `None` means that the pool is an error.
    """
    stops = 1 - shortfall // stride
    return stops if stops >= 0 else None
