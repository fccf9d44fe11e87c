#include "interpreter/object.h"

#include "loader/failure.h"

namespace epkit::python {
namespace {

constexpr char kKeepBytes[] = "surrogateescape";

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
