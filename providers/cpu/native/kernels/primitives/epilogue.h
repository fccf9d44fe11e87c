// What a product or a convolution does to its result before storing it.
#pragma once

#include "runtime/kernel.h"
#include "simd/table.h"

namespace epkit {

// Output 0 = activation(result + residual), for float tensors.
class Epilogue {
 public:
  // `residual` is null, or has the shape of `y` and may be `y` itself.
  using Compute =
      FunctionRef<void(float* y, const float* residual, const simd::Activation& activation)>;

  Epilogue(const simd::Activation& activation, int residual_input)
      : activation_(activation), residual_input_(residual_input) {}
  Epilogue(const Setup& setup, int residual_input);

  const simd::Activation& activation() const { return activation_; }

  // Creates output 0, and has `compute` fill a result of `shape` unless that is empty. Only at run
  // time does it show whether the residual broadcasts; if so, it is added in a pass of its own.
  void produce(Call& call, const Shape& shape, Compute compute) const;

 private:
  simd::Activation activation_;
  int residual_input_;
};

// The elements of an optional input that holds one value per channel; null if it is absent.
template <class T>
const T* per_channel(const Tensor* tensor, int64_t channels, const char* name) {
  if (!tensor) {
    return nullptr;
  }
  require(tensor->count() == channels, "the ", name, " has the shape ", tensor->shape(),
          ", but there are ", channels, " channels");
  return tensor->data<T>();
}

// The attribute `scale`: a factor per output channel to fold into constant weights, or null.
inline const float* weight_scale(const Setup& setup, int64_t channels) {
  return per_channel<float>(setup.has("scale") ? &setup.tensor("scale") : nullptr, channels,
                            "scale");
}

}  // namespace epkit
