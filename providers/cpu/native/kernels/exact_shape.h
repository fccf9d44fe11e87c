// The elements of an input that can have only one shape.
#pragma once

#include "runtime/kernel.h"

namespace epkit {

template <class T>
const T* data_of_shape(const Tensor& tensor, const Shape& shape, const char* name) {
  require(tensor.shape() == shape, name, " must have the shape ", shape, ", not ", tensor.shape());
  return tensor.data<T>();
}

// Null if the input was left out.
template <class T>
const T* data_of_shape(const Tensor* tensor, const Shape& shape, const char* name) {
  return tensor ? data_of_shape<T>(*tensor, shape, name) : nullptr;
}

}  // namespace epkit
