// Between Python objects and native values. All of it needs the GIL.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include "runtime/setup.h"

namespace epkit {

namespace py = pybind11;

// Borrows the memory of arrays, so `object` must outlive the result.
Value to_value(py::handle object, StringPool& strings);
Attribute to_attribute(py::handle object, StringPool& strings);

// The result owns its memory: a heap block that nothing else refers to is handed over, and any
// other is copied. Large blocks go to `spares` once Python lets go of them.
py::object to_python(Value value, const std::shared_ptr<SpareBlocks>& spares = nullptr);

// A reference that may be dropped without the GIL.
Opaque hold(py::handle object);

inline py::handle held(const Opaque& opaque) {
  return static_cast<PyObject*>(opaque.get());
}

// Safe on a daemon thread while Python exits, unlike pybind11's own calls.
py::object call_python(py::handle function, const py::tuple& arguments);

// Names and messages may hold any bytes.
py::str decode(std::string_view text);

}  // namespace epkit
