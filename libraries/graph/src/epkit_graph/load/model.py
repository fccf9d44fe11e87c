"""Loads a model from a path, from bytes or from a `ModelProto`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError

from epkit_graph.errors import InvalidModel, OutOfMemory, UnsupportedModel
from epkit_graph.ir.graph import Graph, Value
from epkit_graph.ir.limits import MAX_NESTING
from epkit_graph.ir.protos import read_type, text
from epkit_graph.ir.types import Dim, Shape, TensorType, ValueType
from epkit_graph.load import wire
from epkit_graph.load.building import Functions, GraphBuilder, Scope, read_opsets
from epkit_graph.load.calls import read_functions
from epkit_graph.load.storage import ExternalFiles, FileStorage, MemoryStorage, Storage
from epkit_graph.load.tensors import TensorReader
from epkit_graph.support.collector import full_collections_postponed_if_large
from epkit_graph.support.frozen import frozen
from epkit_platform import absolute

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto

_FIRST_IR_WITH_OPSETS = 3
_FIRST_IR_WITH_OVERRIDES = 4


@frozen()
class Metadata:
    """What a model says about itself, named as onnxruntime's `ModelMetadata` names it."""

    producer_name: str
    producer_version: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    ir_version: int
    custom_metadata_map: Mapping[str, str]


@frozen(eq=False)
class Model:
    """A checked model, not yet inferred or folded.

    Attributes:
        graph: Its inputs include the overridable initializers.
        defaults: The constant that stands for each such input when it is not fed.
        denotations: For each input that has any, those of its dimensions by axis.
        declared_outputs: The types that the model gives its outputs. Their shapes may be stale.
        external_files: The files that hold its external data.
    """

    graph: Graph
    defaults: Mapping[str, Value]
    denotations: Mapping[str, Mapping[int, str]]
    declared_outputs: tuple[ValueType | None, ...]
    functions: Functions
    metadata: Metadata
    path: str | None
    external_files: tuple[str, ...]
    _release: Callable[[], None] = field(repr=False)

    def output_types(self, refined: Graph) -> tuple[ValueType | None, ...]:
        """The types to show users: as declared, completed and corrected by what was inferred."""
        pairs = zip(self.declared_outputs, refined.outputs, strict=True)
        return tuple(_reported_type(declared, value.type) for declared, value in pairs)

    def close(self) -> None:
        """Close the model's files. Large constants cannot be read afterwards."""
        self._release()


def load_model(source: ModelSource, *, data_folder: str | os.PathLike[str] | None = None) -> Model:
    """Read and check a model. External data is looked for in `data_folder`, or beside the model."""
    path = absolute(source) if isinstance(source, str | os.PathLike) else None
    files = ExternalFiles(path, absolute(data_folder) if data_folder else None)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(files.close)
        opened: Storage | onnx.ModelProto
        if path is not None:
            opened = cleanup.enter_context(contextlib.closing(FileStorage(path)))
        elif isinstance(source, bytes | bytearray | memoryview):
            opened = MemoryStorage(bytes(source))
        elif isinstance(source, onnx.ModelProto):
            opened = source
        else:
            raise InvalidModel(
                f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}"
            )
        model = read_model(opened, files, path)
        cleanup.pop_all()
        return model


def read_model(source: Storage | onnx.ModelProto, files: ExternalFiles, path: str | None) -> Model:
    """`load_model` for files that are open already. On success, the model closes them."""
    storage = None if isinstance(source, onnx.ModelProto) else source

    def release() -> None:
        files.close()
        if storage is not None:
            storage.close()

    subject = "the model" if path is None else path
    try:
        proto = source if storage is None else _parse(storage, subject)
        assert isinstance(proto, onnx.ModelProto)
        if not proto.HasField("graph"):
            raise InvalidModel(f"{subject} is not an ONNX model: it holds no graph")
        tensors = TensorReader(storage, files)
        opsets = read_opsets(proto.opset_import)
        if not opsets and 0 < proto.ir_version < _FIRST_IR_WITH_OPSETS:
            opsets[""] = 1
        functions = read_functions(proto, opsets, tensors)
        with full_collections_postponed_if_large(len(proto.graph.node)):
            graph, defaults = _main_graph(proto, GraphBuilder(opsets, tensors, functions))
    except MemoryError as error:
        if isinstance(error, OutOfMemory):
            raise
        raise OutOfMemory(f"{subject} does not fit in memory") from None
    return Model(
        graph=graph,
        defaults=defaults,
        denotations=_denotations(proto.graph),
        declared_outputs=tuple(read_type(info.type) for info in proto.graph.output),
        functions=functions,
        metadata=_metadata(proto),
        path=path,
        external_files=files.paths,
        _release=release,
    )


