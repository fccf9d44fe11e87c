// The bindings to XIR, VART and the target library. _native.pyi says which calls can abort.
#include <google/protobuf/util/json_util.h>

#include <vitis/ai/target_factory.hpp>
#include <xir/dpu_controller.hpp>

#include "average.h"
#include "messages.h"
#include "runner.h"
#include "xmodel.h"

namespace epkit::vitisai {
namespace {

std::uint64_t fingerprint_of(const std::string& target) {
  const auto* factory = vitis::ai::target_factory();
  return factory->is_registered_target(target) ? factory->get_fingerprint(target) : 0;
}

std::string describe_target(std::uint64_t fingerprint) {
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  std::string json;
  const auto target = vitis::ai::target_factory()->create(fingerprint);
  if (!google::protobuf::util::MessageToJsonString(target, &json, options).ok()) {
    throw std::runtime_error("the target's description cannot be read");
  }
  return json;
}

std::vector<std::uint64_t> device_fingerprints() {
  const auto controller = xir::DpuController::get_instance();
  std::vector<std::uint64_t> fingerprints;
  for (std::size_t core = 0; core < controller->get_num_of_dpus(); ++core) {
    fingerprints.push_back(controller->get_fingerprint(core));
  }
  return fingerprints;
}

py::list take_messages() {
  py::list messages;
  for (const auto& [severity, text] : Messages::instance().take()) {
    messages.append(py::make_tuple(severity, py::bytes(text)));
  }
  return messages;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  Messages::instance();

  module.def("average_scale", &average_scale);
  module.def("describe_target", &describe_target);
  module.def("device_fingerprints", &device_fingerprints);
  module.def("fingerprint_of", &fingerprint_of);
  module.def("set_least_severity", [](int severity) { FLAGS_minloglevel = severity; });
  module.def("take_messages", &take_messages);
  module.def("write_xmodel", &write_xmodel);

  py::class_<Model, std::shared_ptr<Model>>(module, "Model")
      .def(py::init<const std::string&>())
      .def("ops", &Model::ops)
      .def("subgraphs", &Model::subgraphs);

  py::class_<Runner>(module, "Runner")
      .def(py::init<std::shared_ptr<Model>, std::size_t, const std::string&>())
      .def("batch", &Runner::batch)
      .def("inputs", &Runner::inputs)
      .def("outputs", &Runner::outputs)
      .def("execute", &Runner::execute)
      .def("run", &Runner::run);
}

}  // namespace epkit::vitisai
