"""The sound chip's arithmetic. A method with an operator's name is its kernel."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_erf = np.vectorize(math.erf, otypes=[np.float32])


def along(values, axis, rank):
    return np.reshape(
        values, (-1,) + (1,) * (rank - 1 - axis % rank) if np.size(values) > 1 else ()
    )


class Kernels:
    Add, Sub, Mul, Div, MatMul = map(
        staticmethod, (np.add, np.subtract, np.multiply, np.divide, np.matmul)
    )
    Sqrt, Tanh, Erf = map(staticmethod, (np.sqrt, np.tanh, _erf))

    def Identity(self, x):
        return x

    def Pow(self, x, exponent):
        return np.power(x, exponent).astype(x.dtype)

    def Relu(self, x):
        return np.maximum(x, 0)

    def Clip(self, x, low=None, high=None):
        x = x if low is None else np.maximum(x, low)
        return x if high is None else np.minimum(x, high)

    def Sigmoid(self, x):
        return 1 / (1 + np.exp(-x))

    def Swish(self, x, alpha):
        return x * self.Sigmoid(alpha * x)

    def Gelu(self, x, approximate="none"):
        if approximate == "tanh":
            return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
        return x * (1 + _erf(x / math.sqrt(2))) / 2

    def Softmax(self, x, axis=-1):
        powers = np.exp(x - x.max(axis, keepdims=True))
        return powers / powers.sum(axis, keepdims=True)

    def ReduceMean(self, x, axes, keepdims):
        return x.mean(axes, keepdims=bool(keepdims))

    def Transpose(self, x, perm=None):
        return x.transpose(perm)

    def Reshape(self, x, shape, allowzero=0):
        return x.reshape([size or (0 if allowzero else x.shape[i]) for i, size in enumerate(shape)])

    def Pad(self, x, pads, value=None, mode="constant"):
        margins = pads.reshape(2, -1).T
        fill = {"constant_values": 0 if value is None else value} if mode == "constant" else {}
        kept = tuple(slice(-before, after or None) for before, after in margins.clip(None, 0))
        return np.pad(x, margins.clip(0), mode, **fill)[kept]

    def Gemm(self, a, b, c=None, *, alpha, beta, transA, transB):
        product = alpha * ((a.T if transA else a) @ (b.T if transB else b))
        return product if c is None else product + beta * c

    def LayerNormalization(self, x, scale, bias=None, *, axis, epsilon, stash_type):
        axes = tuple(range(x.ndim)[axis:])
        deviation = x - x.mean(axes, keepdims=True)
        normal = deviation / np.sqrt(self.variance(x, axes) + np.float32(epsilon)) * scale
        return normal if bias is None else normal + bias

    def variance(self, x, axes):
        return x.var(axes, keepdims=True)

    def RMSNormalization(self, x, scale, *, axis, epsilon, stash_type):
        squares = np.square(x).mean(tuple(range(x.ndim)[axis:]), keepdims=True)
        return x / np.sqrt(squares + np.float32(epsilon)) * scale

    def BatchNormalization(self, x, *parameters, epsilon, **_):
        scale, bias, mean, variance = (along(each, 1, x.ndim) for each in parameters)
        return (x - mean) / np.sqrt(variance + np.float32(epsilon)) * scale + bias

    def Conv(self, x, weights, bias=None, *, group, **window):
        columns, sizes = self.columns(x, weights.shape[2:], window)
        depth = weights[0].size
        columns = columns.reshape(len(x), group, depth, math.prod(sizes))
        y = (weights.reshape(group, -1, depth) @ columns).reshape(len(x), len(weights), *sizes)
        return y if bias is None else y + along(bias, 1, 4)

    def columns(self, x, kernel, window):
        strides, dilations = (window.get(name, (1, 1)) for name in ("strides", "dilations"))
        spans = (np.array(kernel) - 1) * dilations + 1
        padded = np.pad(x, [(0, 0), (0, 0), *self.margins(x, spans, strides, window)])
        every = sliding_window_view(padded, spans, (2, 3))
        patches = every[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
        return np.ascontiguousarray(patches.transpose(0, 1, 4, 5, 2, 3)), patches.shape[2:4]

    def margins(self, x, spans, strides, window):
        if not window["auto_pad"].startswith("SAME"):
            return np.reshape(window.get("pads", (0,) * 4), (2, 2)).T
        sizes = np.array(x.shape[2:])
        total = ((sizes - 1) // strides * strides + spans - sizes).clip(0)
        ends = np.array([total // 2, total - total // 2])
        return (ends if window["auto_pad"] == "SAME_UPPER" else ends[::-1]).T

    def QuantizeLinear(self, x, scale, zero=None, *, axis=1, output_dtype=0, **_):
        zero = np.zeros((), np.int8 if output_dtype == 3 else np.uint8) if zero is None else zero
        rank = max(1, x.ndim)
        return self.codes(x / along(scale, axis, rank), along(zero, axis, rank))

    def codes(self, steps, zero):
        limits = np.iinfo(zero.dtype)
        return (np.rint(steps) + zero).clip(limits.min, limits.max).astype(zero.dtype)

    def DequantizeLinear(self, x, scale, zero=None, *, axis=1, **_):
        rank = max(1, x.ndim)
        centered = x.astype(np.int64) - (0 if zero is None else along(zero, axis, rank))
        return centered.astype(np.float32) * along(scale, axis, rank)

    # The fused kernels.

    def attention(self, query, key, value, mask=None, *, scale):
        scores = query @ key * np.float32(scale)
        return self.Softmax(scores if mask is None else scores + mask) @ value

    def convolution(self, x, *, weights, bias, limits, window):
        return self.Clip(self.Conv(x, weights, bias, **window), *limits)

    def dense(self, x, weights, *, bias):
        return x @ weights + bias

    def integer_convolution(self, x, *, weights, bias, x_zero, factors, y_zero, relu, window):
        sums = self.integer_sums(x, x_zero, weights, window) + along(bias, 1, 4)
        steps = sums * along(factors, 1, 4)
        return self.codes(np.maximum(steps, 0) if relu else steps, y_zero)

    def integer_sums(self, x, zero, weights, window):
        return self.Conv(x.astype(np.int64) - zero, weights, **window)
