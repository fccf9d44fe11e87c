"""epkit as an `onnx.backend`, for onnx's test runner and for tools written against that interface.

Keyword arguments that `InferenceSession` knows, such as `providers` and `strict`, are passed on.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from epkit._api.session import InferenceSession
from epkit.errors import InvalidInput, InvalidOption
from epkit.sdk import DataType

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run",
    "run_model",
    "run_node",
    "supports_device",
]

# onnx's test runner passes keywords of its own, such as tolerances.
_SESSION_KEYWORDS = ("sess_options", "providers", "provider_options", "strict")


class BackendRep(base.BackendRep):
    """A prepared model."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict by name, a list in the model's order, or a lone array."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [each.name for each in self.session.get_inputs()]
            if len(values) > len(names):
                raise InvalidInput(f"got {len(values)} inputs, and the model takes {names}")
            inputs = dict(zip(names, values, strict=False))
        return tuple(self.session.run(None, inputs, kwargs.get("run_options")))


class Backend(base.Backend):
    """Tensors come and go as host arrays, so the one device is `"CPU"`, whoever computes."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise InvalidOption(f"the device must be 'CPU', not {device!r}; choose with providers=")
        chosen = {keyword: kwargs[keyword] for keyword in _SESSION_KEYWORDS if keyword in kwargs}
        return BackendRep(InferenceSession(model, **chosen))

    @classmethod
    def run_model(
        cls, model: Any, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        prepared = cls.prepare(model, device, **kwargs)
        with prepared.session:
            return prepared.run(inputs, **kwargs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node on arrays, at `opset_version` or else the newest."""
        names = [name for name in node.input if name]
        if len(inputs) != len(names):
            raise InvalidInput(f"got {len(inputs)} inputs, and the node takes {names}")
        feeds = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True)}
        graph = onnx.helper.make_graph(
            [node],
            node.op_type,
            [
                onnx.helper.make_tensor_value_info(name, DataType.of(array.dtype), array.shape)
                for name, array in feeds.items()
            ],
            [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        newest = {domain: span[1] for domain, span in onnx.defs.C.schema_version_map().items()}
        version = kwargs.get("opset_version", newest.get(node.domain, 1))
        opsets = [onnx.helper.make_opsetid(node.domain, version)]
        return cls.run_model(
            onnx.helper.make_model(graph, opset_imports=opsets), feeds, device, **kwargs
        )


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run = run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
