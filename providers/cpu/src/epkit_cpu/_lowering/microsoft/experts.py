"""com.microsoft's mixtures of experts."""

from __future__ import annotations

from typing import NamedTuple

from epkit.sdk import InvalidModel, Node, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, required
from epkit_cpu._lowering.microsoft.common import given, microsoft, refusing
from epkit_cpu._lowering.quantization import result
from epkit_cpu._registry import lowers
from epkit_toolkit import attributes_of

_ACTIVATIONS = ("identity", "relu", "gelu", "silu", "swiglu", "geglu")
# For each layer of QMoE, where its weights, bias, scales and zero points are.
_QUANTIZED_INPUTS = ((2, 4, 3, 11), (5, 7, 6, 12), (8, 10, 9, 13))
_FIRST_FLOAT_FORMAT_INPUT = 15


class _Layer(NamedTuple):
    weights: Value | None
    bias: Value | None
    scales: Value | None = None
    zeros: Value | None = None
    packing: int = 1  # How many weights share an element.


def _refuse(node: Node) -> str | None:
    if (activation := attributes_of(node)["activation_type"]) not in _ACTIVATIONS:
        return f"the activation is {activation!r}, and not one of {', '.join(_ACTIVATIONS)}"
    return refusing()(node)


@lowers(*microsoft("MoE"), refuse=_refuse)
def _mixture(builder: Builder, node: Node) -> None:
    layers = [_Layer(node.input(index), node.input(index + 1)) for index in (2, 4, 6)]
    builder.op(_kernel(node, layers), into=result(node))


def _bits(node: Node) -> list[int]:
    attributes = attributes_of(node)
    default = attributes["expert_weight_bits"]
    return [attributes.get(f"fc{layer}_expert_weight_bits", default) for layer in (1, 2, 3)]


def _refuse_quantized(node: Node) -> str | None:
    attributes = attributes_of(node)
    is_integer = attributes["quant_type"] == "int" and set(_bits(node)) <= {2, 4, 8}
    if not is_integer or any(node.inputs[_FIRST_FLOAT_FORMAT_INPUT:]):
        return "the weights must be integers of 2, 4 or 8 bits: export the model for the CPU"
    if attributes["weights_prepacked"] not in (-1, 0):
        return "the weights are packed for a GPU: export the model for the CPU"
    return _refuse(node)


@lowers(*microsoft("QMoE"), refuse=_refuse_quantized, features=("quant_type", "weights_prepacked"))
def _quantized_mixture(builder: Builder, node: Node) -> None:
    layers = [
        _Layer(
            node.input(weights), node.input(bias), node.input(scales), node.input(zeros), 8 // bits
        )
        for (weights, bias, scales, zeros), bits in zip(_QUANTIZED_INPUTS, _bits(node), strict=True)
    ]
    if any(layer.weights and not layer.scales for layer in layers):
        raise InvalidModel("QMoE needs scales for the weights of each layer", node=node.name)
    mixture = _kernel(node, layers)
    mixture.route_weights, mixture.bits = node.input(14), _bits(node)
    mixture.variable_zeros = any(each.zeros and not each.zeros.is_constant for each in layers)
    builder.op(mixture, into=result(node))


def _has_swapped_sizes(x: Value, first: _Layer) -> bool:
    """Older models state the weights as [expert, input, output], but store them like newer ones."""
    shape = first.weights.shape if first.weights else None
    if not x.shape or not shape or len(shape) != 3 or not isinstance(shape[2], int):
        return False
    return shape[1] == x.shape[-1] != shape[2] * first.packing


def _with_sizes_swapped(layer: _Layer) -> _Layer:
    array = layer.weights.constant if layer.weights else None
    if array is None or array.ndim != 3 or array.shape[1] % layer.packing:
        return layer
    experts, inputs, outputs = array.shape
    swapped = array.reshape(experts, outputs * layer.packing, inputs // layer.packing)
    return layer._replace(weights=Value.of("", swapped))


def _kernel(node: Node, layers: list[_Layer]) -> kernels.MixtureOfExperts:
    x = required(node, 0)
    if any(layer.bias and not layer.weights for layer in layers):
        raise InvalidModel("fc3 has a bias, but no weights", node=node.name)
    if _has_swapped_sizes(x, layers[0]):
        layers = [_with_sizes_swapped(layer) for layer in layers]
    operands: list[Value | None] = []
    for layer in layers:
        if layer.weights:
            operands += layer.weights, layer.bias, layer.scales, layer.zeros
    options = given(node, "k", "normalize_routing_weights", "use_sparse_mixer")
    options |= given(node, "activation_type", "activation_alpha", "activation_beta")
    options |= given(node, "swiglu_fusion", "swiglu_limit", "block_size", "accuracy_level")
    return kernels.MixtureOfExperts(x, required(node, 1), None, operands, **options)
