#include "kernels/quantized/integer_result.h"

#include "kernels/primitives/activation.h"
#include "kernels/quantized/bytes.h"

namespace epkit {
namespace {

using Kind = simd::IntegerFinish::Kind;

template <class T>
Scratch<T> per_column(Run& run, int64_t columns) {
  const int64_t lanes = simd::table().lanes;
  Scratch<T> items = run.scratch<T>(columns + lanes);
  std::fill_n(items.data() + columns, lanes, T{});
  return items;
}

}  // namespace

IntegerEpilogue::IntegerEpilogue(const Setup& setup)
    : floats_(setup, kResidual), activation_(read_activation(setup)) {}

void IntegerEpilogue::produce(Call& call, const Shape& shape, int64_t columns,
                              FunctionRef<void(IntegerResult&)> compute) const {
  simd::IntegerFinish target = {};
  target.y_stride = columns;
  const auto write_to = [&](Kind kind, void* y) {
    if (shape.count() > 0) {
      target.kind = kind;
      target.y = y;
      IntegerResult result(call, target);
      compute(result);
    }
  };
  if (!call.optional_input(kBScale)) {
    write_to(Kind::kInt32, call.output(0, DType::kInt32, shape).raw());
  } else if (const Tensor* scale = call.optional_input(kYScale)) {
    const Tensor* zero = call.optional_input(kYZero);
    const DType dtype = zero ? zero->dtype() : DType::kUint8;
    target.rounding = clipped(byte_rounding(dtype, zero ? zero->to_integer() : 0), activation_,
                              static_cast<float>(scale->to_real()));
    write_to(Kind::kByte, call.output(0, dtype, shape).raw());
  } else {
    floats_.produce(call, shape, [&](float* y, const float* residual, const auto& activation) {
      target.residual = residual;
      target.activation = activation;
      write_to(Kind::kFloat, y);
    });
  }
}

IntegerResult::IntegerResult(Call& call, const simd::IntegerFinish& target)
    : finish_(target), offsets_(per_column<int32_t>(call.run, target.y_stride)) {
  const int64_t columns = target.y_stride;
  const Tensor* bias = call.optional_input(kBias);
  bias_step_ = bias ? channel_step(*bias, columns, "bias") : 0;
  if (bias && (bias->dtype() == DType::kInt32 || target.kind == Kind::kInt32)) {
    integer_bias_ = std::exchange(bias, nullptr)->data<int32_t>();
  }
  if (target.kind == Kind::kInt32) {
    return;
  }
  const auto scale_at = [&](int input) {
    return call.optional_input(input) ? static_cast<float>(call.input(input).to_real()) : 1;
  };
  const float y_scale = scale_at(kYScale);
  const auto fill = [&](const float* source, int64_t step, float times) {
    Scratch<float> items = per_column<float>(call.run, columns);
    float* const first = items.data();
    if (step == 0) {
      std::fill_n(first, columns, times * *source / y_scale);
    } else {
      std::transform(source, source + columns, first, [=](float x) { return times * x / y_scale; });
    }
    return items;
  };
  const Tensor& b_scale = call.input(kBScale);
  scales_ = fill(b_scale.data<float>(), channel_step(b_scale, columns, "weights' scale"),
                 scale_at(kAScale));
  finish_.scales = scales_.data();
  constexpr float kNoBias = 0;
  bias_ = bias ? fill(bias->data<float>(), bias_step_, 1) : fill(&kNoBias, 0, 1);
  finish_.bias = bias_.data();
}

int32_t* IntegerResult::integers() const {
  require(finish_.kind == Kind::kInt32, "a scaled product takes a single zero point on its left");
  return static_cast<int32_t*>(finish_.y);
}

void IntegerResult::set_zero_point(int32_t a_zero, const int32_t* column_sums, int64_t first_column,
                                   int64_t columns) {
  int32_t* const offsets = offsets_.data() + first_column;
  for (int64_t column = 0; column < columns; ++column) {
    offsets[column] = -a_zero * column_sums[column];
  }
  for (int64_t column = 0; column < columns && integer_bias_; ++column) {
    offsets[column] += integer_bias_[(first_column + column) * bias_step_];
  }
}

void IntegerResult::write(const int32_t* sums, int64_t stride, int64_t row, int64_t rows,
                          int64_t column, int64_t columns) const {
  const auto moved = [](const float* items, int64_t by) { return items ? items + by : nullptr; };
  const int64_t at = row * finish_.y_stride + column;
  simd::IntegerFinish finish = finish_;
  finish.rows = rows;
  finish.columns = columns;
  finish.sums = sums;
  finish.sums_stride = stride;
  finish.offsets = offsets_.data() + column;
  finish.scales = moved(finish.scales, column);
  finish.bias = moved(finish.bias, column);
  finish.residual = moved(finish.residual, at);
  finish.y = static_cast<std::byte*>(finish.y) + at * (finish.kind == Kind::kByte ? 1 : 4);
  simd::quantized_table().integer_finish(finish);
}

}  // namespace epkit
