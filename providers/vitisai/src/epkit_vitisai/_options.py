"""The provider's options."""

from __future__ import annotations

from dataclasses import dataclass, field

from epkit.sdk import InvalidOption

IGNORED_OPTIONS = frozenset({"enable_cache_file_io_in_mem"})

_REFUSED = {
    "cache_dir": "compiled models go to epkit's cache, which EPKIT_CACHE_DIR moves",
    "cache_key": "epkit derives its cache keys from the model, the options and the target",
    "config_file": "it configures AMD's own provider; choose the DPU with the option `target`",
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """What a session can choose.

    Attributes:
        target: The DPU, by its name in AMD's target library or its fingerprint (`0x...`).
        compiler: The name or the path of AMD's compiler.
        xmodel: What AMD's compiler made of an export: the file, or a folder of such files.
        export_dir: Where to write each partition as an xmodel that AMD's compiler takes.
    """

    target: str = "DPUCZDX8G_ISA1_B4096"
    compiler: str = "vai_c_xir"
    xmodel: str | None = None
    export_dir: str | None = None

    # onnxruntime's options, known so that they can be refused with advice.
    cache_dir: str | None = field(default=None, metadata={"aliases": ("cacheDir",)})
    cache_key: str | None = field(default=None, metadata={"aliases": ("cacheKey",)})
    config_file: str | None = None

    def __post_init__(self) -> None:
        for name, advice in _REFUSED.items():
            if getattr(self, name):
                raise InvalidOption(f"the option {name!r} is not supported: {advice}")
