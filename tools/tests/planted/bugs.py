"""Bugs that authors make, each planted in the sound chip, with a case that must report it."""

import dataclasses
import itertools
import math
import threading
from typing import NamedTuple

import numpy as np

from tools.tests.planted.chip import Chip


class Bug(NamedTuple):
    """`variants` are the fields of each chip in which it is planted."""

    chip: type
    case: str
    variants: list


BUGS = []

_COMPILES_AND_CLAIMS = [{}, {"claims_groups": True}]
_REDUCED = [{"precision": "float16"}, {"precision": "int8"}]
_HOST_AND_DEVICE = [{}, {"on_device": True}]
THREADS = "contract_concurrent_runs"


def found_by(case, variants=({},)):
    def enter(chip):
        BUGS.append(Bug(chip, case, list(variants)))
        return chip

    return enter


def in_fusion(case, *, shows_at_reduced_precision=True):
    variants = _COMPILES_AND_CLAIMS + _REDUCED * shows_at_reduced_precision
    return found_by(f"fusion_{case}", variants)


# Attention.


@in_fusion("attention_mask")
class DropsTheMask(Chip):
    def attention(self, query, key, value, mask=None, *, scale):
        return super().attention(query, key, value, scale=scale)


@in_fusion("attention_mask_of_minus_two")
class TakesTheMaskForBoolean(Chip):
    def attention(self, query, key, value, mask, *, scale):
        return super().attention(query, key, value, (mask < -1) * np.float32(-1e4), scale=scale)


@in_fusion("attention_mask_for_each_query")
class ReadsOneRowOfTheMask(Chip):
    def attention(self, query, key, value, mask, *, scale):
        return super().attention(query, key, value, mask[..., :1, :], scale=scale)


@in_fusion("attention_mask_sliding_window")
class TakesAnyConstantMaskForCausal(Chip):
    def attention(self, query, key, value, mask, *, scale):
        causal = np.where(np.tri(*mask.shape[-2:]), np.float32(0), np.float32(-1e4))
        return super().attention(query, key, value, causal, scale=scale)


@in_fusion("attention_scale_other_divisor")
class AssumesTheUsualScale(Chip):
    def attention(self, query, *operands, scale):
        return super().attention(query, *operands, scale=1 / math.sqrt(query.shape[-1]))


@in_fusion("attention_softmax_over_queries")
class IgnoresTheAxisOfSoftmax(Chip):
    def is_last_axis(self, softmax):
        return True


# Norms and activations.


@in_fusion("norm_layer_epsilon_4")
@in_fusion("norm_layer_epsilon_1e-6", shows_at_reduced_precision=False)
class FixesTheEpsilon(Chip):
    def LayerNormalization(self, *inputs, epsilon, **attributes):
        return super().LayerNormalization(*inputs, epsilon=1e-5, **attributes)


@in_fusion("norm_rms_two_axes")
class NormalizesOnlyTheLastAxis(Chip):
    def RMSNormalization(self, *inputs, axis, **attributes):
        return super().RMSNormalization(*inputs, axis=-1, **attributes)


@in_fusion("norm_layer_large_mean", shows_at_reduced_precision=False)
class TakesTheVarianceInOnePass(Chip):
    def variance(self, x, axes):
        return np.square(x).mean(axes, keepdims=True) - np.square(x.mean(axes, keepdims=True))


@found_by("fusion_activation_gelu_operator_tanh")
@in_fusion("activation_gelu_tanh_plain", shows_at_reduced_precision=False)
class IgnoresTanhInGelu(Chip):
    def Gelu(self, x, approximate="none"):
        return super().Gelu(x)


@in_fusion("activation_gelu_erf_other_divisor")
class MatchesGeluByItsOperatorsAlone(Chip):
    def is_number(self, value, number):
        return value.is_constant


@in_fusion("activation_swish_small_alpha")
class IgnoresTheAlphaOfSwish(Chip):
    def Swish(self, x, alpha):
        return super().Swish(x, 1)


@found_by("test_softmax_large_number")
class SoftmaxWithoutTheMaximum(Chip):
    def Softmax(self, x, axis=-1):
        return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


# Products and what is folded into them.


@in_fusion("conv_relu_conv_has_reader")
class FusesDespiteOtherReaders(Chip):
    def reader(self, graph, value):
        return None if graph.is_output(value) else next(iter(graph.consumers(value)), None)


@in_fusion("conv_relu_conv_has_earlier_reader")
class LooksOnlyAtTheLastReader(Chip):
    def reader(self, graph, value):
        return None if graph.is_output(value) else next(reversed(graph.consumers(value)), None)


@in_fusion("conv_batch_norm_conv_is_output")
class FusesAwayAnOutput(Chip):
    def reader(self, graph, value):
        readers = graph.consumers(value)
        return readers[0] if len(readers) == 1 else None


