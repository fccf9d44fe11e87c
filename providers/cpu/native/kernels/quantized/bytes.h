// Reading the 8-bit tensors of quantized operators, and their scales and zero points.
#pragma once

#include <cmath>

#include "runtime/value.h"
#include "simd/quantized_table.h"

namespace epkit {

// The XOR mask that turns the elements of `x` into uint8. Fails unless `x` is int8 or uint8.
inline uint8_t flip_of(const Tensor& x) {
  require(x.dtype() == DType::kUint8 || x.dtype() == DType::kInt8,
          "expected elements of type int8 or uint8, got ", x.dtype());
  return x.dtype() == DType::kInt8 ? simd::kSignFlip : 0;
}

inline void check_zero_point(const Tensor& x, const Tensor* zero) {
  if (zero) {
    require(zero->dtype() == x.dtype(), "a zero point of type ", zero->dtype(),
            " does not go with elements of type ", x.dtype());
  }
}

// The single, optional zero point of `x`, shifted in the same way as its elements are to uint8.
inline uint8_t unsigned_zero(const Tensor& x, const Tensor* zero) {
  check_zero_point(x, zero);
  return static_cast<uint8_t>(zero ? zero->to_integer() : 0) ^ flip_of(x);
}

inline simd::ByteSource byte_source(const Tensor& x, float scale, const Tensor* zero) {
  return {x.raw<uint8_t>(), flip_of(x), unsigned_zero(x, zero), scale};
}

// Rounding that saturates at the limits of `dtype`.
inline simd::ByteRounding byte_rounding(DType dtype, int64_t zero) {
  require(dtype == DType::kUint8 || dtype == DType::kInt8, "cannot quantize to ", dtype, " here");
  const int32_t low = dtype == DType::kInt8 ? INT8_MIN : 0;
  return {static_cast<int32_t>(zero), low, low + UINT8_MAX};
}

// Rounding is monotonic, so a clip before it can be folded into its limits.
inline simd::ByteRounding clipped(simd::ByteRounding range, const simd::Activation& clip,
                                  float scale) {
  if (clip.kind == simd::Activation::Kind::kNone) {
    return range;
  }
  require(clip.kind == simd::Activation::Kind::kClip && scale > 0,
          "only a clip can come before quantizing, and only with a positive scale");
  const auto quantized = [&](float bound) {
    const float rounded = std::nearbyint(bound / scale) + range.zero;
    return static_cast<int32_t>(std::fmin(std::fmax(rounded, range.low), range.high));
  };
  return {range.zero, quantized(clip.alpha), quantized(clip.beta)};
}

// The distance between the elements of a parameter that is given once, or once for each channel.
inline int64_t channel_step(const Tensor& parameter, int64_t channels, const char* name) {
  require(parameter.count() == 1 || parameter.count() == channels, "the ", name, " has the shape ",
          parameter.shape(), ", where one element is expected, or ", channels);
  return parameter.count() == 1 ? 0 : 1;
}

}  // namespace epkit
