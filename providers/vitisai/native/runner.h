// The one way in which a subgraph is run. Hardware and emulation differ only in `library`.
#pragma once

#include <array>
#include <chrono>
#include <cstring>
#include <vart/runner_ext.hpp>

#include "epkit/gil.h"
#include "xmodel.h"

namespace epkit::vitisai {

class Runner {
 public:
  Runner(std::shared_ptr<Model> model, std::size_t child, const std::string& library)
      : model_(std::move(model)), options_(xir::Attrs::create()) {
    // Without this, VART would load whichever library the file names.
    options_->set_attr("lib", ByName<std::string>{{"DPU", library}});
    const xir::Subgraph* subgraph = model_->children().at(child);
    if (subgraph->get_attr<std::string>("device") != "DPU") {
      throw std::invalid_argument("the subgraph is not for a DPU");
    }
    runner_ = vart::RunnerExt::create_runner(subgraph, options_.get());
    if (!runner_) throw std::runtime_error("VART gave no runner");
    inputs_ = runner_->get_inputs();
    outputs_ = runner_->get_outputs();
    if (inputs_.empty()) throw std::invalid_argument("the subgraph has no input");
  }

  // How many items the device takes at once, whatever the model says.
  int batch() const { return inputs_.front()->get_tensor()->get_shape().at(0); }

  std::vector<std::string> inputs() const { return producers(inputs_); }
  std::vector<std::string> outputs() const { return producers(outputs_); }

  // Computes `count` items. Gives the times before, between and after upload, execution, download.
  std::array<std::int64_t, 4> run(const std::vector<py::buffer>& inputs,
                                  const std::vector<py::buffer>& outputs, int count) {
    if (count < 1 || count > batch()) throw std::invalid_argument("the batch does not fit");
    const auto sources = views(inputs, inputs_, count, false);
    const auto targets = views(outputs, outputs_, count, true);
    const WithoutGil unlocked;

    const auto start = now();
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      upload(static_cast<const char*>(sources[i].ptr), *inputs_[i], count);
    }
    const auto uploaded = now();
    execute();
    const auto executed = now();
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      download(*outputs_[i], static_cast<char*>(targets[i].ptr), count);
    }
    return {start, uploaded, executed, now()};
  }

  // Runs on whatever the buffers hold.
  void execute() {
    const auto [job, status] = runner_->execute_async(inputs_, outputs_);
    const int result = status != 0 ? status : runner_->wait(static_cast<int>(job), -1);
    if (result != 0) throw std::runtime_error("VART reported status " + std::to_string(result));
  }

 private:
  using Buffers = std::vector<vart::TensorBuffer*>;

  static std::int64_t now() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  static std::size_t item_size(const vart::TensorBuffer& buffer) {
    return buffer.get_tensor()->get_data_size() / buffer.get_tensor()->get_shape().at(0);
  }

  // The items of a batch need not be adjacent.
  static void* item_address(vart::TensorBuffer& buffer, int item) {
    std::vector<int> index(buffer.get_tensor()->get_shape().size());
    index.at(0) = item;
    return reinterpret_cast<void*>(buffer.data(index).first);
  }

  static void upload(const char* source, vart::TensorBuffer& buffer, int count) {
    const std::size_t size = item_size(buffer);
    for (int item = 0; item < count; ++item) {
      std::memcpy(item_address(buffer, item), source + item * size, size);
    }
    buffer.sync_for_write(0, size);
  }

  static void download(vart::TensorBuffer& buffer, char* target, int count) {
    const std::size_t size = item_size(buffer);
    buffer.sync_for_read(0, size);
    for (int item = 0; item < count; ++item) {
      std::memcpy(target + item * size, item_address(buffer, item), size);
    }
  }

  static std::vector<py::buffer_info> views(const std::vector<py::buffer>& arrays,
                                            const Buffers& buffers, int count, bool writable) {
    if (arrays.size() != buffers.size()) throw std::invalid_argument("wrong number of tensors");
    std::vector<py::buffer_info> result;
    for (std::size_t i = 0; i < arrays.size(); ++i) {
      const auto& view = result.emplace_back(arrays[i].request(writable));
      const auto size = static_cast<std::size_t>(view.size * view.itemsize);
      if (!PyBuffer_IsContiguous(view.view(), 'C') || size != count * item_size(*buffers[i])) {
        throw std::invalid_argument("an array does not fit " +
                                    buffers[i]->get_tensor()->get_name());
      }
    }
    return result;
  }

  std::vector<std::string> producers(const Buffers& buffers) const {
    std::vector<std::string> names;
    for (const vart::TensorBuffer* buffer : buffers) {
      const xir::Tensor* tensor = model_->graph().get_tensor(buffer->get_tensor()->get_name());
      if (!tensor) throw std::runtime_error("the runner has a tensor that the model lacks");
      names.push_back(tensor->get_producer()->get_name());
    }
    return names;
  }

  // The runner refers to both of these, so it comes after them.
  std::shared_ptr<Model> model_;
  std::unique_ptr<xir::Attrs> options_;
  std::unique_ptr<vart::RunnerExt> runner_;
  Buffers inputs_;
  Buffers outputs_;
};

}  // namespace epkit::vitisai
