// What flows between kernels: tensors, sequences of them, and objects only Python understands.
#pragma once

#include <forward_list>
#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "runtime/dtype.h"
#include "runtime/memory.h"
#include "runtime/shape.h"

namespace epkit {

// Dense and row-major. Copies share the elements. Kernels write only to tensors they created.
class Tensor {
 public:
  Tensor() = default;
  // Uninitialised; from the heap if `arena` is null.
  Tensor(Arena* arena, DType dtype, const Shape& shape);
  Tensor(SpareBlocks& spares, DType dtype, const Shape& shape);
  // Over memory that someone else keeps alive.
  static Tensor borrow(DType dtype, const Shape& shape, const void* data);

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int rank() const { return shape_.rank(); }
  int64_t count() const { return count_; }
  int64_t bytes() const { return count_ * size_of(dtype_); }
  bool empty() const { return count_ == 0; }

  // The size along a checked axis, which may count from the back.
  int64_t dim(int64_t axis) const { return shape_[normalize_axis(axis, rank())]; }

  // The elements, after checking their type.
  template <class T>
  T* data() const {
    require(dtype_ == dtype_of<T>, "expected elements of type ", dtype_of<T>, ", got ", dtype_);
    return reinterpret_cast<T*>(data_);
  }
  template <class T>
  std::span<T> span() const {
    return {data<T>(), static_cast<size_t>(count_)};
  }
  // The elements as any type of their size.
  template <class T = std::byte>
  T* raw() const {
    return reinterpret_cast<T*>(data_);
  }

  // For operands such as axes and sizes. They accept any ordinary number type that fits.
  int64_t to_integer() const;
  double to_real() const;
  std::vector<int64_t> to_integers() const;
  Shape to_shape() const;

  // Views of the same memory.
  Tensor reshaped(const Shape& shape) const;
  Tensor reinterpreted(DType dtype) const;
  Tensor window(int64_t first_element, const Shape& shape) const;

  void fill_zero() const;
  void copy_from(const Tensor& source) const;

  const Buffer& buffer() const { return buffer_; }
  Buffer take_buffer() && { return std::move(buffer_); }

 private:
  int64_t integer_at(int64_t index) const;

  DType dtype_ = DType::kUndefined;
  Shape shape_;
  int64_t count_ = 0;
  std::byte* data_ = nullptr;
  Buffer buffer_;
};

// An optional value that is absent. One that is present is just the value.
using Nothing = std::monostate;
using Sequence = std::vector<Tensor>;
// A map, or a sequence of anything but tensors: a Python object that native code only passes on.
using Opaque = std::shared_ptr<void>;
using Value = std::variant<Nothing, Tensor, Sequence, Opaque>;

const Tensor& as_tensor(const Value& value);
const Sequence& as_sequence(const Value& value);

// Owns the text behind String elements.
class StringPool {
 public:
  String add(std::string text) { return {&texts_.emplace_front(std::move(text))}; }

 private:
  std::forward_list<std::string> texts_;
};

}  // namespace epkit
