"""The options of a provider and of its sessions, from onnxruntime's config entries."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping

import epkit
from epkit._planning import buckets
from epkit._plugins import requests
from epkit._plugins.options import convert
from epkit._plugins.plugin import suggest
from epkit.errors import InvalidOption

_OWN = "epkit."
_SESSION_OPTIONS = {
    "check_providers": bool,
    "enable_compile_cache": bool,
    "enable_cpu_mem_arena": bool,
    "enable_profiling": bool,
    "intra_op_num_threads": int,
    "max_retry_delay": float,
    "max_specializations": int,
    "profile_file_prefix": str,
    "retry_delay": float,
}
# Each would act on every group as if that were a whole model.
_VARIABLES = {
    requests.VARIABLE: "would replace the provider that onnxruntime was given",
    buckets.VARIABLE: "would pad values in the middle of the model",
}


def read_options(
    name: str, entries: Mapping[str, str]
) -> tuple[dict[str, str], epkit.SessionOptions]:
    """The options that were given to the provider that onnxruntime knows as `name`."""
    for variable, effect in _VARIABLES.items():
        if os.environ.get(variable, "").strip():
            raise InvalidOption(f"{variable} {effect}. Remedy: unset it.")
    if entries.get("ep.context_enable") == "1":
        raise InvalidOption(
            "an epkit provider writes no EPContext model. Remedy: leave ep.context_enable out; "
            "epkit's compile cache keeps what was compiled."
        )
    prefix = f"ep.{name.lower()}."
    own: dict[str, str] = {}
    session = epkit.SessionOptions()
    for key, value in entries.items():
        if key.startswith(prefix + _OWN):
            _set(session, key.removeprefix(prefix + _OWN), value)
        elif key.startswith(prefix):
            own[key.removeprefix(prefix)] = value
        elif not key.startswith("ep."):
            with contextlib.suppress(InvalidOption):  # Then it is onnxruntime's affair alone.
                session.add_session_config_entry(key, value)
    return own, session


def _set(session: epkit.SessionOptions, name: str, value: str) -> None:
    if name not in _SESSION_OPTIONS:
        known = [_OWN + each for each in _SESSION_OPTIONS]
        hint = suggest(_OWN + name, known)
        raise InvalidOption(f"unknown option {_OWN + name!r}{hint}; there are: {', '.join(known)}")
    setattr(session, name, convert(_OWN + name, value, _SESSION_OPTIONS[name]))
