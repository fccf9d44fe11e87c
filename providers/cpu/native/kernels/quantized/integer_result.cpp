#include "kernels/quantized/integer_result.h"

#include "kernels/primitives/activation.h"
#include "kernels/quantized/byte_sum.h"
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

simd::IntegerFinish finish_of(Kind kind) {
  simd::IntegerFinish finish = {};
  finish.kind = kind;
  return finish;
}

int64_t element_size(Kind kind) {
  return kind == Kind::kByte || kind == Kind::kSumOfBytes ? 1 : 4;
}

// 1 if the input is absent.
float scale_of(const Call& call, int input) {
  return call.optional_input(input) ? static_cast<float>(call.input(input).to_real()) : 1;
}

}  // namespace

IntegerEpilogue::IntegerEpilogue(const Setup& setup)
    : floats_(setup, kResidual), activation_(read_activation(setup)) {}

void IntegerEpilogue::produce(Call& call, const Shape& shape, int64_t columns,
                              FunctionRef<void(IntegerResult&)> compute) const {
  const auto write = [&](simd::IntegerFinish target, void* y) {
    if (shape.count() > 0) {
      target.y = y;
      target.y_stride = columns;
      IntegerResult result(call, target);
      compute(result);
    }
  };
  if (!call.optional_input(kBScale)) {
    write(finish_of(Kind::kInt32), call.output(0, DType::kInt32, shape).raw());
  } else if (call.optional_input(kYScale)) {
    produce_bytes(call, shape, write);
  } else {
    floats_.produce(call, shape, [&](float* y, const float* residual, const auto& activation) {
      simd::IntegerFinish target = finish_of(Kind::kFloat);
      target.residual = residual;
      target.activation = activation;
      write(target, y);
    });
  }
}

void IntegerEpilogue::produce_bytes(Call& call, const Shape& shape, Write write) const {
  const Tensor* zero = call.optional_input(kYZero);
  const DType dtype = zero ? zero->dtype() : DType::kUint8;
  const float scale = scale_of(call, kYScale);
  simd::IntegerFinish target = finish_of(Kind::kByte);
  target.rounding = byte_rounding(dtype, zero ? zero->to_integer() : 0);
  const Tensor* residual = call.optional_input(kResidual);
  if (!residual) {
    target.rounding = clipped(target.rounding, activation_, scale);
    return write(target, call.output(0, dtype, shape).raw());
  }
  const ByteSum sum(call.input(kSumScale), call.input(kSumZero), activation_);
  const simd::ByteSource addend =
      sum.term(*residual, scale_of(call, kResidualScale), call.optional_input(kResidualZero));
  if (residual->shape() == shape) {
    target.kind = Kind::kSumOfBytes;
    target.byte_scale = sum.relative(scale);
    target.addend = addend;
    target.sum_rounding = sum.rounding();
    return write(target, call.output_reusing(0, sum.dtype(), shape, {kResidual}).raw());
  }
  const Tensor product = call.run.temporary(dtype, shape);
  write(target, product.raw());
  const Tensor& y = call.output(0, sum.dtype(), broadcast(shape, residual->shape()));
  sum.add(call.run, sum.term(product, scale, zero), shape, addend, residual->shape(), y);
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
  const float y_scale = scale_of(call, kYScale);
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
                 scale_of(call, kAScale));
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

void IntegerResult::prefetch(int64_t row, int64_t rows, int64_t column, int64_t columns) const {
  const int64_t size = element_size(finish_.kind);
  const void* const added =
      finish_.residual ? static_cast<const void*>(finish_.residual) : finish_.addend.data;
  for (const void* const tensor : {added, static_cast<const void*>(finish_.y)}) {
    for (int64_t i = row; tensor && i < row + rows; ++i) {
      const std::byte* const first =
          static_cast<const std::byte*>(tensor) + (i * finish_.y_stride + column) * size;
      for (int64_t at = 0; at < columns * size; at += kAlignment) {
        __builtin_prefetch(first + at, 0, 2);
      }
    }
  }
}

void IntegerResult::write(const int32_t* sums, int64_t stride, int64_t row, int64_t rows,
                          int64_t column, int64_t columns) const {
  const auto moved = [](const auto* items, int64_t by) { return items ? items + by : nullptr; };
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
  finish.addend.data = moved(finish.addend.data, at);
  finish.y = static_cast<std::byte*>(finish.y) + at * element_size(finish.kind);
  simd::quantized_table().integer_finish(finish);
}

}  // namespace epkit
