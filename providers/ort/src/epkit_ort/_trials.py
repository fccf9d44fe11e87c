"""What onnxruntime makes of a node, found by having it open a model of that node alone.

So no table of its operators is kept here. Importing this module imports onnx.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import epkit_toolkit as toolkit
from epkit import sdk
from epkit_ort import _accelerators, _export
from epkit_ort._errors import cause_of

if TYPE_CHECKING:
    from epkit_ort._backend import Backend

_PRECOMPILED = "com.microsoft.EPContext"
_NAME = "node"
_ELEMENT_TYPES = {str(dtype): dtype for dtype in sdk.DataType}
_SILENT = 4


class Trials:
    """Tries each kind of node once, on onnxruntime's CPU provider.

    An accelerator is never tried: it may compile for minutes, and what it leaves goes to the CPU.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._accelerated = _accelerators.operators_of(backend.accelerators)
        self._refusals: dict[Hashable, str | None] = {}
        self._types: dict[Hashable, Sequence[sdk.ValueType | None] | None] = {}

    def refusal(self, node: sdk.Node, opsets: Mapping[str, int]) -> str | None:
        if node.op == _PRECOMPILED:
            source = node.attributes.get("source", "another provider")
            missing = f"it was precompiled by {source}, which the option `provider` must name"
            return None if self._backend.accelerators else missing
        if any(value.type is None for value in node.reads()):
            return "the type of an input is not known"
        if not node.domain and node.version > _export.newest_opset():
            return (
                f"the installed onnxruntime has operators only up to opset {_export.newest_opset()}"
            )
        if any(node.bodies()):
            return self._refusal_with_bodies(node)
        if (key := (_kind_of(node), opsets.get(""))) not in self._refusals:
            self._refusals[key] = self._try(node, opsets)
        return self._refusals[key]

    def output_types(self, node: sdk.Node) -> Sequence[sdk.ValueType | None] | None:
        """Without shapes, which epkit would rely on, and onnxruntime does not."""
        is_typed = all(value.type is not None for value in node.reads())
        if not is_typed or node.op == _PRECOMPILED or toolkit.has_microsoft_schema(node):
            return None
        if (key := _kind_of(node)) not in self._types:
            opsets = next((body.opsets for body in node.bodies()), {"": _export.newest_opset()})
            try:
                found = (_read_type(each.type) for each in self._open(node, opsets).outputs_meta)
                self._types[key] = [next(found) if value else None for value in node.outputs]
            except Exception:  # `refusal` gives the reason.
                sdk.reraise_interruption()
                self._types[key] = None
        return self._types[key]

    def _try(self, node: sdk.Node, opsets: Mapping[str, int]) -> str | None:
        try:
            session = self._open(node, opsets)
            if (node.domain, node.op_type) not in self._accelerated:
                session.initialize_session([_accelerators.CPU], [{}], set())
        except Exception as error:
            sdk.reraise_interruption()
            return _reason(error, node)
        return None

    def _refusal_with_bodies(self, node: sdk.Node) -> str | None:
        if node.domain and self.output_types(node) is None:
            return "onnxruntime does not know this operator, or finds the node invalid"
        for body in node.bodies():
            for inner in body.nodes:
                if (reason := self.refusal(inner, body.opsets)) is not None:
                    return f"in its body, {inner.op}: {reason}"
        return None

    def _open(self, node: sdk.Node, opsets: Mapping[str, int]) -> Any:
        """A session that has checked the node and inferred its types, but has no kernel yet."""
        options = self._backend.session_options()
        options.intra_op_num_threads = 1
        options.log_severity_level = _SILENT
        model = _export.serialized(_export.to_onnx(_alone(node, opsets))[0])
        return self._backend.runtime.InferenceSession(options, model, False, False)


def _alone(node: sdk.Node, opsets: Mapping[str, int]) -> sdk.Graph:
    """The node, with inputs in place of its constants, and nothing known but their types."""
    inputs = tuple(
        value and sdk.Value(f"input {position}", _without_shape(value.type))
        for position, value in enumerate(node.inputs)
    )
    outputs = tuple(
        value and sdk.Value(f"output {position}") for position, value in enumerate(node.outputs)
    )
    node = dataclasses.replace(node, name=_NAME, inputs=inputs, outputs=outputs)
    return sdk.Graph("trial", tuple(node.reads()), tuple(node.writes()), (node,), opsets)


def _kind_of(node: sdk.Node) -> Hashable:
    types = tuple(value and _without_shape(value.type) for value in node.inputs)
    return node.op, node.version, types, tuple(map(bool, node.outputs)), *_attributes_of(node)


def _attributes_of(node: sdk.Node) -> Iterator[Hashable]:
    for name, value in node.attributes.items():
        items = value if isinstance(value, tuple) else (value,)
        yield name, tuple(each.dtype if isinstance(each, np.ndarray) else each for each in items)


def _without_shape(declared: sdk.ValueType | None) -> sdk.ValueType | None:
    return sdk.TensorType(declared.dtype) if isinstance(declared, sdk.TensorType) else declared


def _reason(error: Exception, node: sdk.Node) -> str:
    cause = cause_of(error)
    if "Could not find an implementation" in cause:
        types = dict.fromkeys(str(value.dtype or value.type) for value in node.reads())
        return f"onnxruntime has no kernel for version {node.version} on {', '.join(types)}"
    if "is not a registered function/op" in cause or "No Op registered" in cause:
        return "onnxruntime does not know this operator"
    return f"onnxruntime says: {cause}"


def _read_type(text: str) -> sdk.ValueType | None:
    """Read onnxruntime's `seq(tensor(float))` and the like."""
    match = re.fullmatch(r"(\w+)\((.*)\)", text)
    kind, inner = match.groups() if match else ("", "")
    key, _, value = inner.partition(",")
    if kind == "tensor" and inner in _ELEMENT_TYPES:
        return sdk.TensorType(_ELEMENT_TYPES[inner])
    if kind == "map" and key in _ELEMENT_TYPES:
        return sdk.MapType(_ELEMENT_TYPES[key], _read_type(value))
    if kind == "seq":
        return sdk.SequenceType(_read_type(inner))
    return sdk.OptionalType(_read_type(inner)) if kind == "optional" else None
