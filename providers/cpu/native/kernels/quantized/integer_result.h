// What becomes of the sums of an integer product or convolution.
#pragma once

#include "kernels/primitives/epilogue.h"
#include "simd/quantized_table.h"

namespace epkit {

// The inputs that IntegerMatMul and IntegerConv share. All but the first two are optional.
//
//   sums = (a - a_zero) * (b - b_zero), plus the bias if that is int32
//   real = activation(sums * a_scale * b_scale + a float bias + residual)
//
// The result is `sums` without a b_scale, `real` without a y_scale, and else `real` quantized to
// the type of y_zero, where the activation is at most a clip. A residual is then bytes too, and
// joins after that rounding, as in QuantizedAdd; the clip is then that of their sum.
enum IntegerInput {
  kA,
  kB,
  kAZero,
  kBZero,
  kAScale,
  kBScale,
  kBias,
  kYScale,
  kYZero,
  kResidual,
  kResidualScale,
  kResidualZero,
  kSumScale,
  kSumZero,
};

// The output of such a kernel, as rows with a column for each element of its last axis.
class IntegerResult {
 public:
  // `target` says where the result goes and how it ends. The scales and the bias are the call's.
  IntegerResult(Call& call, const simd::IntegerFinish& target);

  // The result itself, which must be int32.
  int32_t* integers() const;

  // Accounts for the zero point of A, from `first_column` on. Call it before writing those columns.
  void set_zero_point(int32_t a_zero, const int32_t* column_sums, int64_t first_column,
                      int64_t columns);

  // Fetches what `write` will need for this block, while its sums are being computed.
  void prefetch(int64_t row, int64_t rows, int64_t column, int64_t columns) const;

  // Finishes a block of sums, which may be read in whole vectors. Safe within a parallel task.
  void write(const int32_t* sums, int64_t stride, int64_t row, int64_t rows, int64_t column,
             int64_t columns) const;

 private:
  simd::IntegerFinish finish_;
  const int32_t* integer_bias_ = nullptr;
  int64_t bias_step_ = 0;
  Scratch<int32_t> offsets_;
  Scratch<float> scales_, bias_;
};

class IntegerEpilogue {
 public:
  explicit IntegerEpilogue(const Setup& setup);

  // Creates output 0, and has `compute` write a result of `shape` unless that is empty.
  void produce(Call& call, const Shape& shape, int64_t columns,
               FunctionRef<void(IntegerResult&)> compute) const;

 private:
  // Has the product written to `y`, in the way that `target` says.
  using Write = FunctionRef<void(simd::IntegerFinish target, void* y)>;

  void produce_bytes(Call& call, const Shape& shape, Write write) const;

  Epilogue floats_;
  simd::Activation activation_;
};

}  // namespace epkit
