"""What a provider says about itself and its devices, and what it is told about a session."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field
from typing import Any, Literal, TypeAlias

from epkit_graph.support.frozen import frozen

API_VERSION = 1
"""The version of the contract that this core implements."""

Precision: TypeAlias = Literal["model", "tf32", "float16", "bfloat16", "int16", "int8"]
"""What arithmetic is done in. `"model"` is never less than the model's own types ask for."""


@frozen(kw_only=True)
class Description:
    """The answer to `epkit_describe`.

    Attributes:
        api_version: The `API_VERSION` the provider was written against, as a literal number.
        options: A dataclass whose fields are the provider's options, all with defaults. Fields may
            be `bool`, `int`, `float`, `str`, a `Literal` of strings, or one of those `| None`. Core
            converts text to them. A field's `metadata["aliases"]` lists its other names. Raise
            `InvalidOption` from `__post_init__` to refuse a value. A field with
            `metadata["others"]` is a dict that gets undeclared options as text: those that are
            named there, or with `True` all. `metadata["run_time"]` marks a field that claims and
            compiled bytes do not depend on, except through `Device.identity`.
        ignored_options: Names that are accepted and mean nothing, such as onnxruntime's.
        precision: Anything but `"model"` keeps the provider off the default list.
        static_shapes: Compile only for concrete shapes. Core specialises each partition per shape.
        concurrent: One executable may be called from several threads at once. Else core locks it.
        survives_fork: Executables still work in a forked child. Else the device is lost there.
        quick_compile: Compiling takes little longer than reading the weights. Single partitions
            are then not cached, since computing their keys would cost as much as it saves.
        listed: Whether `get_available_providers()` and the default list may name the provider.
        host_shape_arithmetic: The provider is not asked about nodes that follow from shapes alone.
            Core puts them in its partitions as `host_nodes`, to be computed in numpy.
    """

    api_version: int
    options: type[Any] | None = None
    ignored_options: frozenset[str] = frozenset()
    precision: Precision = "model"
    static_shapes: bool = False
    concurrent: bool = False
    survives_fork: bool = True
    quick_compile: bool = False
    listed: bool = True
    host_shape_arithmetic: bool = False


@frozen()
class Device:
    """Something a provider can run on, or compile for.

    Attributes:
        name: For people: `"NVIDIA H100"`.
        identity: All that compiled bytes depend on besides the graph and the options, such as the
            chip and the vendor library's version. It goes into cache keys.
        kind: Only a `"gpu"` or an `"npu"` is used without being listed.
        emulated: Software stands in for the hardware. Used only with `{"emulate": True}`.
        present: False for a target that can only be compiled for.
        precision: Overrides the provider's, where devices differ.
        accelerators: For a provider that wraps another runtime, those of that runtime's backends
            that were asked for, in order. It is a fallback if `Executable.runs_on` never names
            the first.
        caveat: What the options ask for and this device does without, in a sentence. Core logs it
            as a warning, and shows it in the placement. It is no fallback.
    """

    name: str
    identity: str = field(default="", kw_only=True)
    kind: Literal["cpu", "gpu", "npu"] = field(default="cpu", kw_only=True)
    index: int = field(default=0, kw_only=True)
    emulated: bool = field(default=False, kw_only=True)
    present: bool = field(default=True, kw_only=True)
    precision: Precision | None = field(default=None, kw_only=True)
    accelerators: tuple[str, ...] = field(default=(), kw_only=True)
    caveat: str = field(default="", kw_only=True)


@frozen()
class Unavailable:
    """Why a provider has no device, and what the user can do about it."""

    cause: str
    remedy: str


@frozen(kw_only=True)
class Settings:
    """The session options that concern every provider.

    Attributes:
        threads: The most host threads that one run may use; 0 leaves the choice to the provider.
        optimize: False asks for the nodes as they are, with no fusion or other rewriting.
        keep_memory: False asks for working memory to be given back after each run.
        config: The session's config entries.
        model_path: The file that the session was opened from, if any. Nodes may name files
            beside it.
    """

    threads: int = 0
    optimize: bool = True
    keep_memory: bool = True
    config: Mapping[str, str] = field(default_factory=dict)
    model_path: str | None = None
