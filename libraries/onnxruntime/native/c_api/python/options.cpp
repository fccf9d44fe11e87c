// The options of a session and of a run. Python checks them, and knows what they mean.
#include "c_api/python/shared.h"

using Entries = std::map<std::string, std::string>;

struct OrtCUDAProviderOptionsV2 {
  Entries entries;
};

namespace epkit::c_api {
namespace {

using Options = OrtSessionOptions;
using Texts = const char* const*;

Object settings_of(const Options& options) {
  return (*options.options).attribute("settings");
}

template <class Value>
void set(const Object& object, const char* attribute, const Value& value) {
  if (PyObject_SetAttrString(object.get(), attribute, python::to_python(value).get()) != 0) {
    python::throw_pending();
  }
}

Entries entries_of(Texts keys, Texts values, size_t count) {
  pointers(keys, count, "the array of keys");
  pointers(values, count, "the array of values");
  Entries entries;
  for (size_t index = 0; index < count; ++index) {
    entries[keys[index]] = values[index];
  }
  return entries;
}

void append_provider(Options& options, std::string_view name, const Entries& entries) {
  const auto given = Object::take(PyDict_New());
  for (const auto& [key, value] : entries) {
    given.call_method("__setitem__", key, value);
  }
  (*options.options).call_method("append_provider", name, given);
}

template <class Character>
Object tuple_of_texts(const Character* const* texts, size_t count) {
  pointers(texts, count, "the array of names");
  return python::tuple_of(count, [&](size_t index) { return texts[index]; });
}

void serve_settings(PythonApi& api) {
  SERVE_WITH_GIL(SetIntraOpNumThreads) = [](Options& options, int threads) {
    set(settings_of(options), "intra_op_num_threads", threads);
  };
  SERVE_WITH_GIL(SetSessionGraphOptimizationLevel) = [](Options& options,
                                                        GraphOptimizationLevel level) {
    (*options.options).call_method("set_optimization_level", int{level});
  };
  SERVE_WITH_GIL(SetOptimizedModelFilePath) = [](Options& options, Path path) {
    set(settings_of(options), "optimized_model_filepath", path);
  };
  SERVE_WITH_GIL(EnableCpuMemArena) = [](Options& options) {
    set(settings_of(options), "enable_cpu_mem_arena", true);
  };
  SERVE_WITH_GIL(DisableCpuMemArena) = [](Options& options) {
    set(settings_of(options), "enable_cpu_mem_arena", false);
  };
  SERVE_WITH_GIL(EnableProfiling) = [](Options& options, Path prefix) {
    set(settings_of(options), "profile_file_prefix", prefix);
    set(settings_of(options), "enable_profiling", true);
  };
  SERVE_WITH_GIL(DisableProfiling) = [](Options& options) {
    set(settings_of(options), "enable_profiling", false);
  };
  SERVE_WITH_GIL(AddFreeDimensionOverride) = [](Options& options, std::string_view denotation,
                                                int64_t size) {
    settings_of(options).call_method("add_free_dimension_override_by_denotation", denotation, size);
  };
  SERVE_WITH_GIL(AddFreeDimensionOverrideByName) = [](Options& options, std::string_view name,
                                                      int64_t size) {
    settings_of(options).call_method("add_free_dimension_override_by_name", name, size);
  };
  SERVE_WITH_GIL(RegisterCustomOpsLibrary_V2) = [](Options& options, Path path) {
    settings_of(options).call_method("register_custom_ops_library", path);
  };
  SERVE_WITH_GIL(DisablePerSessionThreads) = [](Options& options) {
    set(settings_of(options), "use_per_session_threads", false);
  };
  SERVE_WITH_GIL(SetSessionLogId) = [](Options& options, std::string_view id) {
    set(settings_of(options), "logid", id);
  };
  SERVE_WITH_GIL(SetSessionLogSeverityLevel) = [](Options& options, int severity) {
    set(settings_of(options), "log_severity_level", severity);
  };
  SERVE_WITH_GIL(SetUserLoggingFunction) = [](Options& options, OrtLoggingFunction log,
                                              void* parameter) {
    (*options.options)
        .call_method("set_log_function", address_of_function(log), python::address_of(parameter));
  };
  SERVE_WITH_GIL(EpkitSetFallbackCallback) = [](Options& options, EpkitFallbackCallback callback,
                                                void* user_data) {
    (*options.options)
        .call_method("set_fallback_callback", address_of_function(callback),
                     python::address_of(user_data));
  };
  SERVE_WITH_GIL(EpkitSetStrict) = [](Options& options, int strict) {
    set(*options.options, "strict", strict != 0);
  };
  api.SetInterOpNumThreads = ignore;
  api.SetSessionExecutionMode = ignore;
  api.EnableMemPattern = ignore;
  api.DisableMemPattern = ignore;
  api.SetDeterministicCompute = ignore;
  api.SetSessionLogVerbosityLevel = ignore;
}

void serve_config_entries(OrtApi& api) {
  SERVE_WITH_GIL(AddSessionConfigEntry) = [](Options& options, std::string_view key,
                                             std::string_view value) {
    settings_of(options).call_method("add_session_config_entry", key, value);
  };
  SERVE_WITH_GIL(HasSessionConfigEntry) = [](const Options& options, std::string_view key,
                                             int& out) {
    out = (*options.options).call_method("has_entry", key).integer();
  };
  // With no buffer, it only tells the size.
  SERVE_WITH_GIL(GetSessionConfigEntry) = [](const Options& options, std::string_view key,
                                             char* buffer, size_t& size) {
    const auto value = settings_of(options).call_method("get_session_config_entry", key).text();
    const size_t room = std::exchange(size, value.size() + 1);
    if (buffer && room < size) {
      invalid("the entry needs a buffer of " + std::to_string(size) + " bytes");
    }
    if (buffer) {
      std::copy_n(value.c_str(), size, buffer);
    }
  };
}

void serve_weights(OrtApi& api) {
  SERVE_WITH_GIL(AddInitializer) = [](Options& options, std::string_view name,
                                      const OrtValue& value) {
    settings_of(options).call_method("add_initializer", name, call("OrtValue", to_feed(value)));
  };
  SERVE_WITH_GIL(AddExternalInitializers) = [](Options& options, Texts names,
                                               const OrtValue* const* values, size_t count) {
    pointers(values, count, "the array of values");
    const auto wrapped = [&](size_t index) { return call("OrtValue", to_feed(*values[index])); };
    settings_of(options).call_method("add_external_initializers", tuple_of_texts(names, count),
                                     python::tuple_of(count, wrapped));
  };
  SERVE_WITH_GIL(AddExternalInitializersFromFilesInMemory) =
      [](Options& options, const OrtChar* const* names, char* const* files, const size_t* sizes,
         size_t count) {
        pointers(files, count, "the array of files");
        items(sizes, count, "the array of lengths");
        const auto file = [&](size_t index) {
          return Object::take(PyMemoryView_FromMemory(files[index], sizes[index], PyBUF_READ));
        };
        settings_of(options).call_method(
            "add_external_initializers_from_files_in_memory", tuple_of_texts(names, count),
            python::tuple_of(count, file),
            python::tuple_of(count, [&](size_t index) { return sizes[index]; }));
      };
}

void serve_providers(OrtApi& api) {
  SERVE_WITH_GIL(SessionOptionsAppendExecutionProvider) =
      [](Options& options, std::string_view name, Texts keys, Texts values, size_t count) {
        append_provider(options, name, entries_of(keys, values, count));
      };
  SERVE_WITH_GIL(SessionOptionsAppendExecutionProvider_OpenVINO_V2) =
      [](Options& options, Texts keys, Texts values, size_t count) {
        append_provider(options, "OpenVINO", entries_of(keys, values, count));
      };
  SERVE_WITH_GIL(SessionOptionsAppendExecutionProvider_VitisAI) = [](Options& options, Texts keys,
                                                                     Texts values, size_t count) {
    append_provider(options, "VitisAI", entries_of(keys, values, count));
  };
  // Its other members only tune onnxruntime's kernels and arena.
  SERVE_WITH_GIL(SessionOptionsAppendExecutionProvider_CUDA) =
      [](Options& options, const OrtCUDAProviderOptions& cuda) {
        if (cuda.has_user_compute_stream) {
          unsupported("epkit's C API cannot run on the caller's CUDA stream");
        }
        append_provider(options, "CUDA", {{"device_id", std::to_string(cuda.device_id)}});
      };
  SERVE_WITH_GIL(SessionOptionsAppendExecutionProvider_CUDA_V2) =
      [](Options& options, const OrtCUDAProviderOptionsV2& cuda) {
        append_provider(options, "CUDA", cuda.entries);
      };
  SERVE(CreateCUDAProviderOptions) = [](OrtCUDAProviderOptionsV2*& out) {
    out = new OrtCUDAProviderOptionsV2;
  };
  SERVE(UpdateCUDAProviderOptions) = [](OrtCUDAProviderOptionsV2& cuda, Texts keys, Texts values,
                                        size_t count) {
    for (const auto& [key, value] : entries_of(keys, values, count)) {
      cuda.entries[key] = value;
    }
  };
  api.ReleaseCUDAProviderOptions = destroy;
}

void serve_run_options(OrtApi& api) {
  SERVE_WITH_GIL(CreateRunOptions) = [](OrtRunOptions*& out) {
    out = new OrtRunOptions{Held(call("RunOptions"))};
  };
  api.ReleaseRunOptions = destroy;
  SERVE_WITH_GIL(RunOptionsSetTerminate) = [](OrtRunOptions& run) {
    set(*run.options, "terminate", true);
  };
  SERVE_WITH_GIL(RunOptionsUnsetTerminate) = [](OrtRunOptions& run) {
    set(*run.options, "terminate", false);
  };
  SERVE_WITH_GIL(AddRunConfigEntry) = [](OrtRunOptions& run, std::string_view key,
                                         std::string_view value) {
    (*run.options).call_method("add_run_config_entry", key, value);
    run.entries[std::string(key)] = value;
  };
  SERVE(GetRunConfigEntry) = [](const OrtRunOptions& run, std::string_view key) {
    const auto found = run.entries.find(key);
    return found == run.entries.end() ? nullptr : found->second.c_str();
  };
  SERVE(RunOptionsSetRunTag) = [](OrtRunOptions& run, const char* tag) {
    run.tag = tag ? tag : "";
  };
  SERVE(RunOptionsGetRunTag) = [](const OrtRunOptions& run, const char*& out) {
    out = run.tag.c_str();
  };
  SERVE(RunOptionsSetRunLogSeverityLevel) = [](OrtRunOptions& run, int level) {
    run.severity = level;
  };
  SERVE(RunOptionsGetRunLogSeverityLevel) = [](const OrtRunOptions& run, int& out) {
    out = run.severity;
  };
  SERVE(RunOptionsSetRunLogVerbosityLevel) = [](OrtRunOptions& run, int level) {
    run.verbosity = level;
  };
  SERVE(RunOptionsGetRunLogVerbosityLevel) = [](const OrtRunOptions& run, int& out) {
    out = run.verbosity;
  };
}

}  // namespace

void serve_options(PythonApi& api) {
  SERVE_WITH_GIL(CreateSessionOptions) = [](Options*& out) {
    out = new Options{Held(call("Options"))};
  };
  SERVE_WITH_GIL(CloneSessionOptions) = [](const Options& options, Options*& out) {
    out = new Options{Held((*options.options).call_method("copy"))};
  };
  api.ReleaseSessionOptions = destroy;
  serve_settings(api);
  serve_config_entries(api);
  serve_weights(api);
  serve_providers(api);
  serve_run_options(api);
}

}  // namespace epkit::c_api
