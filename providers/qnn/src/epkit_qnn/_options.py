"""The provider's options. onnxruntime's names for them are aliases."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from epkit.sdk import InvalidOption
from epkit_qnn._chips import Chip, chip_for

IGNORED = frozenset(
    {
        "disable_file_mapped_weights",
        "enable_block_quant_weight_optimization",
        "enable_htp_fp16_precision",
        "enable_htp_shared_memory_allocator",
        "enable_vtcm_backup_buffer_sharing",
        "genie_log_level",
        "htp_share_resource_optimization",
        "num_graph_prepare_threads",
        "offload_graph_io_quantization",
        "skip_qnn_version_check",
    }
)
"""onnxruntime's options that tune its own workings."""

_UNSERVED = frozenset(
    {
        "dump_json_qnn_graph",
        "dump_qnn_ir_dlc",
        "dump_qnn_ir_dlc_dir",
        "enable_framework_op_trace",
        "enable_htp_prepare_only",
        "framework_op_trace_dir",
        "json_qnn_graph_dir",
        "op_packages",
        "qnn_ir_backend_path",
        "qnn_saver_path",
    }
)
"""Those that ask for something which this provider does not do, so that the user is told."""

MAX_LATENCY_US = 2**32 - 1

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


def _run_time(*aliases: str) -> dict[str, Any]:
    return {"aliases": aliases, "run_time": True}


@dataclass(frozen=True)
class Options:
    """README.md explains each. The first four reach cache keys through the device's identity."""

    backend: Literal["htp", "cpu", "gpu", "ir", "saver"] | None = field(
        default=None, metadata=_run_time("backend_type")
    )
    backend_path: str | None = field(default=None, metadata=_run_time("ep_select_backend_path"))
    soc: str | None = field(default=None, metadata=_run_time("soc_model"))
    architecture: int = field(default=0, metadata=_run_time("htp_arch"))

    optimization_level: int = field(
        default=0, metadata={"aliases": ("htp_graph_finalization_optimization_mode",)}
    )
    vtcm_mb: int = 0
    bfloat16: bool = field(default=False, metadata={"aliases": ("htp_bf16_enable",)})
    extended_udma: bool = False

    device_id: int = field(default=0, metadata=_run_time())
    performance_mode: PerformanceMode = field(
        default="default", metadata=_run_time("htp_performance_mode")
    )
    rpc_control_latency: int = field(default=0, metadata=_run_time())
    priority: Literal["low", "normal", "normal_high", "high"] = field(
        default="normal", metadata=_run_time("qnn_context_priority")
    )
    max_contexts: int = field(default=64, metadata=_run_time())
    share_spill_fill: bool = field(
        default=False, metadata=_run_time("enable_htp_spill_fill_buffer")
    )
    profiling_level: Literal["off", "basic", "detailed", "optrace"] = field(
        default="detailed", metadata=_run_time()
    )
    profiling_file_path: str | None = field(default=None, metadata=_run_time())
    unserved: dict[str, str] = field(
        default_factory=dict, metadata={"others": _UNSERVED, "run_time": True}
    )

    def __post_init__(self) -> None:
        for name, low, high in (
            ("optimization_level", 0, 3),
            ("vtcm_mb", 0, 1024),
            ("device_id", 0, 1024),
            ("rpc_control_latency", 0, MAX_LATENCY_US),
            ("max_contexts", 1, 65536),
        ):
            if not low <= (value := getattr(self, name)) <= high:
                raise InvalidOption(f"option {name!r} is {low} to {high}, not {value}")
        for name in ("backend_path", "profiling_file_path"):
            if "\0" in (getattr(self, name) or ""):
                raise InvalidOption(f"option {name!r} contains a null character")
        chip_for(self.soc, self.architecture)

    @property
    def chip(self) -> Chip:
        return chip_for(self.soc, self.architecture)

    @property
    def caveat(self) -> str:
        asked = [name for name, value in self.unserved.items() if value not in ("", "0", "False")]
        return f"it does not do what these options ask for: {', '.join(asked)}" if asked else ""
