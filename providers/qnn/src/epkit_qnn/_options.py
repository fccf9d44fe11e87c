"""The provider's options. onnxruntime's names for them are aliases."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from epkit.sdk import InvalidOption

SOCS = {"SM7325": 35, "SM8550": 43, "SM8650": 57, "SC8380XP": 60, "SM8750": 69, "SM8850": 87}
"""QNN's number for each chip that may be given by name."""

IGNORED = frozenset(
    {
        "device_id",
        "enable_htp_fp16_precision",
        "enable_htp_shared_memory_allocator",
        "htp_arch",
        "offload_graph_io_quantization",
        "profiling_file_path",
        "qnn_context_priority",
        "rpc_control_latency",
        "skip_qnn_version_check",
    }
)

PerformanceMode: TypeAlias = Literal[
    "default",
    "burst",
    "sustained_high_performance",
    "high_performance",
    "balanced",
    "low_balanced",
    "high_power_saver",
    "power_saver",
    "low_power_saver",
    "extreme_power_saver",
]


def _also(name: str) -> dict[str, Any]:
    return {"aliases": (name,)}


@dataclass(frozen=True)
class Options:
    """README.md explains each."""

    backend: Literal["htp", "cpu"] | None = field(default=None, metadata=_also("backend_type"))
    backend_path: str | None = None
    soc: str | None = field(default=None, metadata=_also("soc_model"))
    optimization_level: int = field(
        default=0, metadata=_also("htp_graph_finalization_optimization_mode")
    )
    vtcm_mb: int = 0
    performance_mode: PerformanceMode = field(
        default="default", metadata=_also("htp_performance_mode")
    )
    profiling_level: Literal["off", "basic", "detailed"] = "detailed"

    def __post_init__(self) -> None:
        if not 0 <= self.optimization_level <= 3:
            raise InvalidOption(
                f"option 'optimization_level' is 0 to 3, not {self.optimization_level}"
            )
        if not 0 <= self.vtcm_mb <= 1024:
            raise InvalidOption(f"option 'vtcm_mb' is 0 to 1024, not {self.vtcm_mb}")
        if self.backend_path is not None and "\0" in self.backend_path:
            raise InvalidOption("option 'backend_path' contains a null character")
        # One spelling for each chip, since options are part of cache keys.
        number = _soc_number(self.soc)
        object.__setattr__(self, "soc", soc_name(number) if number else None)

    @property
    def soc_number(self) -> int:
        """0 if no chip is chosen."""
        return _soc_number(self.soc)


def soc_name(number: int) -> str:
    return next((name for name, known in SOCS.items() if known == number), str(number))


def _soc_number(soc: str | None) -> int:
    text = (soc or "0").strip().upper()
    if text in SOCS:
        return SOCS[text]
    if text.isascii() and text.isdigit() and len(text) <= 6:
        return int(text)
    raise InvalidOption(f"option 'soc' is QNN's number or one of {', '.join(SOCS)}, not {soc!r}")
