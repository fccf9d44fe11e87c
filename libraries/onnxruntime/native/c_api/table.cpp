// What the library exports. A slot that is not served here goes to the second library, for which
// Python is started then, and not before: programs ask for the table while they are being loaded.
#include "c_api/table.h"

#include <array>
#include <cstdio>

#include "loader/loader.h"
#include "platform/libraries.h"

namespace epkit::c_api {
namespace {

// The release whose API epkit follows. Those after 1.24 add slots at the end, and we serve none.
constexpr uint32_t kNewestVersion = 32;
constexpr char kRelease[] = "1.32.0";
constexpr size_t kKnownSlots = sizeof(OrtApi) / sizeof(UnusedSlot);
constexpr size_t kLaterSlots = 96;

struct Table {
  OrtApi api;
  std::array<UnusedSlot, kLaterSlots> later;
};

[[gnu::noinline]] const PythonApi& python_api() {
  using Get = const PythonApi*();
  static const PythonApi& api =
      *reinterpret_cast<Get*>(loader::load("epkit_c_api_python", "EpkitPythonApi"))();
  return api;
}

[[gnu::noinline]] OrtStatus* lacking(const char* name) {
  char message[128];
  std::snprintf(message, sizeof message, "epkit stands in for onnxruntime here, and lacks %s",
                name);
  return make_status(ORT_NOT_IMPLEMENTED, message);
}

// Gives null, and sets `status`, if Python cannot be started.
[[gnu::noinline]] const PythonApi* python_api(OrtStatus*& status) {
  const PythonApi* api = nullptr;
  status = as_status(make_status, [&] { api = &python_api(); });
  return api;
}

template <detail::Name name, auto member, class Result, class... Arguments>
Result forward(Arguments... arguments) {
  OrtStatus* status;
  const PythonApi* api = python_api(status);
  if (api && api->*member) {
    return (api->*member)(arguments...);
  }
  if constexpr (std::is_same_v<Result, OrtStatus*>) {
    return status ? status : lacking(name.text);
  } else {
    release_status(status);
    return Result();
  }
}

// These three are called with any arguments, which the caller clears away.
template <detail::Name name>
OrtStatus* refuse() {
  return lacking(name.text);
}

template <size_t index>
OrtStatus* refuse_by_number() {
  char name[32];
  std::snprintf(name, sizeof name, "slot %zu of OrtApi", index);
  return lacking(name);
}

void* give_zero() {
  return nullptr;
}

template <size_t... indices>
std::array<UnusedSlot, kLaterSlots> later_slots(std::index_sequence<indices...>) {
  return {reinterpret_cast<UnusedSlot>(refuse_by_number<kKnownSlots + indices>)...};
}

void serve_statuses(OrtApi& api) {
  api.CreateStatus = make_status;
  api.ReleaseStatus = release_status;
  api.GetErrorCode = [](const OrtStatus* status) {
    return !status ? ORT_OK : status->code == kNoMemoryForStatus ? ORT_FAIL : status->code;
  };
  api.GetErrorMessage = [](const OrtStatus* status) {
    const bool has_none = status && status->code == kNoMemoryForStatus;
    return !status ? "" : has_none ? "out of memory" : status->message.c_str();
  };
}

Table make_table() {
  Table table{{}, later_slots(std::make_index_sequence<kLaterSlots>{})};
  OrtApi& api = table.api;
#define SLOT(name, ...) api.name = forward<#name, &OrtApi::name>;
#define PLAIN_SLOT(result, name, ...) SLOT(name)
#define UNUSED(name) api.name = reinterpret_cast<UnusedSlot>(refuse<#name>);
#define UNUSED_PLAIN(name) api.name = reinterpret_cast<UnusedSlot>(give_zero);
#include "abi/slots.inc"
  api.GetBuildInfoString = [] { return "epkit " EPKIT_VERSION ", standing in for onnxruntime"; };
  for (const auto serve :
       {serve_statuses, serve_memory, serve_metadata, serve_strings, serve_types, serve_values}) {
    serve(api);
  }
  return table;
}

const OrtApi* get_api(uint32_t version) {
  if (version < 1 || version > kNewestVersion) {
    std::fprintf(stderr, "epkit has versions 1 to %u of onnxruntime's API, and not %u.\n",
                 kNewestVersion, version);
    return nullptr;
  }
  static const Table table = make_table();
  return &table.api;
}

}  // namespace

#define FORWARD(name, ...) forward<#name, &PythonApi::name, OrtStatus*>(__VA_ARGS__)

extern "C" {

EPKIT_EXPORT const OrtApiBase* OrtGetApiBase() {
  static constexpr OrtApiBase base{get_api, [] { return kRelease; }};
  return &base;
}

EPKIT_EXPORT OrtStatus* OrtSessionOptionsAppendExecutionProvider_CPU(OrtSessionOptions* options,
                                                                     int /*use_arena*/) {
  return get_api(1)->SessionOptionsAppendExecutionProvider(options, "cpu", nullptr, nullptr, 0);
}

EPKIT_EXPORT OrtStatus* OrtSessionOptionsAppendExecutionProvider_CUDA(OrtSessionOptions* options,
                                                                      int device_id) {
  OrtCUDAProviderOptions cuda{};
  cuda.device_id = device_id;
  return get_api(1)->SessionOptionsAppendExecutionProvider_CUDA(options, &cuda);
}

EPKIT_EXPORT OrtStatus* EpkitSetFallbackCallback(OrtSessionOptions* options,
                                                 EpkitFallbackCallback callback, void* user_data) {
  return FORWARD(EpkitSetFallbackCallback, options, callback, user_data);
}

EPKIT_EXPORT OrtStatus* EpkitSetStrict(OrtSessionOptions* options, int strict) {
  return FORWARD(EpkitSetStrict, options, strict);
}

EPKIT_EXPORT OrtStatus* EpkitGetLastRun(const OrtSession* session, OrtAllocator* allocator,
                                        char** providers, int* fell_back) {
  return FORWARD(EpkitGetLastRun, session, allocator, providers, fell_back);
}

EPKIT_EXPORT OrtStatus* EpkitGetPlacement(const OrtSession* session, OrtAllocator* allocator,
                                          char** json) {
  return FORWARD(EpkitGetPlacement, session, allocator, json);
}

EPKIT_EXPORT OrtStatus* EpkitStartProfile(OrtSession* session, const char* path) {
  return FORWARD(EpkitStartProfile, session, path);
}

EPKIT_EXPORT OrtStatus* EpkitStopProfile(OrtSession* session) {
  return FORWARD(EpkitStopProfile, session);
}

// For `epkit doctor`: why this Python cannot be started in another program, or null if it can.
EPKIT_EXPORT const char* EpkitCheckLibpython(const char* python) {
  thread_local std::unique_ptr<OrtStatus, decltype(&release_status)> last(nullptr, release_status);
  last.reset(as_status(make_status, [&] { loader::check_libpython(python); }));
  return last ? get_api(1)->GetErrorMessage(last.get()) : nullptr;
}

}  // extern "C"

}  // namespace epkit::c_api
