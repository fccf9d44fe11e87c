#include "runtime/value.h"

#include <cstring>

namespace epkit {

Tensor::Tensor(Arena* arena, DType dtype, const Shape& shape)
    : dtype_(dtype), shape_(shape), count_(shape.count()), buffer_(arena, bytes()) {
  data_ = buffer_.data();
}

Tensor::Tensor(SpareBlocks& spares, DType dtype, const Shape& shape)
    : dtype_(dtype), shape_(shape), count_(shape.count()), buffer_(spares, bytes()) {
  data_ = buffer_.data();
}

Tensor Tensor::borrow(DType dtype, const Shape& shape, const void* data) {
  Tensor tensor;
  tensor.dtype_ = dtype;
  tensor.shape_ = shape;
  tensor.count_ = shape.count();
  tensor.data_ = static_cast<std::byte*>(const_cast<void*>(data));
  return tensor;
}

int64_t Tensor::integer_at(int64_t index) const {
  int64_t result = 0;
  dispatch(Integers::With<bool>{}, dtype_,
           [&]<class T>() { result = static_cast<int64_t>(raw<T>()[index]); });
  return result;
}

int64_t Tensor::to_integer() const {
  require(count_ == 1, "expected a single number, got the shape ", shape_);
  return integer_at(0);
}

double Tensor::to_real() const {
  require(count_ == 1, "expected a single number, got the shape ", shape_);
  double result = 0;
  dispatch(Numbers{}, dtype_, [&]<class T>() { result = static_cast<double>(*raw<T>()); });
  return result;
}

std::vector<int64_t> Tensor::to_integers() const {
  check_allocation(count_ * sizeof(int64_t));
  std::vector<int64_t> result(count_);
  for (int64_t i = 0; i < count_; ++i) {
    result[i] = integer_at(i);
  }
  return result;
}

Shape Tensor::to_shape() const {
  require(rank() <= 1, "expected a list of integers, got the shape ", shape_);
  Shape result = Shape::filled(count_, 0);
  for (int64_t i = 0; i < count_; ++i) {
    result[i] = integer_at(i);
  }
  return result;
}

Tensor Tensor::reshaped(const Shape& shape) const {
  require(shape.count() == count_, "cannot reshape ", shape_, " to ", shape);
  Tensor view = *this;
  view.shape_ = shape;
  return view;
}

Tensor Tensor::reinterpreted(DType dtype) const {
  const bool has_pointers = dtype == DType::kString || dtype_ == DType::kString;
  require(dtype == dtype_ || (size_of(dtype) == size_of(dtype_) && !has_pointers),
          "cannot reinterpret ", dtype_, " as ", dtype);
  Tensor view = *this;
  view.dtype_ = dtype;
  return view;
}

Tensor Tensor::window(int64_t first_element, const Shape& shape) const {
  Tensor view = *this;
  view.shape_ = shape;
  view.count_ = shape.count();
  require(first_element >= 0 && first_element <= count_ - view.count_, "a window of ", shape,
          " at element ", first_element, " does not fit in ", shape_);
  view.data_ += first_element * size_of(dtype_);
  return view;
}

void Tensor::fill_zero() const {
  if (!empty()) {
    std::memset(data_, 0, bytes());
  }
}

void Tensor::copy_from(const Tensor& source) const {
  require(source.dtype_ == dtype_ && source.count_ == count_, "cannot copy ", source.dtype_,
          source.shape_, " into ", dtype_, shape_);
  if (!empty() && data_ != source.data_) {
    std::memcpy(data_, source.data_, bytes());
  }
}

const Tensor& as_tensor(const Value& value) {
  const Tensor* tensor = std::get_if<Tensor>(&value);
  require(tensor != nullptr, "expected a tensor");
  return *tensor;
}

const Sequence& as_sequence(const Value& value) {
  const Sequence* sequence = std::get_if<Sequence>(&value);
  require(sequence != nullptr, "expected a sequence of tensors");
  return *sequence;
}

}  // namespace epkit
