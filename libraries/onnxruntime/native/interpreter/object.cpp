#include "interpreter/object.h"

#include <memory>

#include "loader/failure.h"

namespace epkit::python {
namespace {

constexpr char kKeepBytes[] = "surrogateescape";

struct Interruption {
  PyObject *type, *value, *traceback;
  unsigned long thread;
};

// Python calls this on its main thread, between two instructions.
int raise_again(void* argument) {
  const std::unique_ptr<Interruption> raised(static_cast<Interruption*>(argument));
  PyErr_Restore(raised->type, raised->value, raised->traceback);
  if (raised->thread == PyThread_get_thread_ident()) {
    return -1;
  }
  PyErr_Clear();  // It came from another thread, and so not from a signal.
  return 0;
}

// An exception that is meant to end the program, as KeyboardInterrupt is, must not end as a status.
// It is raised again once the native code that called us has returned to Python.
void repeat_interruption() {
  const bool caller_is_python = PyEval_GetFrame() != nullptr;
  if (!caller_is_python || PyErr_ExceptionMatches(PyExc_Exception)) {
    return;
  }
  auto* raised = new Interruption{nullptr, nullptr, nullptr, PyThread_get_thread_ident()};
  PyErr_Fetch(&raised->type, &raised->value, &raised->traceback);
  Py_AddPendingCall(raise_again, raised);
  throw Failure(ORT_FAIL, "the program was interrupted");
}

Object fetch_exception() {
  PyObject *type, *exception, *traceback;
  PyErr_Fetch(&type, &exception, &traceback);
  PyErr_NormalizeException(&type, &exception, &traceback);
  if (exception && traceback) {
    PyException_SetTraceback(exception, traceback);
  }
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return exception ? Object::take(exception) : none();
}

}  // namespace

void throw_pending() {
  repeat_interruption();
  const Object exception = fetch_exception();
  PyObject* module = PyImport_ImportModule("epkit_onnxruntime._native");
  PyObject* status =
      module ? PyObject_CallMethod(module, "status_of", "(O)", exception.get()) : nullptr;
  Py_XDECREF(module);
  if (status) {
    const auto pair = Object::take(status);
    throw Failure(static_cast<OrtErrorCode>(pair[0].integer()), pair[1].text());
  }
  PyErr_Clear();
  PyObject* words = PyObject_ASCII(exception.get());
  PyErr_Clear();
  throw Failure(ORT_FAIL,
                "epkit cannot be imported in this program's Python: " +
                    (words ? Object::take(words).text() : "out of memory") +
                    ". Remedy: install it there, or set EPKIT_PYTHON to one that has it.");
}

size_t Object::size() const {
  const auto length = PyObject_Length(object_);
  if (length < 0) {
    throw_pending();
  }
  return length;
}

int64_t Object::integer() const {
  const auto number = PyLong_AsLongLong(object_);
  if (number == -1 && PyErr_Occurred()) {
    throw_pending();
  }
  return number;
}

std::string Object::text() const {
  const auto bytes = PyBytes_Check(object_)
                         ? *this
                         : take(PyUnicode_AsEncodedString(object_, "utf-8", kKeepBytes));
  return {PyBytes_AsString(bytes.get()), static_cast<size_t>(PyBytes_Size(bytes.get()))};
}

Object to_python(std::string_view text) {
  return Object::take(PyUnicode_DecodeUTF8(text.data(), text.size(), kKeepBytes));
}

}  // namespace epkit::python
