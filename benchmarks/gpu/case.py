"""One thing to time, described so that every runtime does the same work."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from benchmarks.feeds import Feeds

TOLERANCES = {"float16": 2e-2, "tf32": 1e-2, "float32": 1e-4}
"""The relative error that each precision may have, against torch in float32 on the CPU."""


@dataclass(frozen=True)
class Setting:
    """In a rehearsal the networks are tiny and torch is on the CPU, so the times mean nothing."""

    precision: str
    is_rehearsal: bool

    @property
    def dtype(self) -> Any:
        return torch.float16 if self.precision == "float16" else torch.float32

    @property
    def uses_tf32(self) -> bool:
        return self.precision == "tf32"

    @property
    def torch_device(self) -> str:
        return "cpu" if self.is_rehearsal else "cuda"


@dataclass(frozen=True, kw_only=True)
class Case:
    """A network with random weights, which do not change the time, and the feeds of each step.

    Attributes:
        network: Makes it for torch, in float32. It takes the feeds in their order.
        model: The same as an ONNX model in the setting's type, whose first output is `output`.
        feeds: By step. If they change, every runtime gets them from the host.
        has_fixed_feeds: All steps have the same feeds, which then stay on the GPU.
        has_fixed_shapes: So a peer can capture a step as a CUDA graph.
        caches: What the model's inputs `past.NAME` start with. Each is also `present.NAME`.
    """

    title: str
    network: Callable[[], Any]
    model: bytes
    feeds: Callable[[int], Feeds]
    has_fixed_feeds: bool = False
    has_fixed_shapes: bool = True
    caches: Mapping[str, Any] = field(default_factory=dict)
