"""The options of a session and of a run, named as in onnxruntime."""

from __future__ import annotations

import enum
import logging
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from epkit._api.edits import Weights
from epkit._api.values import OrtValue
from epkit._artifacts.cache_folder import CacheFolder
from epkit._events import SessionDiagnostics, core_logger
from epkit._planning.buckets import Buckets, buckets_from_environment, checked_buckets
from epkit._planning.interface import Constraints, NodeRule
from epkit._plugins.files import resolve_or_import
from epkit._plugins.requests import read_requests
from epkit._runtime.context import SessionContext
from epkit.errors import InvalidOption
from epkit.sdk import Array, Settings

if TYPE_CHECKING:
    from epkit._api.bridge import OrtEpDevice

_MAX_THREADS = 4096
_CUSTOM_OPS = "session.custom_ops_libraries"
_CHECK_VARIABLE = "EPKIT_CHECK_PROVIDERS"
_POLICIES = ("priority", "fastest")
_REFUSED_ENTRIES = {
    "optimization.enable_gelu_approximation": (
        "it would change results, and epkit has no such arithmetic"
    ),
    "session.load_model_format": "use the ONNX model that the .ort file was made from",
    "session.save_model_format": "use `epkit compile`",
    "ep.context_enable": "use `epkit compile`",
}
_LOG_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)


class _NoEntry(InvalidOption, RuntimeError):
    """Programs for onnxruntime ask whether an entry is set by catching `RuntimeError`."""


