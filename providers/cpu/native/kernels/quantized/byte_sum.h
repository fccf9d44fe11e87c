// Adding two tensors of bytes that have a single scale each.
#pragma once

#include "runtime/run.h"
#include "simd/quantized_table.h"

namespace epkit {

class ByteSum {
 public:
  // The sum has the type of `zero`. It may be clipped before it is rounded.
  ByteSum(const Tensor& scale, const Tensor& zero, const simd::Activation& clip);

  DType dtype() const { return dtype_; }
  simd::ByteRounding rounding() const { return rounding_; }

  // Terms are measured in steps of the sum.
  float relative(float scale) const { return scale / scale_; }
  simd::ByteSource term(const Tensor& x, float scale, const Tensor* zero) const;

  // The terms broadcast to the shape of `y`.
  void add(Run& run, simd::ByteSource a, const Shape& a_shape, simd::ByteSource b,
           const Shape& b_shape, const Tensor& y) const;

 private:
  DType dtype_;
  float scale_;
  simd::ByteRounding rounding_;
};

}  // namespace epkit
