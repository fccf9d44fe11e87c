// Python's objects, on its limited API. All of this needs the GIL, which a `Call` holds.
#pragma once

#include <Python.h>

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "platform/libraries.h"

namespace epkit::python {

// Throws Python's pending exception as a `Failure`, with onnxruntime's code for it.
[[noreturn]] EPKIT_EXPORT void throw_pending();

// An owned reference. One that outlives its `Call` must go through `detach` and `python::release`.
class EPKIT_EXPORT Object {
 public:
  Object() = default;
  Object(const Object& other) : object_(Py_XNewRef(other.object_)) {}
  Object(Object&& other) noexcept : object_(other.detach()) {}
  ~Object() { Py_XDECREF(object_); }
  Object& operator=(Object other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }

  // Of what one of Python's functions gave: a new or a borrowed reference, or null for an error.
  static Object take(PyObject* object) {
    if (!object) {
      throw_pending();
    }
    Object taken;
    taken.object_ = object;
    return taken;
  }
  static Object borrow(PyObject* object) { return take(Py_XNewRef(object)); }

  PyObject* get() const { return object_; }
  PyObject* detach() { return std::exchange(object_, nullptr); }
  bool is_none() const { return object_ == Py_None; }

  Object attribute(const char* name) const { return take(PyObject_GetAttrString(object_, name)); }
  size_t size() const;
  Object operator[](size_t index) const { return take(PySequence_GetItem(object_, index)); }
  int64_t integer() const;
  // Of a `str` or of `bytes`.
  std::string text() const;

  // The arguments go through `to_python`.
  template <class... Arguments>
  Object operator()(const Arguments&... arguments) const;
  template <class... Arguments>
  Object call_method(const char* name, const Arguments&... arguments) const {
    return attribute(name)(arguments...);
  }

 private:
  PyObject* object_ = nullptr;
};

inline Object none() {
  return Object::borrow(Py_None);
}

inline Object import(const char* module) {
  return Object::take(PyImport_ImportModule(module));
}

inline const Object& to_python(const Object& object) {
  return object;
}

// Bytes that are not UTF-8 become surrogates, as in Python's file names, and `text` restores them.
EPKIT_EXPORT Object to_python(std::string_view text);

// A path of onnxruntime's on Windows.
inline Object to_python(std::wstring_view text) {
  return Object::take(PyUnicode_FromWideChar(text.data(), text.size()));
}

template <std::integral Integer>
Object to_python(Integer number) {
  if constexpr (std::same_as<Integer, bool>) {
    return Object::take(PyBool_FromLong(number));
  } else {
    return Object::take(PyLong_FromLongLong(number));
  }
}

// An address, as ctypes takes it.
inline Object address_of(const void* pointer) {
  return Object::take(PyLong_FromVoidPtr(const_cast<void*>(pointer)));
}

// A tuple of `item(0)` to `item(count - 1)`.
template <class Item>
Object tuple_of(size_t count, Item item) {
  auto tuple = Object::take(PyTuple_New(count));
  for (size_t index = 0; index < count; ++index) {
    PyTuple_SetItem(tuple.get(), index, Object(to_python(item(index))).detach());
  }
  return tuple;
}

template <class... Arguments>
Object Object::operator()(const Arguments&... arguments) const {
  return take(PyObject_CallFunctionObjArgs(object_, to_python(arguments).get()..., nullptr));
}

}  // namespace epkit::python