def _parse(storage: Storage, subject: str) -> onnx.ModelProto:
    _refuse_other_formats(storage.read(0, min(storage.size, 256)).tobytes(), subject)
    try:
        return onnx.ModelProto.FromString(wire.skeleton(storage))
    except InvalidModel as error:
        raise InvalidModel(f"{subject} is not a whole ONNX model: {error.cause}") from None
    except DecodeError as error:
        raise InvalidModel(
            f"{subject} is not an ONNX model, is damaged, or nests graphs deeper than the limit "
            f"of {MAX_NESTING} ({error})"
        ) from None


def _refuse_other_formats(head: bytes, subject: str) -> None:
    """Raise a helpful error for the kinds of file that are often mistaken for a model."""
    if not head:
        raise InvalidModel(f"{subject} is empty")
    if head[4:8] == b"ORTM":
        raise UnsupportedModel(
            f"{subject} is in onnxruntime's own .ort format, which only onnxruntime can run. "
            "Load the .onnx model it was converted from."
        )
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith(b"version https://git-lfs"):
        raise InvalidModel(
            f"{subject} is a Git LFS pointer, not the model it points to. "
            "Run `git lfs pull` in its repository."
        )
    if start.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        raise InvalidModel(
            f"{subject} is an HTML or XML page, not a model. Download it again from the link to "
            "the raw file, not from the page that shows it."
        )
    if head.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        raise InvalidModel(
            f"{subject} is an archive, not an ONNX model. Unpack it or, if it is a framework's "
            "checkpoint, export that to ONNX."
        )


def _main_graph(model: onnx.ModelProto, builder: GraphBuilder) -> tuple[Graph, dict[str, Value]]:
    proto = model.graph
    initializers = builder.initializers(proto)
    scope = Scope()
    inputs, defaults = [], {}
    for info in proto.input:
        declared = read_type(info.type)
        default = initializers.get(info.name)
        if default is None:
            value = Value(builder.value_name(info.name), declared)
        elif model.ir_version < _FIRST_IR_WITH_OVERRIDES:
            continue  # Such models had to list every weight as an input.
        else:
            value = Value(default.name, _overridable_type(declared, default))
            defaults[value.name] = default
        scope.define(info.name, value)
        inputs.append(value)
    scope.values = {**initializers, **scope.values}

    nodes = builder.nodes(proto.node, scope, [*proto.value_info, *proto.output])
    outputs = tuple(scope.require(info.name) for info in proto.output)
    return Graph(text(proto.name), tuple(inputs), outputs, nodes, builder.opsets), defaults


def _denotations(graph: onnx.GraphProto) -> dict[str, dict[int, str]]:
    found: dict[str, dict[int, str]] = {}
    for info in graph.input:
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if dim.denotation:
                found.setdefault(text(info.name), {})[axis] = text(dim.denotation)
    return found


def _overridable_type(declared: ValueType | None, default: Value) -> ValueType | None:
    """A type that holds for the default as well as for any feed that passes the checks."""
    if declared is None:
        return default.type
    if not isinstance(declared, TensorType) or declared.dtype != default.dtype:
        raise InvalidModel(
            f"the input {default.name!r} is a {declared}, but its initializer is a {default.type}"
        )
    return declared if _agree(declared.shape, default.shape) else default.type


def _agree(first: Shape | None, second: Shape | None) -> bool:
    if first is None or second is None:
        return True
    return len(first) == len(second) and all(
        a == b or not (isinstance(a, int) and isinstance(b, int))
        for a, b in zip(first, second, strict=True)
    )


def _reported_type(declared: ValueType | None, inferred: ValueType | None) -> ValueType | None:
    if not isinstance(inferred, TensorType):
        return declared or inferred
    if not isinstance(declared, TensorType) or declared.shape is None:
        return inferred
    if inferred.shape is None:
        return TensorType(inferred.dtype, declared.shape)
    if not _agree(declared.shape, inferred.shape):
        return inferred
    return TensorType(inferred.dtype, tuple(map(_reported_dim, declared.shape, inferred.shape)))


def _reported_dim(declared: Dim, inferred: Dim) -> Dim:
    return inferred if declared is None or isinstance(inferred, int) else declared


def _metadata(proto: onnx.ModelProto) -> Metadata:
    return Metadata(
        producer_name=text(proto.producer_name),
        producer_version=text(proto.producer_version),
        graph_name=text(proto.graph.name),
        graph_description=text(proto.graph.doc_string),
        domain=text(proto.domain),
        description=text(proto.doc_string),
        version=proto.model_version,
        ir_version=proto.ir_version,
        custom_metadata_map={text(entry.key): text(entry.value) for entry in proto.metadata_props},
    )
