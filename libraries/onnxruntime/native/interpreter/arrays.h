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
  Elements(const Elements&) = delete;
  ~Elements() { PyBuffer_Release(&view_); }

  // The array that holds the bytes.
  Object owner() const { return Object::borrow(view_.obj); }
  void* data() const { return view_.buf; }
  size_t size() const { return view_.len; }
  bool is_read_only() const { return view_.readonly; }
  std::span<const int64_t> shape() const { return {view_.shape, static_cast<size_t>(view_.ndim)}; }

 private:
  Py_buffer view_;
};

}  // namespace epkit::python
