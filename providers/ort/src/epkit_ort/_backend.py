"""The provider's state for one session: how onnxruntime's sessions are opened."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from epkit import sdk
from epkit_ort import _library, _logs
from epkit_ort._accelerators import Accelerator
from epkit_ort._errors import cause_of, opening_error
from epkit_ort._model import Model
from epkit_ort._options import Options

if TYPE_CHECKING:
    from epkit_ort._trials import Trials

_CUSTOM_OPS = "session.custom_ops_libraries"
_RECORD_ASSIGNMENT = "session.record_ep_graph_assignment_info"
_NOT_PASSED_ON = (
    _CUSTOM_OPS,
    _RECORD_ASSIGNMENT,
    "session.disable_cpu_ep_fallback",  # In epkit, this means `strict`.
    "session.use_external_initializer_file_buffers_directly",  # The weights are only lent.
)
_CONTEXT_PATH = "ep.context_file_path"


class Backend:
    """Opens onnxruntime's sessions with the options and the settings of one of epkit's.

    Attributes:
        is_profiling: Kernel times are wanted.
    """

    def __init__(
        self, accelerators: Sequence[Accelerator], options: Options, settings: sdk.Settings
    ) -> None:
        self.runtime = _library.load()
        self.accelerators = accelerators
        self.is_profiling = False
        self._settings = settings
        paths = os.pathsep.join([settings.config.get(_CUSTOM_OPS, ""), options.custom_ops or ""])
        self._libraries = list(dict.fromkeys(filter(None, paths.split(os.pathsep))))
        self._trials: Trials | None = None
        _logs.connect(self.runtime)
        # This shows a bad library now, and keeps the good ones loaded between sessions.
        self._loaded_libraries = self.session_options()

    def trials(self) -> Trials:
        from epkit_ort._trials import Trials

        self._trials = self._trials or Trials(self)
        return self._trials

    def session_options(self) -> Any:
        """What decides which nodes onnxruntime can run."""
        options = self.runtime.SessionOptions()
        options.logid = "epkit"
        options.log_severity_level = _logs.severity
        if not self._settings.optimize:
            options.graph_optimization_level = self.runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            for library in self._libraries:
                options.register_custom_ops_library(library)
            for key, value in self._settings.config.items():
                if key not in _NOT_PASSED_ON:
                    options.add_session_config_entry(key, value)
        except Exception as error:
            sdk.reraise_interruption()
            raise sdk.InvalidOption(cause_of(error)) from error
        return options

    def open(self, model: Model, profile_prefix: str | None) -> Any:
        """A session of onnxruntime's extension module, which never falls back during a run."""
        options, weights = self._options_for(model, profile_prefix), model.read_weights()
        profiling = profile_prefix is not None
        passed = [each.options_for(model.digest, profiling=profiling) for each in self.accelerators]
        try:
            if weights:
                buffers = list(weights.values())
                options.add_external_initializers_from_files_in_memory(
                    list(weights), buffers, list(map(len, buffers))
                )
            session = self._start(model, options, passed)
        except Exception as error:
            sdk.reraise_interruption()
            raise opening_error(error) from error
        if missing := [a.name for a in self.accelerators if a.name not in session.get_providers()]:
            raise sdk.CompileError(
                f"onnxruntime could not start {missing[0]}, whose own libraries may be missing"
            )
        return session

    def has_profiling_options(self) -> bool:
        """Whether an accelerator that was opened for a profile goes on profiling after it."""
        return any(
            each.options_for("", profiling=True) != each.options_for("", profiling=False)
            for each in self.accelerators
        )

    def _start(self, model: Model, options: Any, passed: list[dict[str, str]]) -> Any:
        """Plugins are added by device and the others by name. One session cannot do both."""
        names = [each.name for each in self.accelerators]
        if all(each.device is not None for each in self.accelerators):
            for accelerator, own in zip(self.accelerators, passed, strict=True):
                options.add_provider_for_devices([accelerator.device], own)
            names, passed = [], []
        session = self.runtime.InferenceSession(options, model.skeleton, False, False)
        session.initialize_session(names, passed, set())
        return session

    def _options_for(self, model: Model, profile_prefix: str | None) -> Any:
        options, settings = self.session_options(), self._settings
        options.intra_op_num_threads = settings.threads
        options.enable_cpu_mem_arena = settings.keep_memory
        if profile_prefix is not None:
            options.enable_profiling = True
            options.profile_file_prefix = profile_prefix
        options.add_session_config_entry(_RECORD_ASSIGNMENT, "1")
        defaults = {}
        if not model.is_alone:  # Spinning threads would take the cores from the next partition.
            defaults["session.force_spinning_stop"] = "1"
        if settings.model_path is not None:  # A precompiled node may name a file beside the model.
            defaults[_CONTEXT_PATH] = settings.model_path
        for key in defaults.keys() - settings.config.keys():
            options.add_session_config_entry(key, defaults[key])
        return options
