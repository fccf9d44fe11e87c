// onnxruntime's factory and provider. They forward to the Python classes in _plugin/provider.py.
#include <atomic>
#include <span>

#include "plugin/entry.h"
#include "plugin/python/fused_node.h"

namespace epkit::plugin {
namespace {

using python::address_of;
using python::Object;

// The address of each function that our header declares, by name. Python calls them by ctypes.
Object functions_of(const OrtApi& api) {
  auto functions = Object::take(PyDict_New());
  const auto add = [&](const char* name, auto* function) {
    functions.call_method("__setitem__", name, address_of(reinterpret_cast<void*>(function)));
  };
#define SLOT(name, ...) add(#name, api.name);
#define PLAIN_SLOT(result, name, ...) add(#name, api.name);
#define UNUSED(name)
#define UNUSED_PLAIN(name)
#include "abi/slots.inc"
  return functions;
}

class Provider : public OrtEp {
 public:
  Provider(const OrtApi& api, const char* name, Object hosted)
      : OrtEp{}, api_(api), name_(name), hosted_(hosted.detach()) {
    ort_version_supported = kOrtApiVersion;
    GetName = [](const OrtEp* ep) { return static_cast<const Provider*>(ep)->name_; };
    GetCapability = [](OrtEp* ep, const OrtGraph* graph, OrtEpGraphSupportInfo* claims) {
      return in_python(of(ep).api_, [&] { of(ep).claim(graph, claims); });
    };
    Compile = [](OrtEp* ep, const OrtGraph**, const OrtNode** nodes, size_t count,
                 OrtNodeComputeInfo** infos, OrtNode**) {
      return in_python(of(ep).api_, [&] { of(ep).compile({nodes, count}, infos); });
    };
    // They are this object's, and go with it.
    ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo**, size_t) {};
    OnRunStart = [](OrtEp* ep, const OrtRunOptions*) { return of(ep).warn_once_if_idle(); };
  }

  // Once the process is exiting this fails, and all is left as it is.
  ~Provider() {
    if (auto* status = in_python(api_, [&] { call(method("close").get()); })) {
      api_.ReleaseStatus(status);
    }
  }

 private:
  static Provider& of(OrtEp* ep) { return *static_cast<Provider*>(ep); }

  Object method(const char* name) const { return Object::borrow(hosted_.get()).attribute(name); }

  void claim(const OrtGraph* graph, OrtEpGraphSupportInfo* claims) const {
    const OrtNodeFusionOptions options{kOrtApiVersion, /*drop_constant_initializers=*/true};
    const auto groups = call(method("claim").get(), address_of(graph));
    for (size_t number = 0; number < groups.size(); ++number) {
      const auto group = groups[number];
      std::vector<const OrtNode*> nodes(group.size());
      for (size_t index = 0; index < nodes.size(); ++index) {
        nodes[index] = static_cast<const OrtNode*>(PyLong_AsVoidPtr(group[index].get()));
      }
      check(api_, api_.GetEpApi()->EpGraphSupportInfo_AddNodesToFuse(claims, nodes.data(),
                                                                     nodes.size(), &options));
    }
  }

  void compile(std::span<const OrtNode*> nodes, OrtNodeComputeInfo** infos) {
    for (const OrtNode* node : nodes) {
      const auto described = call(method("compile").get(), address_of(node));
      *infos++ = fused_.emplace_back(std::make_unique<FusedNode>(api_, described)).get();
    }
  }

  OrtStatus* warn_once_if_idle() {
    if (!fused_.empty() || has_warned_.exchange(true)) {
      return nullptr;
    }
    return in_python(api_, [&] { call(method("warn_of_idleness").get()); });
  }

  const OrtApi& api_;
  const char* name_;
  Kept hosted_;
  std::vector<std::unique_ptr<FusedNode>> fused_;
  std::atomic<bool> has_warned_ = false;
};

// Never destroyed; see `ReleaseEpFactory`.
class Factory : public OrtEpFactory {
 public:
  Factory(const OrtApi& api, Object factory)
      : OrtEpFactory{},
        api_(api),
        name_(factory.attribute("name").text()),
        vendor_(factory.attribute("vendor").text()),
        version_(factory.attribute("version").text()),
        create_(factory.attribute("create").detach()) {
    ort_version_supported = kOrtApiVersion;
    GetName = [](const OrtEpFactory* self) { return of(self).name_.c_str(); };
    GetVendor = [](const OrtEpFactory* self) { return of(self).vendor_.c_str(); };
    GetVendorId = [](const OrtEpFactory*) { return uint32_t{0}; };
    GetVersion = [](const OrtEpFactory* self) { return of(self).version_.c_str(); };
    IsStreamAware = [](const OrtEpFactory*) { return false; };
    CreateDataTransfer = [](OrtEpFactory*, OrtDataTransferImpl** transfer) -> OrtStatus* {
      *transfer = nullptr;
      return nullptr;
    };
    GetSupportedDevices = attach_to_host;
    CreateEp = create_provider;
    ReleaseEp = [](OrtEpFactory*, OrtEp* ep) { delete static_cast<Provider*>(ep); };
  }

 private:
  static const Factory& of(const OrtEpFactory* self) { return *static_cast<const Factory*>(self); }

  // Whatever its own device is, the provider takes and gives tensors in the host's memory.
  static OrtStatus* attach_to_host(OrtEpFactory* self, const OrtHardwareDevice* const* devices,
                                   size_t count, OrtEpDevice** supported, size_t room,
                                   size_t* supported_count) {
    const OrtApi& api = of(self).api_;
    *supported_count = 0;
    for (const auto* device : std::span(devices, count)) {
      if (room > 0 && api.HardwareDevice_Type(device) == OrtHardwareDeviceType_CPU) {
        auto* status = api.GetEpApi()->CreateEpDevice(self, device, nullptr, nullptr, supported);
        *supported_count = status ? 0 : 1;
        return status;
      }
    }
    return nullptr;
  }

  static OrtStatus* create_provider(OrtEpFactory* self, const OrtHardwareDevice* const*,
                                    const OrtKeyValuePairs* const*, size_t,
                                    const OrtSessionOptions* options, const OrtLogger* logger,
                                    OrtEp** ep) {
    const Factory& factory = of(self);
    return in_python(factory.api_, [&] {
      auto hosted = call(factory.create_.get(), address_of(options), address_of(logger));
      *ep = new Provider(factory.api_, factory.name_.c_str(), std::move(hosted));
    });
  }

  const OrtApi& api_;
  std::string name_, vendor_, version_;
  Kept create_;
};

}  // namespace
}  // namespace epkit::plugin

OrtEpFactory* EpkitCreateFactory(const OrtApi& api, const char* release, const char* registered,
                                 const OrtLogger* logger) {
  using namespace epkit;
  const python::Call holds_gil;
  const auto kind = python::import("epkit_onnxruntime._plugin.provider").attribute("Factory");
  return new plugin::Factory(
      api, kind(registered, plugin::functions_of(api), release, python::address_of(logger)));
}
