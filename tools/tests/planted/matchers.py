"""The fusions that the sound chip finds by itself, without the toolkit."""

import math
from dataclasses import dataclass

import numpy as np

from tools.tests.planted.kernels import along


@dataclass(eq=False)
class Step:
    """Its result goes by each of the names in `outputs`."""

    op: str
    inputs: list
    outputs: list
    attributes: dict


def step_of(node):
    inputs = [value and value.name for value in node.inputs]
    return Step(node.op_type, inputs, [node.output().name], dict(node.attributes))


def fused(op, group, inputs, **attributes):
    """No inner value is read in a sound group, so it does no harm that they name the result."""
    names = [value and value.name for value in inputs]
    return group, Step(op, names, [node.output().name for node in group], attributes)


def constants(*values):
    """Their contents, or `None` unless each is a constant or left out."""
    if all(value is None or value.is_constant for value in values):
        return [value and value.constant for value in values]
    return None


class Matchers:
    def match(self, graph, node):
        match node.op:
            case "MatMul":
                return self.match_attention(graph, node) or self.match_dense(graph, node)
            case "Div":
                return self.match_gelu(graph, node)
            case "Conv":
                return self.match_quantized(graph, node) or self.match_convolution(graph, node)
        return None

    def reader(self, graph, value):
        return graph.sole_consumer(value)

    def follow(self, graph, group, *ops):
        """Add to the group the next node, if it is one of `ops` and has the value as its first."""
        value = group[-1].output()
        node = self.reader(graph, value)
        if node is None or node.op not in ops or not self.is_first_operand(value, node):
            return None
        group.append(node)
        return node

    def is_first_operand(self, value, node):
        return node.inputs[0] is value and value not in node.inputs[1:]

    def is_number(self, value, number):
        return (
            value.is_constant
            and value.rank == 0
            and math.isclose(value.constant, number, rel_tol=1e-6)
        )

    def is_last_axis(self, softmax):
        return softmax.attributes["axis"] in (-1, softmax.output().rank - 1)

    def match_attention(self, graph, product):
        group = [product]
        division = self.follow(graph, group, "Div")
        masking = self.follow(graph, group, "Add")
        softmax = self.follow(graph, group, "Softmax")
        mixing = softmax and self.is_last_axis(softmax) and self.follow(graph, group, "MatMul")
        if not (division and mixing and division.inputs[1].is_constant):
            return None
        operands = (*product.inputs, mixing.inputs[1], masking and masking.inputs[1])
        return fused("attention", group, operands, scale=1 / division.inputs[1].constant)

    def match_gelu(self, graph, division):
        group, x = [division], division.inputs[0]
        if not self.follow(graph, group, "Erf"):
            return None
        for op in ("Add", "Mul", "Mul"):
            node = self.reader(graph, group[-1].output())
            if node is None or node.op != op:
                return None
            group.append(node)
        numbers = ((division, 1, math.sqrt(2)), (group[2], 0, 1), (group[4], 1, 0.5))
        if x in group[3].inputs and all(self.is_number(n.inputs[i], due) for n, i, due in numbers):
            return fused("Gelu", group, [x])
        return None

    def match_dense(self, graph, product):
        group = [product]
        node = self.follow(graph, group, "Add", "Sub")
        addends = [value.constant for value in node.inputs if value.is_constant] if node else []
        if not addends:
            return None
        bias = addends[0] if node.op == "Add" else -addends[0]
        return fused("dense", group, product.inputs, bias=bias)

    def match_convolution(self, graph, conv):
        if conv.inputs[0].rank != 4 or not (given := constants(conv.inputs[1], conv.input(2))):
            return None
        group, x, window = [conv], conv.inputs[0], dict(conv.attributes)
        weights, bias = given[0], np.float32(0) if given[1] is None else given[1]
        pad = graph.producer(x)
        if pad and pad.op == "Pad" and self.reader(graph, x) and self.can_absorb(pad, conv):
            window["pads"] = self.joined_pads(pad.inputs[1].constant[[2, 3, 6, 7]], window)
            group, x = [pad, conv], pad.inputs[0]
        if add := self.follow_constants(graph, group, "Add"):
            if self.is_for_channels(add[0], len(weights)):
                bias = bias + add[0].ravel()
            else:
                group.pop()
        if norm := self.follow_constants(graph, group, "BatchNormalization"):
            weights, bias = self.folded(weights, bias, *norm, group[-1].attributes["epsilon"])
        if self.follow(graph, group, "Relu"):
            limits = (0, None)
        else:
            limits = self.clip_limits(self.follow_constants(graph, group, "Clip") or [])
        fields = {"weights": weights, "bias": bias, "limits": limits, "window": window}
        return fused("convolution", group, [x], **fields)

    def follow_constants(self, graph, group, op):
        """Like `follow`, for a node whose other inputs are constants. Gives those."""
        node = self.follow(graph, group, op)
        found = node and constants(*node.inputs[1:])
        if node and not found:
            group.pop()
        return found

    def can_absorb(self, pad, conv):
        margins = pad.inputs[1].constant
        fits = margins is not None and len(margins) == 8 and conv.attributes["auto_pad"] == "NOTSET"
        return (
            fits and margins.min() >= 0 and not margins[[0, 1, 4, 5]].any() and self.adds_zeros(pad)
        )

    def adds_zeros(self, pad):
        return pad.attributes["mode"] == "constant" and pad.input(2) is None

    def joined_pads(self, margins, window):
        return margins + window.get("pads", 0)

    def is_for_channels(self, addend, channels):
        return addend.shape in ((channels, 1, 1), (1, channels, 1, 1))

    def folded(self, weights, bias, scale, shift, mean, variance, epsilon):
        factor = scale / np.sqrt(variance + np.float32(epsilon))
        return weights * along(factor, 0, 4), (bias - mean) * factor + shift

    def clip_limits(self, limits):
        return limits

    def match_quantized(self, graph, conv):
        """The DequantizeLinear nodes stay outside the group, since others may read them."""
        sources = [graph.producer(value) for value in conv.inputs]
        if len(sources) != 3 or any(not node or node.op != "DequantizeLinear" for node in sources):
            return None
        x, weights, bias = sources
        group = [conv]
        relu = self.follow(graph, group, "Relu")
        y = self.follow_constants(graph, group, "QuantizeLinear")
        if not y or len(y) < 2 or len(x.inputs) < 3 or len(weights.inputs) < 3:
            return None
        x_scale, x_zero = constants(*x.inputs[1:])
        codes, scales, zeros = constants(*weights.inputs)
        if scales.ndim and weights.attributes["axis"] != 0:
            return None
        scales = x_scale * self.weight_scales(scales)
        return fused(
            "integer_convolution",
            group,
            x.inputs[:1],
            weights=self.centered(codes.astype(np.int64), along(zeros, 0, 4)),
            bias=self.bias_in_sums(*constants(*bias.inputs[:2]), scales),
            x_zero=x_zero,
            factors=scales / y[0],
            y_zero=y[1],
            relu=bool(relu),
            window=dict(conv.attributes),
        )

    def weight_scales(self, scales):
        return scales

    def centered(self, codes, zeros):
        return codes - zeros

    def bias_in_sums(self, codes, own_scales, scales):
        return codes * (own_scales / scales.astype(np.float64))