class GraphOptimizationLevel(enum.IntEnum):
    """`ORT_DISABLE_ALL` turns folding and fusion off. All the other levels are alike."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(kw_only=True, slots=True)
class SessionOptions:
    """How to set up a session, which takes a copy.

    Attributes:
        intra_op_num_threads: The most host threads that one run may use; 0 for all.
        enable_cpu_mem_arena: False gives working memory back after each run.
        enable_profiling: Profile from the start, into a file named after `profile_file_prefix`.
        enable_compile_cache: False neither reads nor writes the cache on disk.
        max_specializations: How many sets of shapes stay compiled for each partition of a
            provider that needs static shapes.
        placement_policy: `"priority"` follows the list of providers. `"fastest"` starts so, then
            measures other placements on those providers in the background, and swaps to the best.
        check_providers: Raise `ProviderError` when an executable changes an input, or gives an
            output that shares memory or has the wrong shape. Runs are slower.
        retry_delay: Seconds until a device that failed is first tried again. The delay doubles
            with each failure, up to `max_retry_delay`.
        optimized_model_filepath: Where to write a copy of the model, and of its external data.

    The fields from `inter_op_num_threads` on are onnxruntime's, and change nothing here.
    """

    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    intra_op_num_threads: int = 0
    enable_cpu_mem_arena: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str | os.PathLike[str] = "epkit_profile"
    enable_compile_cache: bool = True
    max_specializations: int = 16
    placement_policy: Literal["priority", "fastest"] = "priority"
    check_providers: bool = False
    retry_delay: float = 1.0
    max_retry_delay: float = 60.0
    optimized_model_filepath: str | os.PathLike[str] = ""

    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    _config: dict[str, str] = field(default_factory=dict, repr=False)
    _dimensions: dict[str, int] = field(default_factory=dict, repr=False)
    _denotations: dict[str, int] = field(default_factory=dict, repr=False)
    _rules: tuple[NodeRule, ...] = field(default=(), repr=False)
    _buckets: dict[str, Buckets] = field(default_factory=dict, repr=False)
    _providers: tuple[tuple[str, Mapping[str, Any]], ...] = field(default=(), repr=False)
    _weights: Weights = field(default_factory=Weights, repr=False, compare=False)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """Options that an earlier release pickled lack the later fields."""
        SessionOptions.__init__(self)
        for name, value in state[1].items():
            setattr(self, name, value)

    def pin_nodes(
        self, provider: str, *, names: Iterable[str] = (), ops: Iterable[str] = ()
    ) -> None:
        """Let only this provider take the nodes of these names, and those of these operators.

        A name may have the wildcards `*` and `?`. A later pin or exclusion overrides earlier ones.
        """
        self._rules += (_node_rule(provider, names, ops, pins=True),)

    def exclude_nodes(
        self, provider: str, *, names: Iterable[str] = (), ops: Iterable[str] = ()
    ) -> None:
        """Keep nodes off this provider. They are chosen as for `pin_nodes`."""
        self._rules += (_node_rule(provider, names, ops, pins=False),)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Set an entry that providers see in `Settings.config`."""
        if key in _REFUSED_ENTRIES and str(value) not in ("", "0", "ONNX"):
            raise InvalidOption(f"{key} = {value!r} is not supported: {_REFUSED_ENTRIES[key]}")
        self._config[str(key)] = str(value)

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._config:
            raise _NoEntry(f"there is no session config entry {key!r}")
        return self._config[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fix the size of every input dimension of that name."""
        _check_dimension(name, size)
        self._dimensions[name] = int(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Fix the size of every input dimension with that denotation, in any letter case."""
        _check_dimension(denotation, size)
        self._denotations[denotation.upper()] = int(size)

    def add_dimension_buckets(
        self,
        name: str,
        sizes: Iterable[int],
        *,
        fill: Mapping[str, bool | int | float | str] | None = None,
        trim: Mapping[str, Iterable[int]] | None = None,
    ) -> None:
        """Pad the feeds along this dimension to the next of `sizes`, and trim the results.

        A provider that needs static shapes then compiles once for each size. The model must
        ignore the padding, which `epkit verify --bucket` checks.

        Args:
            fill: What to pad an input with, by its name. The others are padded with zeros.
            trim: The axes of an output that have this dimension, where epkit cannot tell.
        """
        self._buckets[name] = checked_buckets(name, sizes, fill, trim)

    def add_provider(self, name: str, options: Mapping[str, Any]) -> None:
        """Extend the list of providers that a session uses if it is given none."""
        read_requests([*self._providers, (name, options)], None)
        self._providers += ((name, dict(options or {})),)

    def add_provider_for_devices(
        self, ep_devices: Sequence[OrtEpDevice], options: Mapping[str, Any]
    ) -> None:
        """`add_provider` for devices from `get_ep_devices`. The provider uses the first of them."""
        listed = ep_devices if isinstance(ep_devices, Sequence) else ()
        names = {getattr(each, "ep_name", None) for each in listed}
        if len(names) != 1 or None in names:
            raise InvalidOption(f"expected a list of one provider's devices, not {ep_devices!r}")
        self.add_provider(listed[0].ep_name, {**listed[0].ep_options, **(options or {})})

    def has_providers(self) -> bool:
        return bool(self._providers)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Replace the weight of that name. A session copies it as it starts."""
        added = _with_tensors(self._weights.initializers, [name], [value])
        self._weights = replace(self._weights, initializers=added)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Like `add_initializer` for lists of names and tensors. The model must have them all."""
        added = _with_tensors(self._weights.external_initializers, names, values)
        self._weights = replace(self._weights, external_initializers=added)

    def add_external_initializers_from_files_in_memory(
        self, locations: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Read the external data of these locations from the buffers."""
        files = dict(self._weights.data_files)
        try:
            for name, buffer, length in zip(locations, buffers, lengths, strict=True):
                files[os.fspath(name)] = memoryview(buffer).cast("B")[:length].tobytes()
        except (TypeError, ValueError) as error:
            raise InvalidOption(f"expected a name, a buffer and a length each: {error}") from None
        self._weights = replace(self._weights, data_files=files)

    def register_custom_ops_library(self, path: str | os.PathLike[str]) -> None:
        """Name a library of onnxruntime's custom operators, for a provider that can load it.

        The paths become the config entry `session.custom_ops_libraries`, joined as in `PATH`.
        """
        if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
            raise InvalidOption(f"there is no library of custom operators at {path!r}")
        paths = (self._config.get(_CUSTOM_OPS), os.path.abspath(path))
        self._config[_CUSTOM_OPS] = os.pathsep.join(filter(None, paths))


def checked_copy(options: SessionOptions | None) -> SessionOptions:
    if options is None:
        options = SessionOptions()
    if not isinstance(options, SessionOptions):
        kind = f"{type(options).__module__}.{type(options).__name__}"
        raise InvalidOption(f"sess_options must be an epkit.SessionOptions, not a {kind}")
    for name, number, low, high in (
        ("graph_optimization_level", numbers.Integral, 0, 99),
        ("intra_op_num_threads", numbers.Integral, -1, _MAX_THREADS),
        ("max_specializations", numbers.Integral, 1, float("inf")),
        ("retry_delay", numbers.Real, 0, float("inf")),
        ("max_retry_delay", numbers.Real, 0, float("inf")),
    ):
        _check_number(name, getattr(options, name), number, low, high)
    if not isinstance(options.profile_file_prefix, str | os.PathLike):
        raise InvalidOption(
            f"profile_file_prefix must be a path, not {options.profile_file_prefix!r}"
        )
    if not isinstance(options.placement_policy, str) or options.placement_policy not in _POLICIES:
        raise InvalidOption(
            f"placement_policy must be one of {_POLICIES}, not {options.placement_policy!r}"
        )
    config = dict(options._config)
    if os.environ.get("EPKIT_STRICT") == "1":
        config["session.disable_cpu_ep_fallback"] = "1"
    return replace(
        options,
        _config=config,
        _dimensions=dict(options._dimensions),
        _denotations=dict(options._denotations),
        _buckets=options._buckets | buckets_from_environment(),
    )


def _with_tensors(
    earlier: Mapping[str, Array], names: Sequence[str], values: Sequence[OrtValue]
) -> dict[str, Array]:
    if len(names) != len(values):
        raise InvalidOption(f"there are {len(names)} names for {len(values)} initializers")
    tensors = dict(earlier)
    for name, value in zip(names, values, strict=True):
        if not (isinstance(name, str) and isinstance(value, OrtValue) and value.is_tensor()):
            raise InvalidOption(
                f"an initializer is a name and an OrtValue, not {name!r}: {value!r}"
            )
        if name in tensors:
            raise InvalidOption(f"the initializer {name!r} has been added already")
        tensors[name] = value.numpy()
    return tensors


def _node_rule(provider: str, names: Iterable[str], ops: Iterable[str], *, pins: bool) -> NodeRule:
    rule = NodeRule(resolve_or_import(provider), pins, _texts("names", names), _texts("ops", ops))
    if not rule.names and not rule.ops:
        raise InvalidOption("give the names or the ops of the nodes")
    return rule


def _texts(name: str, given: Iterable[str]) -> frozenset[str]:
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [None]
    if not all(isinstance(item, str) and item for item in items):
        raise InvalidOption(f"{name} must be a list of texts, not {given!r}")
    return frozenset(map(str, items))


def _check_dimension(name: str, size: int) -> None:
    if not (isinstance(name, str) and name):
        raise InvalidOption(f"a dimension's name or denotation must be some text, not {name!r}")
    _check_number(f"dimension {name!r}", size, numbers.Integral, 0, 2**62)


def _check_number(name: str, value: float, kind: type, low: float, high: float) -> None:
    if not (isinstance(value, kind) and low <= value <= high):
        what = "an integer" if kind is numbers.Integral else "a number"
        span = f"of at least {low}" if high == float("inf") else f"from {low} to {high}"
        raise InvalidOption(f"{name} must be {what} {span}, not {value!r}")


def context_of(
    options: SessionOptions,
    model: object,
    diagnostics: SessionDiagnostics,
    *,
    strict: bool,
    fails_over: bool,
) -> SessionContext:
    """What the rest of core needs to know of options that have been checked."""
    cache = CacheFolder.from_environment() if options.enable_compile_cache else None
    return SessionContext(
        settings=Settings(
            threads=max(0, int(options.intra_op_num_threads)),
            optimize=options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL,
            keep_memory=bool(options.enable_cpu_mem_arena),
            model_path=os.path.abspath(model) if isinstance(model, str | os.PathLike) else None,
            config=MappingProxyType(options._config),
        ),
        constraints=Constraints(
            options._dimensions, {}, options._denotations, options._rules, options._buckets
        ),
        strict=strict or options._config.get("session.disable_cpu_ep_fallback") == "1",
        fails_over=fails_over,
        seeks_fastest=options.placement_policy == "fastest",
        checks_providers=bool(options.check_providers or os.environ.get(_CHECK_VARIABLE) == "1"),
        max_specializations=options.max_specializations,
        retry_delay=options.retry_delay,
        max_retry_delay=options.max_retry_delay,
        cache=cache if cache is not None and cache.limit else None,
        diagnostics=diagnostics,
    )


class RunOptions:
    """Options for one or more runs. Other attributes than `terminate` change nothing."""

    __slots__ = (
        "_cancel_flag",
        "_config",
        "_shrinks",
        "log_severity_level",
        "log_verbosity_level",
        "logid",
        "only_execute_path_to_fetches",
    )

    def __init__(self) -> None:
        self._cancel_flag = bytearray(1)
        self._config: dict[str, str] = {}
        self._shrinks = False
        self.log_severity_level = -1
        self.log_verbosity_level = 0
        self.logid = ""
        self.only_execute_path_to_fetches = False

    @property
    def terminate(self) -> bool:
        """Set this from any thread, and the runs that use these options raise `Cancelled`."""
        return bool(self._cancel_flag[0])

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._cancel_flag[0] = bool(value)

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Providers see these. `memory.enable_memory_arena_shrinkage` frees working memory."""
        self._config[str(key)] = str(value)
        self._shrinks = bool(self._config.get("memory.enable_memory_arena_shrinkage"))

    def add_active_adapter(self, *_: object) -> NoReturn:
        raise InvalidOption("LoRA adapters are not supported; feed the adapter's weights as inputs")

    def get_run_config_entry(self, key: str) -> str:
        if key not in self._config:
            raise _NoEntry(f"there is no run config entry {key!r}")
        return self._config[key]


def set_default_logger_severity(severity: int) -> None:
    """Set the level of the logger `epkit`, from 0 (verbose) to 4 (fatal)."""
    _check_number("the severity", severity, numbers.Integral, 0, len(_LOG_LEVELS) - 1)
    core_logger.setLevel(_LOG_LEVELS[severity])
