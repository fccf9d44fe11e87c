// What the parts of the plugin share: calls into onnxruntime, and calls into Python on its behalf.
#pragma once

#include <memory>

#include "abi/ort_ep.h"
#include "interpreter/call.h"
#include "interpreter/object.h"
#include "loader/failure.h"

namespace epkit::plugin {

// A reference that can be dropped without the GIL.
struct Release {
  void operator()(PyObject* object) const { python::release(object); }
};
using Kept = std::unique_ptr<PyObject, Release>;

// Throws one of onnxruntime's statuses as a `Failure`.
void check(const OrtApi& api, OrtStatus* status);

template <class... Objects>
python::Object call(PyObject* function, const Objects&... arguments) {
  return python::Object::borrow(function)(arguments...);
}

// Runs `body` with the GIL, and gives a status for its exception.
template <class Body>
OrtStatus* in_python(const OrtApi& api, Body body) {
  return as_status(api.CreateStatus, [&] {
    const python::Call holds_gil;
    body();
  });
}

}  // namespace epkit::plugin
