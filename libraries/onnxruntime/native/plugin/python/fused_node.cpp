#include "plugin/python/fused_node.h"

#include <algorithm>
#include <optional>

#include "interpreter/arrays.h"

namespace epkit::plugin {
namespace {

using python::Object;

// Below this size, handing the GIL to another thread costs more than the copy.
constexpr size_t kLongCopyBytes = 1 << 18;

}  // namespace

FusedNode::FusedNode(const OrtApi& api, const Object& described)
    : OrtNodeComputeInfo{},
      api_(api),
      is_plain_(described.attribute("is_plain").integer()),
      function_(described.attribute(is_plain_ ? "run" : "compute").detach()) {
  const auto inputs = described.attribute("inputs"), outputs = described.attribute("outputs");
  for (size_t index = 0; index < inputs.size(); ++index) {
    inputs_.push_back({size_t(inputs[index][0].integer()), Kept(inputs[index][1].detach())});
  }
  for (size_t index = 0; index < outputs.size(); ++index) {
    output_places_.push_back(outputs[index].integer());
  }

  ort_version_supported = kOrtApiVersion;
  CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) -> OrtStatus* {
    *state = nullptr;
    return nullptr;
  };
  Compute = [](OrtNodeComputeInfo* info, void*, OrtKernelContext* context) {
    const auto& self = *static_cast<FusedNode*>(info);
    return in_python(self.api_, [&] { self.compute(context); });
  };
  ReleaseState = [](OrtNodeComputeInfo*, void*) {};
}

void FusedNode::compute(OrtKernelContext* context) const {
  if (!is_plain_) {
    call(function_.get(), python::address_of(context));
    return;
  }
  const auto feeds = Object::take(PyDict_New());
  for (const auto& [place, name] : inputs_) {
    if (PyDict_SetItem(feeds.get(), name.get(), view_of(context, place).get()) != 0) {
      python::throw_pending();
    }
  }
  const auto results = call(function_.get(), python::none(), feeds);
  for (size_t index = 0; index < output_places_.size(); ++index) {
    copy_out(results[index], context, output_places_[index]);
  }
}

Object FusedNode::view_of(const OrtKernelContext* context, size_t place) const {
  const OrtValue* value;
  check(api_, api_.KernelContext_GetInput(context, place, &value));
  ONNXTensorElementDataType type;
  const int64_t* shape;
  size_t rank, size;
  const void* data;
  check(api_, api_.GetTensorElementTypeAndShapeDataReference(value, &type, &shape, &rank));
  check(api_, api_.GetTensorSizeInBytes(value, &size));
  check(api_, api_.GetTensorData(value, &data));
  return python::array_over(const_cast<void*>(data), size, type, {shape, rank});
}

// onnxruntime allocates each output itself, and only once it is told the shape.
void FusedNode::copy_out(const Object& array, OrtKernelContext* context, size_t place) const {
  const python::Elements elements(array);
  std::optional<python::WithoutGil> released;
  if (elements.size() >= kLongCopyBytes) {
    released.emplace();
  }
  const auto shape = elements.shape();
  OrtValue* value;
  size_t size;
  void* data;
  check(api_, api_.KernelContext_GetOutput(context, place, shape.data(), shape.size(), &value));
  check(api_, api_.GetTensorSizeInBytes(value, &size));
  if (size != elements.size()) {
    throw Failure(ORT_FAIL, "epkit and onnxruntime disagree on the type of the group's output " +
                                std::to_string(place));
  }
  check(api_, api_.GetTensorMutableData(value, &data));
  std::copy_n(static_cast<const char*>(elements.data()), size, static_cast<char*>(data));
}

}  // namespace epkit::plugin
