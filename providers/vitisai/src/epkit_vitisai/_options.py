"""The provider's options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from epkit.sdk import InvalidOption, Unavailable

IGNORED_OPTIONS = frozenset({"enable_cache_file_io_in_mem"})

_REFUSED = {
    "cache_dir": "compiled models go to epkit's cache, which EPKIT_CACHE_DIR moves",
    "cache_key": "epkit derives its cache keys from the model, the options and the target",
    "config_file": "it configures AMD's own provider; choose the DPU with the option `target`",
}
_RYZEN_AI_OPTIONS = frozenset(
    {"ai_analyzer_profiling", "ai_analyzer_visualization", "encryption_key", "log_level"}
    | {"num_of_dpu_runners", "opt_level", "xclbin", "xlnx_enable_py3_round", "xlnx_target_name"}
)
_RYZEN_AI_TARGETS = ("X1", "X2", "VAIML")
_HAND_OVER = (
    'install AMD\'s build of onnxruntime and `pip install "epkit[ort-bare]"`, and the provider '
    "'ort' serves it. For a DPU, leave that out"
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """What a session can choose.

    Attributes:
        target: The DPU, by its name in AMD's target library or its fingerprint (`0x...`).
            By default it is the board's.
        compiler: The name or the path of AMD's compiler.
        xmodel: What AMD's compiler made of an export: the file, or a folder of such files.
        export_dir: Where to write each partition as an xmodel that AMD's compiler takes.
    """

    # Its fingerprint is in the device's identity, however it was chosen.
    target: str | None = field(default=None, metadata={"run_time": True})
    compiler: str = "vai_c_xir"
    xmodel: str | None = None
    export_dir: str | None = None

    emulate: bool | None = None

    # The options of AMD's own provider, known so that they can be refused with advice.
    cache_dir: str | None = field(default=None, metadata={"aliases": ("cacheDir",)})
    cache_key: str | None = field(default=None, metadata={"aliases": ("cacheKey",)})
    config_file: str | None = None
    ryzen_ai: Mapping[str, str] = field(
        default_factory=dict, metadata={"others": _RYZEN_AI_OPTIONS}
    )

    def __post_init__(self) -> None:
        for name, advice in self._foreign().items() if self.emulate else ():
            raise InvalidOption(f"the option {name!r} is not supported: {advice}")

    def meant_for_amds_provider(self) -> Unavailable | None:
        """Such a session is for another provider to serve, so it is no error."""
        for name, advice in self._foreign().items():
            return Unavailable(f"it does not have the option {name!r} ({advice})", _HAND_OVER)
        if self.target in _RYZEN_AI_TARGETS and not self.emulate:
            return Unavailable(f"the target {self.target!r} is a Ryzen AI NPU", _HAND_OVER)
        return None

    def _foreign(self) -> dict[str, str]:
        refused = {name: advice for name, advice in _REFUSED.items() if getattr(self, name)}
        return refused | dict.fromkeys(self.ryzen_ai, "it is for Ryzen AI NPUs")
