// What the files of the second library share. Its other half is epkit_onnxruntime._c_api.
#pragma once

#include "c_api/python/async_runs.h"
#include "c_api/table.h"
#include "interpreter/call.h"
#include "interpreter/object.h"

#define SERVE_WITH_GIL(name) SERVE_WITHIN(::epkit::python::Call, name)

namespace epkit::c_api {

using python::Object;

// A reference that any thread may drop, with the GIL or without. Copies share it.
class Held {
 public:
  Held() = default;
  explicit Held(Object object)
      : object_(object.detach(),
                [](void* held) { python::release(static_cast<PyObject*>(held)); }) {}
  explicit Held(std::shared_ptr<void> shared) : object_(std::move(shared)) {}

  Object operator*() const { return Object::borrow(static_cast<PyObject*>(object_.get())); }
  const std::shared_ptr<void>& shared() const { return object_; }

 private:
  std::shared_ptr<void> object_;
};

// Calls a function of epkit_onnxruntime._c_api, which is imported first if need be.
template <class... Arguments>
Object call(const char* function, const Arguments&... arguments) {
  return python::import("epkit_onnxruntime._c_api").call_method(function, arguments...);
}

template <class Function>
Object address_of_function(Function* function) {
  return python::address_of(reinterpret_cast<void*>(function));
}

// An input or an output of a model.
struct Port {
  std::string name;
  OrtTypeInfo type;
};

// A tensor of whole bytes becomes an array of the same memory. All else is copied.
Object to_feed(const OrtValue& value);
// Likewise the other way. `declared` may be null, and tells what an empty container would hold.
OrtValue from_result(const Object& result, const OrtTypeInfo* declared);

// The arguments of `Run`. Each null among `outputs` is replaced by a new value, unless it throws.
void run(const OrtSession& session, const OrtRunOptions* options,
         std::span<const char* const> input_names, std::span<const OrtValue* const> inputs,
         std::span<const char* const> output_names, std::span<OrtValue*> outputs);

inline std::vector<const char*> pointers_to(const std::vector<std::string>& names) {
  std::vector<const char*> pointers(names.size());
  std::ranges::transform(names, pointers.begin(), &std::string::c_str);
  return pointers;
}

inline std::vector<const OrtValue*> pointers_to(const std::vector<OrtValue>& values) {
  std::vector<const OrtValue*> pointers(values.size());
  std::ranges::transform(values, pointers.begin(), [](const OrtValue& value) { return &value; });
  return pointers;
}

void serve_bindings(PythonApi& api);
void serve_environments(PythonApi& api);
void serve_options(PythonApi& api);
void serve_runs(PythonApi& api);
void serve_sessions(PythonApi& api);

}  // namespace epkit::c_api

// For sessions that have no threads of their own.
struct OrtThreadingOptions {
  int threads = 0;
  bool flushes_denormals = false;
};

struct OrtEnv {
  epkit::c_api::Held environment;
  OrtThreadingOptions threading;
};

struct OrtSessionOptions {
  epkit::c_api::Held options;
};

struct OrtRunOptions {
  epkit::c_api::Held options;
  // Only kept, to be given back.
  std::string tag = {};
  std::map<std::string, std::string, std::less<>> entries = {};
  int severity = -1;
  int verbosity = 0;
};

struct OrtSession {
  epkit::c_api::Held session;
  epkit::c_api::Held run;
  std::vector<epkit::c_api::Port> inputs, outputs, initializers;
  std::shared_ptr<epkit::c_api::AsyncRuns> async_runs;
};
