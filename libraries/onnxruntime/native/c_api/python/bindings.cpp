// Inputs and outputs that are named once, for many runs.
#include "c_api/python/shared.h"

struct OrtIoBinding {
  // In the order in which they were first bound.
  struct Bound {
    size_t bind(std::string_view name, const OrtValue& value) {
      const size_t index = std::ranges::find(names, name) - names.begin();
      if (index == names.size()) {
        values.emplace_back();
        names.emplace_back(name);
      }
      values[index] = value;
      return index;
    }

    std::vector<std::string> names;
    std::vector<OrtValue> values;
  };

  // An empty `value` is replaced in each run.
  void bind_output(std::string_view name, const OrtValue& value) {
    const size_t index = outputs.bind(name, value);
    results.resize(outputs.values.size());
    results[index] = value;
  }

  Bound inputs, outputs;
  mutable std::vector<OrtValue> results;  // onnxruntime passes the binding of a run as const.
};

namespace epkit::c_api {
namespace {

void run_with(const OrtSession& session, const OrtRunOptions* options,
              const OrtIoBinding& binding) {
  const auto& [names, given] = binding.outputs;
  std::vector<OrtValue> values = given;
  std::vector<OrtValue*> outputs;
  for (auto& value : values) {
    outputs.push_back(&value);
  }
  run(session, options, pointers_to(binding.inputs.names), pointers_to(binding.inputs.values),
      pointers_to(names), outputs);
  binding.results = std::move(values);
}

}  // namespace

void serve_bindings(PythonApi& api) {
  SERVE(CreateIoBinding) = [](OrtSession&, OrtIoBinding*& out) { out = new OrtIoBinding; };
  api.ReleaseIoBinding = destroy;
  SERVE(BindInput) = [](OrtIoBinding& binding, std::string_view name, const OrtValue& value) {
    binding.inputs.bind(name, value);
  };
  SERVE(BindOutput) = [](OrtIoBinding& binding, std::string_view name, const OrtValue& value) {
    binding.bind_output(name, value);
  };
  SERVE(BindOutputToDevice) = [](OrtIoBinding& binding, std::string_view name,
                                 const OrtMemoryInfo* memory) {
    require_host(memory);
    binding.bind_output(name, {});
  };
  SERVE(ClearBoundInputs) = [](OrtIoBinding& binding) { binding.inputs = {}; };
  SERVE(ClearBoundOutputs) = [](OrtIoBinding& binding) {
    binding.outputs = {};
    binding.results.clear();
  };
  api.SynchronizeBoundInputs = ignore;
  api.SynchronizeBoundOutputs = ignore;
  SERVE_WITH_GIL(RunWithBinding) = [](OrtSession& session, const OrtRunOptions* options,
                                      const OrtIoBinding& binding) {
    run_with(session, options, binding);
  };

  // The names are joined, with no terminators.
  SERVE(GetBoundOutputNames) = [](const OrtIoBinding& binding, OrtAllocator& allocator,
                                  char*& buffer, size_t*& lengths, size_t& count) {
    std::string joined;
    lengths = allocate<size_t>(allocator, binding.outputs.names.size());
    count = 0;
    for (const auto& name : binding.outputs.names) {
      lengths[count++] = name.size();
      joined += name;
    }
    buffer = count ? copy_text(joined, allocator) : nullptr;
  };
  SERVE(GetBoundOutputValues) = [](const OrtIoBinding& binding, OrtAllocator& allocator,
                                   OrtValue**& values, size_t& count) {
    values = allocate<OrtValue*>(allocator, binding.results.size());
    count = 0;
    for (const auto& result : binding.results) {
      values[count++] = new OrtValue(result);
    }
  };
}

}  // namespace epkit::c_api
