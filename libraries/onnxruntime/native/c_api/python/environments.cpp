// Environments, which in epkit come down to a log, and what else concerns the whole process.
#include <cstring>

#include "c_api/python/shared.h"

namespace epkit::c_api {
namespace {

OrtEnv* new_environment(OrtLoggingLevel severity, const char* log_id,
                        OrtLoggingFunction log = nullptr, void* parameter = nullptr,
                        const OrtThreadingOptions& threading = {}) {
  auto environment = call("Environment", int{severity}, log_id ? log_id : "",
                          address_of_function(log), python::address_of(parameter));
  return new OrtEnv{Held(std::move(environment)), threading};
}

void serve_threading(OrtApi& api) {
  SERVE(CreateThreadingOptions) = [](OrtThreadingOptions*& out) { out = new OrtThreadingOptions; };
  api.ReleaseThreadingOptions = destroy;
  SERVE(SetGlobalIntraOpNumThreads) = [](OrtThreadingOptions& options, int threads) {
    options.threads = threads;
  };
  SERVE(SetGlobalDenormalAsZero) = [](OrtThreadingOptions& options) {
    options.flushes_denormals = true;
  };
  api.SetGlobalInterOpNumThreads = ignore;
  api.SetGlobalSpinControl = ignore;
}

void serve_provider_list(OrtApi& api) {
  SERVE_WITH_GIL(GetAvailableProviders) = [](char**& out, int& count) {
    const auto names = call("get_available_providers");
    out = new char*[names.size()];
    for (count = 0; count < static_cast<int>(names.size()); ++count) {
      const auto name = names[count].text();
      out[count] = std::strcpy(new char[name.size() + 1], name.c_str());
    }
  };
  SERVE(ReleaseAvailableProviders) = [](char** names, int count) {
    for (int index = 0; names && index < count; ++index) {
      delete[] names[index];
    }
    delete[] names;
  };
}

}  // namespace

void serve_environments(PythonApi& api) {
  SERVE_WITH_GIL(CreateEnv) = [](OrtLoggingLevel severity, const char* id, OrtEnv*& out) {
    out = new_environment(severity, id);
  };
  SERVE_WITH_GIL(CreateEnvWithCustomLogger) =
      [](OrtLoggingFunction log, void* parameter, OrtLoggingLevel severity, const char* id,
         OrtEnv*& out) { out = new_environment(severity, id, log, parameter); };
  SERVE_WITH_GIL(CreateEnvWithGlobalThreadPools) =
      [](OrtLoggingLevel severity, const char* id, const OrtThreadingOptions& threading,
         OrtEnv*& out) { out = new_environment(severity, id, nullptr, nullptr, threading); };
  SERVE_WITH_GIL(CreateEnvWithCustomLoggerAndGlobalThreadPools) =
      [](OrtLoggingFunction log, void* parameter, OrtLoggingLevel severity, const char* id,
         const OrtThreadingOptions& threading,
         OrtEnv*& out) { out = new_environment(severity, id, log, parameter, threading); };
  SERVE_WITH_GIL(UpdateEnvWithCustomLogLevel) = [](OrtEnv& env, OrtLoggingLevel severity) {
    (*env.environment).call_method("set_severity", int{severity});
  };
  SERVE(ReleaseEnv) = [](OrtEnv& env) {
    const std::unique_ptr<OrtEnv> owned(&env);
    const python::Call gil;
    (*env.environment).call_method("close");
  };
  api.EnableTelemetryEvents = ignore;
  api.DisableTelemetryEvents = ignore;
  api.SetLanguageProjection = ignore;
  serve_threading(api);
  serve_provider_list(api);
}

}  // namespace epkit::c_api
