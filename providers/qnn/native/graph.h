// Describing a QNN graph, compiling or restoring it, and running it.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "backend.h"

namespace epkit_qnn {

using Bytes = std::span<std::byte>;

struct Tensor {
  std::string name;
  abi::Role role;
  uint32_t type;
  std::vector<uint32_t> shape;
  std::vector<abi::ScaleOffset> scales;  // Empty unless quantized.
  std::optional<int32_t> axis;           // If set, each index along it has its own scale.
  Bytes contents;                        // A constant's data, borrowed until the graph is compiled.
  uint32_t id;                           // 0 until QNN has given it one.

  // QNN reads past the end of a buffer that is too small, so sizes are checked here.
  abi::Tensor describe(Bytes data) const;
  abi::Tensor describe() const { return describe(contents); }
};

using Tensors = std::vector<std::shared_ptr<Tensor>>;

struct Operation {
  std::string name;
  std::string type;
  Tensors inputs;
  Tensors outputs;
  std::vector<std::tuple<std::string, uint32_t, uint32_t>> scalars;  // Name, type and bits.
  std::vector<std::pair<std::string, std::shared_ptr<Tensor>>> arrays;
};

// 0 if the backend expects to be able to compile the operation.
abi::Status validate(const Backend& backend, const Operation& operation);

// QNN's type and unit, the value, and the identifier.
using Event = std::tuple<uint32_t, uint32_t, uint64_t, std::string>;

// A graph in a context of its own, since QNN frees only whole contexts. Not for concurrent use.
class Graph {
 public:
  // Compiles a graph. The last two arguments are HTP's settings; 0 leaves the choice to HTP.
  Graph(const Backend& backend, const std::vector<Operation>& operations, Tensors inputs,
        Tensors outputs, uint32_t optimization_level, uint32_t vtcm_mb);
  // Restores a saved graph. The tensors must have the ids that they got when it was compiled.
  Graph(const Backend& backend, Bytes binary, Tensors inputs, Tensors outputs);
  Graph(const Graph&) = delete;
  ~Graph();

  // `profile_level` is 0 for no events, 1 for the graph's, and 2 for each operation's too.
  std::vector<Event> execute(const std::vector<Bytes>& inputs, const std::vector<Bytes>& outputs,
                             uint32_t profile_level);
  std::string binary() const;

 private:
  Graph(const Backend& backend, Tensors inputs, Tensors outputs);

  void add(const Operation& operation);
  void create(Tensor& tensor);
  abi::Handle profile_at(uint32_t level);
  void collect(std::span<const uint64_t> ids, std::vector<Event>& events) const;

  const Backend& backend_;
  Tensors inputs_;
  Tensors outputs_;
  abi::Handle context_ = nullptr;
  abi::Handle graph_ = nullptr;
  abi::Handle profile_ = nullptr;
  uint32_t profile_level_ = 0;
};

}  // namespace epkit_qnn
