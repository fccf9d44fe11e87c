// numpy's arrays over the host's memory, and the memory of numpy's arrays. Both need the GIL.
#pragma once

#include <span>

#include "abi/ort_api.h"
#include "interpreter/object.h"

namespace epkit::python {

// A writable array over the bytes at `data`, which must outlive it. The element type must take a
// whole number of bytes: strings and packed types need converting.
EPKIT_EXPORT Object array_over(void* data, size_t size, ONNXTensorElementDataType type,
                               std::span<const int64_t> shape);

// The element type of an array.
EPKIT_EXPORT ONNXTensorElementDataType element_type_of(const Object& array);

// An array's elements in C order. They are copied only if they are not already so.
class EPKIT_EXPORT Elements {
 public:
  explicit Elements(const Object& array);

  // The array that holds the bytes.
  Object owner() const { return owner_; }
  void* data() const { return data_; }
  size_t size() const { return size_; }
  bool is_read_only() const { return is_read_only_; }
  std::span<const int64_t> shape() const { return shape_; }

 private:
  Object owner_;
  void* data_;
  size_t size_;
  bool is_read_only_;
  std::span<const int64_t> shape_;
};

}  // namespace epkit::python
