#include "kernels/primitives/epilogue.h"

#include "kernels/primitives/activation.h"
#include "kernels/primitives/walk.h"

namespace epkit {

Epilogue::Epilogue(const Setup& setup, int residual_input)
    : Epilogue(read_activation(setup), residual_input) {}

void Epilogue::produce(Call& call, const Shape& shape, Compute compute) const {
  const Tensor* residual = call.optional_input(residual_input_);
  if (!residual || residual->shape() == shape) {
    const float* addend = residual ? residual->data<float>() : nullptr;
    const Tensor& y = call.output_reusing(0, DType::kFloat, shape, {residual_input_});
    if (!y.empty()) {
      compute(y.data<float>(), addend, activation_);
    }
    return;
  }
  const Tensor& y = call.output(0, DType::kFloat, broadcast(shape, residual->shape()));
  if (y.empty()) {
    return;
  }
  const Tensor result = y.count() == shape.count() ? y : call.run.temporary(DType::kFloat, shape);
  compute(result.data<float>(), nullptr, {});
  const float* addend = residual->data<float>();
  const Walk<3> walk(y.shape(),
                     {broadcast_strides(shape, y.shape()),
                      broadcast_strides(residual->shape(), y.shape()), y.shape().strides()});
  walk.visit(call.run, 1, [&](const auto& at, int64_t length) {
    float* row = y.raw<float>() + at[2];
    simd::table().arithmetic(simd::Arithmetic::kAdd, result.raw<float>() + at[0], walk.step(0),
                             addend + at[1], walk.step(1), row, length);
    simd::table().activate(activation_, row, row, length);
  });
}

}  // namespace epkit
