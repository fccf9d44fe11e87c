"""The provider's options, under onnxruntime's names."""

from __future__ import annotations

from dataclasses import dataclass

from epkit.sdk import InvalidOption

IGNORED_OPTIONS = frozenset(
    {
        "arena_extend_strategy",
        "cudnn_conv1d_pad_to_nc1d",
        "cudnn_conv_algo_search",
        "cudnn_conv_use_max_workspace",
        "do_copy_in_default_stream",
        "enable_skip_layer_norm_strict_mode",
        "fuse_conv_bias",
        "has_user_compute_stream",
        "prefer_nhwc",
        "sdpa_kernel",
        "tunable_op_enable",
        "tunable_op_max_tuning_duration_ms",
        "tunable_op_tuning_enable",
        "use_ep_level_unified_stream",
    }
)


@dataclass(frozen=True)
class Options:
    """What a session can set.

    Attributes:
        gpu_mem_limit: The most bytes that the session may hold, its weights included.
        use_tf32: Lets float32 products and convolutions round their inputs to 10 bits of mantissa.
        user_compute_stream: The address of a stream, on which all of the session's work is queued.
        enable_cuda_graph: Launch a plan as one CUDA graph, from its second run on.
    """

    device_id: int = 0
    gpu_mem_limit: int | None = None
    use_tf32: bool = False
    user_compute_stream: int | None = None
    enable_cuda_graph: bool = True

    def __post_init__(self) -> None:
        for name in ("device_id", "gpu_mem_limit", "user_compute_stream"):
            value = getattr(self, name)
            if value is not None and not 0 <= value < 2**64:
                raise InvalidOption(f"option {name!r} must be from 0 to 2**64 - 1, not {value}")
