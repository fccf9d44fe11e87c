// The emulator as a runner library, which libvart loads just as it loads the hardware's.
#include <cstring>
#include <memory>
#include <vart/mm/host_flat_tensor_buffer.hpp>
#include <vart/runner_ext.hpp>

#include "emulator/program.h"

namespace epkit::vitisai {
namespace {

using Buffers = std::vector<vart::TensorBuffer*>;
using Tensors = std::vector<const xir::Tensor*>;

class EmulatedRunner : public vart::RunnerExt {
 public:
  explicit EmulatedRunner(const xir::Subgraph& subgraph)
      : program_(subgraph),
        input_tensors_(subgraph.get_sorted_input_tensors()),
        output_tensors_(subgraph.get_sorted_output_tensors()),
        inputs_(allocate(input_tensors_)),
        outputs_(allocate(output_tensors_)) {}

  std::pair<std::uint32_t, int> execute_async(const Buffers& inputs,
                                              const Buffers& outputs) override {
    for (vart::TensorBuffer* input : inputs) {
      const auto codes = program_.codes(input->get_tensor()->get_name());
      std::memcpy(codes.data(), address_of(*input), codes.size());
    }
    program_.run();
    for (vart::TensorBuffer* output : outputs) {
      const auto codes = program_.codes(output->get_tensor()->get_name());
      std::memcpy(address_of(*output), codes.data(), codes.size());
    }
    return {0, 0};
  }

  int wait(int, int) override { return 0; }
  Tensors get_input_tensors() override { return input_tensors_; }
  Tensors get_output_tensors() override { return output_tensors_; }
  Buffers get_inputs() override { return inputs_; }
  Buffers get_outputs() override { return outputs_; }

 private:
  static void* address_of(vart::TensorBuffer& buffer) {
    const std::vector<int> origin(buffer.get_tensor()->get_shape().size());
    return reinterpret_cast<void*>(buffer.data(origin).first);
  }

  Buffers allocate(const Tensors& tensors) {
    Buffers buffers;
    for (const xir::Tensor* tensor : tensors) {
      const auto dense = vart::mm::get_strides(tensor, /*ignore_def=*/true);
      owned_.push_back(std::make_unique<vart::mm::HostFlatTensorBuffer>(tensor, dense));
      buffers.push_back(owned_.back().get());
    }
    return buffers;
  }

  Program program_;
  std::vector<std::unique_ptr<vart::TensorBuffer>> owned_;
  Tensors input_tensors_, output_tensors_;
  Buffers inputs_, outputs_;
};

}  // namespace
}  // namespace epkit::vitisai

extern "C" __attribute__((visibility("default"))) vart::Runner* create_runner_with_attrs(
    const xir::Subgraph* subgraph, xir::Attrs*) {
  return new epkit::vitisai::EmulatedRunner(*subgraph);
}
