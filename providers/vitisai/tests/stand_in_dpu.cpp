// A DPU for AMD's unmodified runner to drive, installed with LD_PRELOAD. It cannot execute machine
// code: it finds the subgraph that has this code in $STAND_IN_DPU_MODEL, and has the emulator
// compute it. Host and device memory are apart, so a forgotten synchronisation shows.
// It has a core for each fingerprint in $STAND_IN_DPU_FINGERPRINTS.
#include <cstdlib>
#include <cstring>
#include <map>
#include <sstream>
#include <stdexcept>
#include <vart/runner_ext.hpp>
#include <xir/buffer_object.hpp>
#include <xir/dpu_controller.hpp>
#include <xir/graph/graph.hpp>

namespace {

using Bytes = std::vector<char>;
constexpr size_t kBatch = 3;
constexpr size_t kRegistersPerItem = 8;

class Memory : public xir::BufferObject {
 public:
  Memory(size_t size, size_t, const std::string&) : host_(size), device_(size) {}

  size_t size() override { return host_.size(); }
  void* data_w() override { return host_.data(); }
  const void* data_r() const override { return host_.data(); }
  uint64_t phy(size_t offset) override { return reinterpret_cast<uint64_t>(&device_[offset]); }
  void sync_for_read(uint64_t at, size_t size) override { copy_to_host(&host_[at], size, at); }
  void sync_for_write(uint64_t at, size_t size) override { copy_from_host(&host_[at], size, at); }
  void copy_from_host(const void* source, size_t size, size_t at) override {
    std::memcpy(&device_[at], source, size);
  }
  void copy_to_host(void* target, size_t size, size_t at) override {
    std::memcpy(target, &device_[at], size);
  }

 private:
  Bytes host_, device_;
};

bool holds(uint64_t address, const Bytes& bytes) {
  return std::equal(bytes.begin(), bytes.end(), reinterpret_cast<const char*>(address));
}

void* host_address(vart::TensorBuffer* buffer) {
  const std::vector<int> origin(buffer->get_tensor()->get_shape().size());
  return reinterpret_cast<void*>(buffer->data(origin).first);
}

void* device_address(const xir::Tensor* tensor, const uint64_t* registers) {
  return reinterpret_cast<void*>(registers[tensor->get_attr<int>("reg_id")] +
                                 tensor->get_attr<int>("ddr_addr"));
}

void compute(const xir::Subgraph* subgraph, const uint64_t* registers) {
  const auto weights =
      subgraph->get_attr<std::map<std::string, Bytes>>("reg_id_to_parameter_value");
  if (!holds(registers[0], weights.at("REG_0"))) throw std::runtime_error("no weights uploaded");

  const auto options = xir::Attrs::create();
  const std::map<std::string, std::string> library{{"DPU", std::getenv("STAND_IN_DPU_EMULATOR")}};
  options->set_attr("lib", library);
  const auto emulator = vart::RunnerExt::create_runner(subgraph, options.get());
  for (vart::TensorBuffer* input : emulator->get_inputs()) {
    for (const xir::Op* upload : input->get_tensor()->get_producer()->get_fanout_ops()) {
      if (!subgraph->has_op(upload)) continue;
      const xir::Tensor* tensor = upload->get_output_tensor();
      std::memcpy(host_address(input), device_address(tensor, registers), tensor->get_data_size());
    }
  }
  emulator->execute_async(emulator->get_inputs(), emulator->get_outputs());
  for (vart::TensorBuffer* output : emulator->get_outputs()) {
    const xir::Tensor* tensor = output->get_tensor()->get_producer()->get_input_tensor("input");
    std::memcpy(device_address(tensor, registers), host_address(output), tensor->get_data_size());
  }
}

std::vector<uint64_t> fingerprints() {
  std::istringstream text(std::getenv("STAND_IN_DPU_FINGERPRINTS"));
  std::vector<uint64_t> result;
  for (uint64_t each; text >> std::hex >> each;)
    result.push_back(each);
  return result;
}

class Controller : public xir::DpuController {
 public:
  size_t get_num_of_dpus() const override { return fingerprints().size(); }
  size_t get_device_id(size_t) const override { return 0; }
  size_t get_core_id(size_t core) const override { return core; }
  uint64_t get_fingerprint(size_t core) const override { return fingerprints().at(core); }
  size_t get_batch_size(size_t) const override { return kBatch; }

  void run(size_t, const uint64_t code, const std::vector<uint64_t>& registers) override {
    const auto graph = xir::Graph::deserialize(std::getenv("STAND_IN_DPU_MODEL"));
    for (const xir::Subgraph* child : graph->get_root_subgraph()->get_children()) {
      if (!child->has_attr("mc_code") || !holds(code, child->get_attr<Bytes>("mc_code"))) continue;
      for (size_t item = 0; item < kBatch; ++item) {
        compute(child, &registers.at(item * kRegistersPerItem));
      }
      return;
    }
    throw std::runtime_error("unknown machine code");
  }
};

__attribute__((constructor)) void install() {
  using xir::BufferObject;
  xir::DpuController::registar("00_stand_in", [] { return std::make_shared<Controller>(); });
  BufferObject::the_factory_method<size_t&, size_t&, const std::string&> =
      BufferObject::factory_method_generator_t<Memory>::generate<size_t&, size_t&,
                                                                 const std::string&>();
}

}  // namespace