@in_fusion("dense_bias_sub_swapped")
class IgnoresTheOrderOfOperands(Chip):
    def is_first_operand(self, value, node):
        return True


@in_fusion("conv_bias_along_width")
class TakesAnyVectorForABias(Chip):
    def is_for_channels(self, addend, channels):
        return addend.size == channels


@in_fusion("conv_batch_norm")
class DropsTheBiasWhenFolding(Chip):
    def folded(self, weights, bias, *parameters):
        return super().folded(weights, 0, *parameters)


@in_fusion("conv_batch_norm_epsilon_4")
class FoldsWithTheDefaultEpsilon(Chip):
    def folded(self, *parameters):
        return super().folded(*parameters[:-1], 1e-5)


@in_fusion("conv_clip_to_one")
class TakesEveryClipForRelu6(Chip):
    def clip_limits(self, limits):
        return limits and (0, 6)


@in_fusion("conv_pad_with_value")
@in_fusion("conv_pad_reflect")
class AbsorbsAnyPad(Chip):
    def adds_zeros(self, pad):
        return True


@found_by("fusion_conv_pad_and_own_pads", _COMPILES_AND_CLAIMS)
class ReplacesTheOwnPads(Chip):
    def joined_pads(self, margins, window):
        return margins


# Layout, and attributes that are ignored.


@found_by("shapes_conv_strided_dynamic")
class ReadsPadsAxisByAxis(Chip):
    def margins(self, x, spans, strides, window):
        return np.reshape(window.get("pads", (0,) * 4), (2, 2))


@found_by("fusion_conv_same_lower")
class PadsSameLowerLikeUpper(Chip):
    def margins(self, x, spans, strides, window):
        window = {**window, "auto_pad": window["auto_pad"].replace("LOWER", "UPPER")}
        return super().margins(x, spans, strides, window)


@found_by("shapes_conv_dynamic")
class PacksKernelsWidthFirst(Chip):
    def Conv(self, x, weights, *bias, **window):
        return super().Conv(x, weights.swapaxes(2, 3), *bias, **window)


@found_by("fusion_conv_then_softmax_of_channels")
class LeavesAnAxisAsIfChannelsWereFirst(Chip):
    def Softmax(self, x, axis=-1):
        if x.ndim != 4:
            return super().Softmax(x, axis)
        return super().Softmax(x.transpose(0, 2, 3, 1), axis).transpose(0, 3, 1, 2)


@found_by("shapes_transpose_dynamic")
class CopiesAViewAsRawMemory(Chip):
    def delivered(self, program, outputs):
        return [output.flatten("K").reshape(output.shape) for output in outputs]


@found_by("test_gemm_beta")
class IgnoresTheBetaOfGemm(Chip):
    def Gemm(self, *inputs, beta, **attributes):
        return super().Gemm(*inputs, beta=1, **attributes)


# Quantization.


@in_fusion("qdq_conv_per_channel")
class UsesTheFirstChannelsScale(Chip):
    def weight_scales(self, scales):
        return scales.flat[0]


@in_fusion("qdq_conv_weights_with_zero_point")
class AssumesSymmetricWeights(Chip):
    def centered(self, codes, zeros):
        return codes - 128 * (zeros.dtype == np.uint8)


@in_fusion("qdq_conv_bias_with_own_scale")
class AssumesTheScaleOfTheBias(Chip):
    def bias_in_sums(self, codes, own_scales, scales):
        return codes


@in_fusion("qdq_conv_relu")
class LeavesReluToTheSaturation(Chip):
    def integer_convolution(self, x, *, relu, **fields):
        return super().integer_convolution(x, relu=False, **fields)


@in_fusion("qdq_conv_depthwise_padded")
class PadsWithTheCodeZero(Chip):
    def integer_sums(self, x, zero, weights, window):
        offsets = (weights.sum((1, 2, 3)) * zero).reshape(-1, 1, 1)
        return self.Conv(x.astype(np.int64), weights, **window) - offsets


@in_fusion("qdq_conv_signed")
class TakesCodesForUnsigned(Chip):
    def integer_sums(self, x, zero, weights, window):
        return super().integer_sums(x.view(np.uint8), zero, weights, window)


@in_fusion("qdq_conv_saturates")
class WrapsAround(Chip):
    def codes(self, steps, zero):
        return (np.rint(steps) + zero).astype(np.int64).astype(zero.dtype)


@found_by("fusion_qdq_rounds_up")
class Truncates(Chip):
    def codes(self, steps, zero):
        return super().codes(np.trunc(steps), zero)


# Memory.


@found_by("shapes_reshape_dynamic", _HOST_AND_DEVICE)
class ReturnsAViewOfItsInput(Chip):
    def delivered(self, program, outputs):
        return [np.ascontiguousarray(output) for output in outputs]


@found_by("test_relu", _HOST_AND_DEVICE)
class RunsReluInPlace(Chip):
    def Relu(self, x):
        return np.maximum(x, 0, out=x)


