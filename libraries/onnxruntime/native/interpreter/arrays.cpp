#include "interpreter/arrays.h"

// Through numpy's Python interface, a small run would take a microsecond longer.
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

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

void import_numpy() {
  if (PyArray_ImportNumPyAPI() < 0) {
    throw_pending();
  }
}

}  // namespace

Object array_over(void* data, size_t size, ONNXTensorElementDataType type,
                  std::span<const int64_t> shape) {
  import_numpy();
  static char nothing;  // An empty tensor may have no address.
  auto* dtype = reinterpret_cast<PyArray_Descr*>(dtype_of(type).detach());
  return Object::take(PyArray_NewFromDescr(&PyArray_Type, dtype, shape.size(), shape.data(),
                                           nullptr, size ? data : &nothing, NPY_ARRAY_CARRAY,
                                           nullptr));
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
  import_numpy();
  const bool is_ready = PyArray_Check(array.get()) &&
                        PyArray_IS_C_CONTIGUOUS(reinterpret_cast<PyArrayObject*>(array.get()));
  owner_ = is_ready ? array : Object::take(PyArray_FROM_OF(array.get(), NPY_ARRAY_C_CONTIGUOUS));
  auto* ready = reinterpret_cast<PyArrayObject*>(owner_.get());
  data_ = PyArray_DATA(ready);
  size_ = PyArray_NBYTES(ready);
  is_read_only_ = !PyArray_ISWRITEABLE(ready);
  shape_ = {PyArray_DIMS(ready), static_cast<size_t>(PyArray_NDIM(ready))};
}

}  // namespace epkit::python
