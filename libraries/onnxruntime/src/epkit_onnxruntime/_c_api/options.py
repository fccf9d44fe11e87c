"""`OrtSessionOptions`."""

from __future__ import annotations

import copy
import dataclasses

import epkit
from epkit.errors import InvalidOption
from epkit_onnxruntime._c_api.callbacks import FALLBACK_CALLBACK, LOG_FUNCTION, Callback, callback

_SHORT_NAMES = (
    *("azure", "coreml", "cuda", "dml", "migraphx", "nvtensorrtrtx", "openvino"),
    *("qnn", "snpe", "vitisai", "webgpu", "webnn", "xnnpack"),
)
"""How onnxruntime's C API names providers. Like the long names, they need not be installed."""


@dataclasses.dataclass
class Options:
    settings: epkit.SessionOptions = dataclasses.field(default_factory=epkit.SessionOptions)
    strict: bool = False
    log: Callback | None = None
    on_fallback: Callback | None = None

    def copy(self) -> Options:
        weights = self.settings._weights  # Immutable, and large.
        settings = copy.deepcopy(self.settings, {id(weights): weights})
        return dataclasses.replace(self, settings=settings)

    def append_provider(self, name: str, options: dict[str, str]) -> None:
        is_short = name.lower() in _SHORT_NAMES
        self.settings.add_provider(f"{name}ExecutionProvider" if is_short else name, options)

    def has_entry(self, key: str) -> bool:
        return key in self.settings._config

    def set_optimization_level(self, level: int) -> None:
        try:
            self.settings.graph_optimization_level = epkit.GraphOptimizationLevel(level)
        except ValueError as error:
            raise InvalidOption(str(error)) from None

    def set_log_function(self, address: int, parameter: int) -> None:
        self.log = callback(LOG_FUNCTION, address, parameter)

    def set_fallback_callback(self, address: int, user_data: int) -> None:
        self.on_fallback = callback(FALLBACK_CALLBACK, address, user_data)
