"""The operators that onnxruntime runs in ONNX's own domain, and that onnx has no schema for.

Most were experimental and were retired with opset 10. The others are written by onnxruntime's
optimizer. They are not registered with onnx, whose registry belongs to the whole process.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import onnx
from onnx.defs import OpSchema

from epkit_graph.errors import InvalidModel
from epkit_graph.ir.types import DataType, TensorType

_Kind = OpSchema.AttrType
_FLOATS = (DataType.FLOAT16, DataType.BFLOAT16, DataType.FLOAT, DataType.DOUBLE)
_TYPES = {
    "Float": _FLOATS,
    "Scale": _FLOATS,
    "Statistic": (DataType.FLOAT,),
    "Index": (DataType.INT32, DataType.INT64),
    "Any": tuple(DataType),
}


class _Signature(NamedTuple):
    """An operator as onnxruntime has it.

    Attributes:
        last_opset: After it, the operator is onnx's or is gone.
        attributes: The default of each, or else its kind.
        inputs: Each as `name:type`, with a key of `_TYPES` and a `?` if it is optional.
    """

    last_opset: int
    attributes: Mapping[str, Any]
    required: tuple[str, ...] = ()
    inputs: str = "X:Float"
    outputs: str = "Y:Float"


_EVERY_OPSET = 2**63
_ALPHA_AND_BETA = {"alpha": _Kind.FLOAT, "beta": _Kind.FLOAT}
_NORMALIZATION = {"axis": -1, "epsilon": 1e-5, "stash_type": 1}
_COPY = _Signature(_EVERY_OPSET, {}, inputs="X:Any", outputs="Y:Any")
_SIGNATURES: Mapping[str, _Signature] = {
    "Affine": _Signature(9, {"alpha": 1.0, "beta": 0.0}),
    "Crop": _Signature(9, {"border": _Kind.INTS, "scale": _Kind.INTS}, required=("border",)),
    "DynamicSlice": _Signature(
        9, {}, inputs="data:Any starts:Index ends:Index axes:Index?", outputs="Y:Any"
    ),
    "ImageScaler": _Signature(9, {"bias": _Kind.FLOATS, "scale": 1.0}),
    "LayerNormalization": _Signature(
        16,
        _NORMALIZATION,
        inputs="X:Float Scale:Scale B:Scale?",
        outputs="Y:Scale Mean:Statistic? InvStdDev:Statistic?",
    ),
    "MeanVarianceNormalization": _Signature(8, {"across_channels": 0, "normalize_variance": 1}),
    "MemcpyFromHost": _COPY,
    "MemcpyToHost": _COPY,
    "ParametricSoftplus": _Signature(9, _ALPHA_AND_BETA, required=("alpha", "beta")),
    "Scale": _Signature(9, {"scale": 1.0}),
    "ScaledTanh": _Signature(9, _ALPHA_AND_BETA, required=("alpha", "beta")),
    "SimplifiedLayerNormalization": _Signature(
        _EVERY_OPSET,
        _NORMALIZATION,
        inputs="X:Float Scale:Scale",
        outputs="Y:Scale InvStdDev:Statistic?",
    ),
    "ThresholdedRelu": _Signature(9, {"alpha": 1.0}),
}


def unofficial_schema(domain: str, op_type: str, opset: int) -> OpSchema | None:
    signature = None if domain else _SIGNATURES.get(op_type)
    if signature is None or opset > signature.last_opset:
        return None
    return OpSchema(
        op_type,
        domain,
        1,
        inputs=list(map(_parameter, signature.inputs.split())),
        outputs=list(map(_parameter, signature.outputs.split())),
        type_constraints=[
            (name, [str(TensorType(dtype)) for dtype in dtypes], "")
            for name, dtypes in _TYPES.items()
        ],
        attributes=[
            OpSchema.Attribute(name, stated, required=name in signature.required)
            if isinstance(stated, _Kind)
            else OpSchema.Attribute(name, onnx.helper.make_attribute(name, stated))
            for name, stated in signature.attributes.items()
        ],
    )


def check_crop(attributes: Mapping[str, Any]) -> None:
    border, scale = attributes["border"], attributes.get("scale", ())
    if len(border) != 4 or min(border) < 0:
        raise InvalidModel(f"Crop's border must be four widths, not {list(border)}")
    if scale and (len(scale) != 2 or min(scale) < 1):
        raise InvalidModel(f"Crop's scale must be a height and a width, not {list(scale)}")


def _parameter(text: str) -> OpSchema.FormalParameter:
    name, type_name = text.removesuffix("?").split(":")
    options = OpSchema.FormalParameterOption
    option = options.Optional if text.endswith("?") else options.Single
    return OpSchema.FormalParameter(name, type_name, param_option=option)