class _Remembering(Chip):
    """Has a dictionary for each program."""

    def memo(self, program):
        return vars(program).setdefault("memo", {})


@found_by("test_add", _HOST_AND_DEVICE)
class ReusesItsOutputBuffers(_Remembering):
    buffers = 1

    def delivered(self, program, outputs):
        memo = self.memo(program)
        turn = next(memo.setdefault("turns", itertools.cycle(range(self.buffers))))
        kept = [memo.setdefault((turn, i, y.shape), y.copy()) for i, y in enumerate(outputs)]
        for buffer, output in zip(kept, outputs, strict=True):
            buffer[...] = output
        return kept


@found_by("shapes_add_dynamic", _HOST_AND_DEVICE)
class AlternatesBetweenTwoBuffers(ReusesItsOutputBuffers):
    buffers = 2


@found_by("fusion_dense_result_and_its_copy", _HOST_AND_DEVICE)
class GivesOneTensorAsTwoOutputs(Chip):
    def delivered(self, program, outputs):
        copies = {id(output): output.copy() for output in outputs}
        return [copies[id(output)] for output in outputs]


@found_by("shapes_add_m3_n17", _HOST_AND_DEVICE)
class WorksInTheLastOutput(_Remembering):
    def delivered(self, program, outputs):
        for scratch, output in zip(self.memo(program).get("last", ()), outputs, strict=False):
            scratch[...] = output
        self.memo(program)["last"] = last = super().delivered(program, outputs)
        return last


# What is kept from one run to the next.


@found_by("shapes_reshape_dynamic")
class KeepsTheFirstShape(_Remembering):
    def delivered(self, program, outputs):
        shapes = self.memo(program).setdefault("shapes", [output.shape for output in outputs])
        return list(map(np.resize, outputs, shapes))


@found_by("fusion_conv_same_upper_two_sizes")
class KeepsTheFirstMargins(Chip):
    def margins(self, x, spans, strides, window):
        margins = super().margins(x, spans, strides, window)
        return vars(self).setdefault("first_margins", margins)


@found_by("fusion_dense_weights_fed", _COMPILES_AND_CLAIMS)
class PacksFedWeightsOnce(Chip):
    def dense(self, x, weights, *, bias):
        return super().dense(x, vars(self).setdefault("packed", weights.copy()), bias=bias)


# Saving and loading.


class _Forgetful(Chip):
    def stored(self, program):
        steps = [
            dataclasses.replace(step, attributes=step.attributes | self.defaults.get(step.op, {}))
            for step in program.steps
        ]
        return steps, program.constants


@found_by("fusion_norm_layer_epsilon_1e-3")
class DoesNotSaveTheEpsilon(_Forgetful):
    defaults = property(lambda _: {"LayerNormalization": {"epsilon": 1e-5}})


@found_by("fusion_conv_relu6")
class DoesNotSaveTheActivation(_Forgetful):
    defaults = property(lambda _: {"convolution": {"limits": ()}})


@found_by("fusion_dense_bias")
class SavesWeightsAsHalves(Chip):
    def stored(self, program):
        halved = {
            name: array.astype(np.float16).astype(array.dtype)
            for name, array in program.constants.items()
        }
        return program.steps, halved


# Threads. None of these sleeps or does anything else to make the race likely.


@found_by(THREADS)
class KeepsItsValuesInTheExecutable(_Remembering):
    def workspace(self, program):
        return self.memo(program).setdefault("values", dict(program.constants))


class _WithScratch(Chip):
    def scratch(self, like):
        return vars(self).setdefault((like.shape, like.dtype), np.empty_like(like, order="C"))


@found_by(THREADS, [{}, {"concurrent": False}])
class SharesScratchInOneKernel(_WithScratch):
    def Sigmoid(self, x):
        return 1 / (1 + np.exp(np.negative(x, out=self.scratch(x))))


@found_by(THREADS, [{"on_device": True}])
class SharesAStagingBuffer(_WithScratch):
    def staged(self, source):
        return np.positive(source, out=self.scratch(source))


@found_by(THREADS)
class KeepsTheCurrentShapeInAField(Chip):
    def Reshape(self, x, shape, allowzero=0):
        self.shape = super().Reshape(x, shape, allowzero).shape
        return x.reshape(self.shape)


@found_by(THREADS)
class TakesFromAPoolWithoutALock(_WithScratch):
    """Only two runs in step show it: each sees the buffer free before the other takes it."""

    busy = False

    def Tanh(self, x):
        buffer = np.empty_like(x) if self.busy else self.scratch(x)
        self.busy = True
        result = np.tanh(x, out=buffer).copy()
        self.busy = False
        return result


class SharesScratchUnderALock(SharesScratchInOneKernel):
    """No bug: the kit must not take waiting for a fault."""

    lock = threading.Lock()

    def Sigmoid(self, x):
        with self.lock:
            return super().Sigmoid(x)
