// What follows a product before its result is stored: scale, bias, residual and activation.

#pragma once

#include "functions.cuh"

namespace epkit {

// Numbered as ActivationKind in _tracing/products.py.
enum class Activation : i64 { kNone, kClamp, kLeaky, kGelu, kGeluTanh, kSwish, kHardSwish };

// The output and the residual are dense matrices, and the bias is one row. The last two may be
// null.
template <typename T>
struct Epilogue {
  T* output;
  const T* bias;
  const T* residual;
  Real scale;
  Activation activation;
  Real first;
  Real second;

  __device__ f32 activate(f32 x) const {
    if (activation == Activation::kNone) return x;
    if (activation == Activation::kClamp) return minimum<f32>(maximum<f32>(x, first), second);
    if (activation == Activation::kLeaky) return x < 0.0f ? first * x : x;
    if (activation == Activation::kGelu) return gelu(x);
    if (activation == Activation::kGeluTanh) return gelu_tanh(x);
    if (activation == Activation::kSwish) return x * sigmoid(first * x);
    return hard_swish(x);
  }

  // Stores kCount sums of one row, the first of which is at `column` and at `offset` overall.
  template <int kCount>
  __device__ void finish(const f32* sums, i32 offset, i32 column) const {
    Pack<T, kCount> biases{};
    Pack<T, kCount> residuals{};
    if (bias) biases = load_pack<kCount>(bias + column);
    if (residual) residuals = load_pack<kCount>(residual + offset);
    Pack<T, kCount> results;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      results[i] = narrow<T>(activate(sums[i] * scale + widen(biases[i]) + widen(residuals[i])));
    }
    store_pack(output + offset, results);
  }
};

}  // namespace epkit
