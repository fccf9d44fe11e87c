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

// If Python's pending exception is meant to end the program, as KeyboardInterrupt is, raises it
// again once onnxruntime has returned to Python. onnxruntime may only log the status that it gets.
void repeat_interruption();

// Calls `function`, which may take long enough to be interrupted.
template <class... Objects>
python::Object call(PyObject* function, const Objects&... arguments) {
  PyObject* result = PyObject_CallFunctionObjArgs(function, arguments.get()..., nullptr);
  if (!result) {
    repeat_interruption();
  }
  return python::Object::take(result);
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
