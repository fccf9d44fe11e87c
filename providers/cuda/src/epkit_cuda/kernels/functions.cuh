// Functions of single elements, with ONNX's meaning at the edges.

#pragma once

#include "common.cuh"

namespace epkit {

__device__ inline f32 sigmoid(f32 x) {
  return 1.0f / (1.0f + expf(-x));
}

__device__ inline f32 softplus(f32 x) {
  return maximum(x, 0.0f) + log1pf(expf(-fabsf(x)));
}

__device__ inline f32 gelu(f32 x) {
  return 0.5f * x * (1.0f + erff(x * 0.70710678f));
}

__device__ inline f32 gelu_tanh(f32 x) {
  return 0.5f * x * (1.0f + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
}

__device__ inline f32 hard_swish(f32 x) {
  return x * minimum(maximum(x / 6.0f + 0.5f, 0.0f), 1.0f);
}

template <typename T>
__device__ T absolute(T x) {
  if constexpr (kIsFloat<T>) {
    return fabs(x);
  } else {
    return x < T(0) ? T(0) - x : x;
  }
}

template <typename T>
__device__ T sign(T x) {
  return x != x ? x : T((x > T(0)) - (x < T(0)));
}

// An integer divided by zero gives zero, as in numpy.
template <typename T>
__device__ T divide(T a, T b) {
  if constexpr (!kIsFloat<T>) {
    if (b == 0) return 0;
    if (kIsSigned<T> && b == T(-1)) return T(0 - static_cast<u64>(a));
  }
  return a / b;
}

// With the sign of the dividend.
template <typename T>
__device__ T truncated_remainder(T a, T b) {
  if constexpr (kIsFloat<T>) {
    return fmod(a, b);
  } else {
    return b == 0 || (kIsSigned<T> && b == T(-1)) ? T(0) : T(a % b);
  }
}

// With the sign of the divisor.
template <typename T>
__device__ T floored_remainder(T a, T b) {
  const T remainder = truncated_remainder(a, b);
  if (remainder == T(0)) {
    if constexpr (kIsFloat<T>) return copysign(T(0), b);
    return remainder;
  }
  return (remainder < T(0)) == (b < T(0)) ? remainder : T(remainder + b);
}

template <typename T, typename Exponent>
__device__ T integer_power(T base, Exponent exponent) {
  if (exponent < Exponent(0) && absolute(base) != 1) return 0;
  u64 result = 1;
  u64 factor = base;
  for (u64 rest = absolute(exponent); rest != 0; rest /= 2) {
    if (rest % 2) result *= factor;
    factor *= factor;
  }
  return static_cast<T>(result);
}

template <typename T>
__device__ T shift_left(T x, T count) {
  return static_cast<u64>(count) < 8 * sizeof(T) ? T(static_cast<u64>(x) << count) : T(0);
}

template <typename T>
__device__ T shift_right(T x, T count) {
  return static_cast<u64>(count) < 8 * sizeof(T) ? T(x >> count) : T(x < T(0) ? -1 : 0);
}

}  // namespace epkit
