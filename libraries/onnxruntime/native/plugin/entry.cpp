// The library that onnxruntime loads. The name under which it is registered chooses the provider.
#include "plugin/entry.h"

#include "loader/failure.h"
#include "loader/loader.h"

extern "C" EPKIT_EXPORT OrtStatus* CreateEpFactories(const char* registered, const OrtApiBase* base,
                                                     const OrtLogger* logger,
                                                     OrtEpFactory** factories, size_t room,
                                                     size_t* count) {
  using namespace epkit;
  *count = 0;
  return as_status(base->GetApi(1)->CreateStatus, [&] {
    const char* release = base->GetVersionString();
    const OrtApi* api = base->GetApi(kOrtApiVersion);
    if (!api || room == 0) {
      throw Failure(ORT_FAIL, std::string("epkit's providers cannot run inside onnxruntime ") +
                                  release + ". Remedy: use onnxruntime 1.24 or newer.");
    }
    const auto create = reinterpret_cast<decltype(&EpkitCreateFactory)>(
        loader::load("epkit_plugin_python", "EpkitCreateFactory"));
    factories[0] = create(*api, release, registered, logger);
    *count = 1;
  });
}

// The factory stays: onnxruntime releases it even while sessions are open, and they call it later.
extern "C" EPKIT_EXPORT OrtStatus* ReleaseEpFactory(OrtEpFactory*) {
  return nullptr;
}
