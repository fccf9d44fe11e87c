#pragma once

#include <functional>
#include <map>
#include <string>
#include <xir/graph/graph.hpp>

#include "emulator/kernels.h"

namespace epkit::vitisai {

// A subgraph in XIR's fixed form, as kernel calls on one item of a batch.
class Program {
 public:
  // XIR checks little, so this checks all that the kernels rely on. Throws std::invalid_argument.
  explicit Program(const xir::Subgraph& subgraph);

  std::span<Code> codes(const std::string& tensor) { return tensors_.at(tensor).codes; }
  void run() const;

 private:
  struct Tensor {
    std::vector<int> shape;
    int fix_point;
    std::vector<Code> codes;
  };

  Tensor& define(const xir::Tensor& tensor);
  const Tensor& argument(const xir::Op& op, const std::string& name, int index = 0) const;
  static Window window_of(const xir::Op& op, const Tensor& input, const Tensor& output);

  void add_op(const xir::Subgraph& subgraph, const xir::Op& op);
  void add_convolution(const xir::Op& op, Tensor& output);
  void add_pool(const xir::Op& op, Tensor& output);
  void add_elementwise(const xir::Op& op, Tensor& output);
  void add_concat(const xir::Op& op, Tensor& output);

  std::map<std::string, Tensor> tensors_;
  std::vector<std::function<void()>> steps_;
};

}  // namespace epkit::vitisai
