"""Choosing the source for what a user passed as a model."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, TypeAlias

from epkit._plugins.requests import Requests
from epkit._session.cached_source import MAX_MODEL_BYTES, CachedSource
from epkit._session.compiled_source import CompiledSource
from epkit._session.interface import Sizes
from epkit._session.origin import Origin
from epkit._session.stored_source import Context, StoredSource
from epkit_graph.load.storage import absolute
from epkit_graph.support.interruptions import reraise_interruption

if TYPE_CHECKING:
    from epkit._session.source import Source
    from epkit_graph.load.model import ModelSource

AnySource: TypeAlias = "Source | StoredSource"

_MAX_MESSAGE_BYTES = (1 << 31) - 1


def as_path_or_bytes(model: ModelSource) -> str | bytes | None:
    """What stays the same whatever its owner does next; `None` for anything else."""
    if isinstance(model, str | os.PathLike):
        return absolute(model)
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    onnx = sys.modules.get("onnx")
    if onnx is None or not isinstance(model, onnx.ModelProto):
        return None
    from google.protobuf.message import EncodeError

    try:
        data: bytes = model.SerializeToString()
    except (EncodeError, ValueError):  # Protobuf writes no message above 2 GiB.
        reraise_interruption()
        return None
    return data if 0 < len(data) <= _MAX_MESSAGE_BYTES else None


def open_source(
    model: ModelSource, frozen: str | bytes | None, requests: Requests, context: Context
) -> AnySource:
    """`frozen` is what `as_path_or_bytes` made of the model."""
    if frozen is None:
        return _load(model, context)
    origin = Origin.of(frozen)
    try:
        if origin.is_compiled_file():
            origin.close()
            return CompiledSource(frozen, context)
        # Whoever holds a ModelProto has paid for importing onnx, and often made it for one use.
        is_stored = isinstance(model, str | os.PathLike | bytes | bytearray | memoryview)
        if is_stored and context.store is not None and origin.size <= MAX_MODEL_BYTES:
            return CachedSource(origin, context, context.store, requests)
        return _load(origin, context)
    except BaseException:
        origin.close()
        raise


def _load(model: ModelSource | Origin, context: Context) -> Source:
    from epkit._session.source import Source
    from epkit_graph.load.model import load_model  # Slow: these import onnx.

    loaded = model.load() if isinstance(model, Origin) else load_model(model)
    return Source(loaded, context, Sizes.of(context.options))
