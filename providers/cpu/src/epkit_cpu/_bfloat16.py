"""How this processor serves the option `precision = "bfloat16"`."""

from __future__ import annotations

import functools
import os
import platform
from typing import Literal, NamedTuple, TypeAlias

from epkit.sdk import Settings, Unavailable
from epkit_cpu import _native

Method: TypeAlias = Literal["instructions", "weights", "portable"]

_VARIABLE = "EPKIT_CPU_BFLOAT16"
_ARM_ENTRY = "mlas.enable_gemm_fastmath_arm64_bfloat16"
_ONLY_WEIGHTS = "weights are stored in bfloat16, but arithmetic stays float32"


class Support(NamedTuple):
    """With no `method`, nothing is reduced. `caveat` says what the option then does without."""

    method: Method | None
    caveat: str = ""


@functools.cache
def support() -> Support | Unavailable:
    """Call it after the instruction set is chosen."""
    chosen = os.environ.get(_VARIABLE, "").strip().lower()
    match chosen:
        case "" if _native.has_fast_bfloat16():
            return Support("instructions")
        case "" if _native.has_bfloat16():
            slow = "this processor's bfloat16 instructions are no faster than float32's"
            return Support("weights", f"{slow}, so {_ONLY_WEIGHTS}")
        case "":
            return Support(
                None,
                "the instruction set has no bfloat16, so weights and arithmetic stay float32 "
                f"({_VARIABLE}=weights would store the weights in bfloat16)",
            )
        case "instructions" if _native.has_bfloat16():
            return Support("instructions")
        case "weights":
            return Support("weights", f"{_VARIABLE} is 'weights', so {_ONLY_WEIGHTS}")
        case "portable":
            emulated = "bfloat16 is emulated, which is slower than float32"
            return Support("portable", f"{_VARIABLE} is 'portable', so {emulated}")
    usable = "instructions, weights, portable" if _native.has_bfloat16() else "weights, portable"
    return Unavailable(
        f"{_VARIABLE} is {chosen!r}, which this processor cannot run",
        f"unset it, or choose from: {usable}",
    )


def on_arm() -> bool:
    return platform.machine().lower() in ("aarch64", "arm64")


def method_for(precision: str | None, settings: Settings) -> Method | None:
    """onnxruntime's entry allows bfloat16 on Arm, and means nothing elsewhere. The option wins."""
    if precision is None and settings.config.get(_ARM_ENTRY) == "1":
        return "instructions" if on_arm() and _native.has_bfloat16() else None
    found = support() if precision == "bfloat16" else None
    return found.method if isinstance(found, Support) else None
