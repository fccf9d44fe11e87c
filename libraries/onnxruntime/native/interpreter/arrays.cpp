#include "interpreter/arrays.h"

#include <array>

namespace epkit::python {
namespace {

// By element type, as they are met. Guarded by the GIL, and never released.
std::array<PyObject*, 64> dtypes;

Object dtype_of(ONNXTensorElementDataType type) {
  PyObject*& dtype = dtypes.at(type);
  if (!dtype) {
    dtype = import("epkit_onnxruntime._native").call_method("dtype_of", int{type}).detach();
  }
  return Object::borrow(dtype);
}

}  // namespace

Object array_over(void* data, size_t size, ONNXTensorElementDataType type,
                  std::span<const int64_t> shape) {
  static PyObject* ndarray = nullptr;  // A lock around its initialiser could deadlock with the GIL.
  if (!ndarray) {
    ndarray = import("numpy").attribute("ndarray").detach();
  }
  static char nothing;  // An empty tensor may have no address.
  const auto bytes = Object::take(
      PyMemoryView_FromMemory(size ? static_cast<char*>(data) : &nothing, size, PyBUF_WRITE));
  const auto sizes = tuple_of(shape.size(), [&](size_t axis) { return shape[axis]; });
  return Object::borrow(ndarray)(sizes, dtype_of(type), bytes);
}

ONNXTensorElementDataType element_type_of(const Object& array) {
  static PyObject* const name = PyUnicode_InternFromString("dtype");
  const auto dtype = Object::take(PyObject_GetAttr(array.get(), name));
  for (size_t type = 0; type < dtypes.size(); ++type) {
    if (dtypes[type] == dtype.get()) {
      return static_cast<ONNXTensorElementDataType>(type);
    }
  }
  const auto number = import("epkit_onnxruntime._native").call_method("number_of", dtype).integer();
  const auto type = static_cast<ONNXTensorElementDataType>(number);
  dtype_of(type);  // So that the loop finds it next time.
  return type;
}

Elements::Elements(const Object& array) {
  // No format is asked for, since bfloat16 and its like have none.
  if (PyObject_GetBuffer(array.get(), &view_, PyBUF_ND) != 0) {
    PyErr_Clear();
    if (PyObject_GetBuffer(array.call_method("copy").get(), &view_, PyBUF_ND) != 0) {
      throw_pending();
    }
  }
}

}  // namespace epkit::python
