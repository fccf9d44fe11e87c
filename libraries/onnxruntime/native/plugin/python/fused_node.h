// Computing one fused node, which is the only part of the plugin that must be quick.
#pragma once

#include <vector>

#include "plugin/python/host.h"

namespace epkit::plugin {

// Stands before the Python class of the same name, in _plugin/fused.py.
class FusedNode : public OrtNodeComputeInfo {
 public:
  // Needs the GIL.
  FusedNode(const OrtApi& api, const python::Object& described);

 private:
  struct Input {
    size_t place;
    Kept name;
  };

  void compute(OrtKernelContext* context) const;
  python::Object view_of(const OrtKernelContext* context, size_t place) const;
  void copy_out(const python::Object& array, OrtKernelContext* context, size_t place) const;

  const OrtApi& api_;
  bool is_plain_;
  Kept function_;
  std::vector<Input> inputs_;
  std::vector<size_t> output_places_;
};

}  // namespace epkit::plugin
