// Running a session, now or on another thread.
#include <cstring>

#include "c_api/python/shared.h"

namespace epkit::c_api {
namespace {

using Names = const char* const*;

// To have a provider write into the caller's buffers costs as much as to copy this many bytes.
constexpr size_t kWorthBinding = 128 << 10;

bool is_buffer(const OrtValue* output) {
  return output && output->tensor && bits_of(output->tensor->type) >= 8;
}

Object feeds_of(std::span<const char* const> names, std::span<const OrtValue* const> inputs) {
  auto feeds = Object::take(PyDict_New());
  for (size_t index = 0; index < names.size(); ++index) {
    const auto name = python::to_python(names[index]);
    if (PyDict_SetItem(feeds.get(), name.get(), to_feed(*inputs[index]).get()) != 0) {
      python::throw_pending();
    }
    if (static_cast<size_t>(PyDict_Size(feeds.get())) <= index) {
      invalid(std::string("the input '") + names[index] + "' is given twice");
    }
  }
  return feeds;
}

Object list_of(std::span<const char* const> names) {
  auto list = Object::take(PyList_New(names.size()));
  for (size_t index = 0; index < names.size(); ++index) {
    PyList_SetItem(list.get(), index, python::to_python(names[index]).detach());
  }
  return list;
}

// Only containers need it, so a tensor is spared the search.
const OrtTypeInfo* declared_type(const OrtSession& session, const char* name,
                                 const Object& result) {
  if (!PyList_Check(result.get()) && !PyDict_Check(result.get())) {
    return nullptr;
  }
  const auto found = std::ranges::find(session.outputs, name, &Port::name);
  return found == session.outputs.end() ? nullptr : &found->type;
}

void check_fit(const OrtValue& result, const OrtValue& given, const char* name) {
  const auto describe = [](const Tensor* tensor) {
    return !tensor ? "no tensor"
                   : "of the element type " + std::to_string(tensor->type) + " and the shape " +
                         to_text(tensor->shape);
  };
  const Tensor *source = result.tensor.get(), *target = given.tensor.get();
  if (target && (!source || source->type != target->type || source->shape != target->shape)) {
    invalid(std::string("the output '") + name + "' is " + describe(source) +
            ", but the value given for it is " + describe(target));
  }
}

void copy_into(OrtValue& given, const OrtValue& result) {
  if (!given.tensor) {
    given = result;
  } else if (given.tensor->has_strings()) {
    given.tensor->strings = result.tensor->strings;
  } else if (given.tensor->size && given.tensor->data != result.tensor->data) {
    std::memmove(given.tensor->data, result.tensor->data, given.tensor->size);
  }
}

// The arguments of `RunAsync`. The caller must keep only the tensors' memory and `outputs`.
struct QueuedRun {
  void operator()(const std::function<void()>& finished) const {
    const python::Call gil;  // Throws at exit, when it is too late to call the program back.
    OrtStatus* status = as_status(make_status, [&] {
      run(session, options ? &*options : nullptr, pointers_to(input_names), pointers_to(inputs),
          pointers_to(output_names), outputs);
    });
    const python::WithoutGil released;
    finished();
    callback(user_data, outputs.data(), status ? 0 : outputs.size(), status);
  }

  const OrtSession& session;
  std::optional<OrtRunOptions> options;
  std::vector<std::string> input_names;
  std::vector<OrtValue> inputs;
  std::vector<std::string> output_names;
  std::span<OrtValue*> outputs;
  RunAsyncCallbackFn callback;
  void* user_data;
};

}  // namespace

void run(const OrtSession& session, const OrtRunOptions* options,
         std::span<const char* const> input_names, std::span<const OrtValue* const> inputs,
         std::span<const char* const> output_names, std::span<OrtValue*> outputs) {
  if (outputs.empty()) {
    invalid("a run must ask for at least one output");
  }
  size_t given_bytes = 0;
  for (const OrtValue* output : outputs) {
    given_bytes += is_buffer(output) ? output->tensor->size : 0;
  }
  Object buffers;
  if (given_bytes >= kWorthBinding) {
    buffers = python::tuple_of(outputs.size(), [&](size_t index) {
      return is_buffer(outputs[index]) ? to_feed(*outputs[index]) : python::none();
    });
  }
  const auto names = list_of(output_names), feeds = feeds_of(input_names, inputs);
  const auto chosen = options ? *options->options : python::none();
  const auto results =
      buffers.get() ? (*session.session).call_method("run_into", names, feeds, chosen, buffers)
                    : (*session.run)(names, feeds, chosen);

  // Nothing is handed over until nothing can fail.
  std::vector<std::unique_ptr<OrtValue>> values(outputs.size());
  for (size_t index = 0; index < outputs.size(); ++index) {
    if (buffers.get() && is_buffer(outputs[index])) {
      continue;
    }
    const Object result = results[index];
    values[index] = std::make_unique<OrtValue>(
        from_result(result, declared_type(session, output_names[index], result)));
    if (outputs[index]) {
      check_fit(*values[index], *outputs[index], output_names[index]);
    }
  }
  for (size_t index = 0; index < outputs.size(); ++index) {
    if (!outputs[index]) {
      outputs[index] = values[index].release();
    } else if (values[index]) {
      copy_into(*outputs[index], *values[index]);
    }
  }
}

void serve_runs(PythonApi& api) {
  SERVE_WITH_GIL(Run) = [](OrtSession& session, const OrtRunOptions* options, Names input_names,
                           const OrtValue* const* inputs, size_t input_count, Names output_names,
                           size_t output_count, OrtValue** outputs) {
    run(session, options, pointers(input_names, input_count, "the array of input names"),
        pointers(inputs, input_count, "the array of inputs"),
        pointers(output_names, output_count, "the array of output names"),
        items(outputs, output_count, "the array of outputs"));
  };
  SERVE_WITH_GIL(RunAsync) = [](OrtSession& session, const OrtRunOptions* options,
                                Names input_names, const OrtValue* const* inputs,
                                size_t input_count, Names output_names, size_t output_count,
                                OrtValue** outputs, RunAsyncCallbackFn callback, void* user_data) {
    if (!callback) {
      invalid("RunAsync needs a callback");
    }
    const auto fed = pointers(input_names, input_count, "the array of input names");
    const auto wanted = pointers(output_names, output_count, "the array of output names");
    QueuedRun queued{session,
                     options ? std::optional(*options) : std::nullopt,
                     {fed.begin(), fed.end()},
                     {},
                     {wanted.begin(), wanted.end()},
                     items(outputs, output_count, "the array of outputs"),
                     callback,
                     user_data};
    for (const OrtValue* input : pointers(inputs, input_count, "the array of inputs")) {
      queued.inputs.push_back(*input);
    }
    session.async_runs->add(std::move(queued));
  };
}

}  // namespace epkit::c_api
