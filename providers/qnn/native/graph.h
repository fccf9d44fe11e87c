// Describing a QNN graph, compiling or restoring it, and running it.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <unordered_set>
#include <vector>

#include "backend.h"

namespace epkit_qnn {

using Bytes = std::span<std::byte>;

struct Quantization {
  std::vector<float> scales;  // Empty for a tensor that is not quantized.
  std::vector<int32_t> offsets;
  std::optional<int32_t> axis;  // If set, each index along it has its own scale.
  uint32_t bits = 0;            // If not 0, the codes are narrower than their type.
  // In place of the first three: a float scale and a float offset for each block of this shape.
  std::vector<uint32_t> block_shape;
  Bytes block_parameters;
};

struct Tensor {
  std::string name;
  abi::Role role;
  uint32_t type;
  std::vector<uint32_t> shape;
  Quantization quantization;
  std::vector<abi::ScaleOffset> pairs;  // Its scales and offsets, as most encodings take them.
  Bytes contents;                       // A constant's data, borrowed until the graph is compiled.
  uint32_t id;                          // 0 until QNN has given it one.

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

// Throws unless the backend expects to be able to compile the operation.
void validate(const Backend& backend, const Operation& operation);

// QNN's type and unit, the value, and the identifier.
using Event = std::tuple<uint32_t, uint32_t, uint64_t, std::string>;

enum class Profiling : uint32_t { kOff, kGraph, kOperations, kOptrace };

// HTP's settings. Zeros leave the choice to it.
struct GraphSettings {
  uint32_t optimization_level = 0;
  uint32_t vtcm_mb = 0;
  bool extended_udma = false;
  bool optrace = false;
  std::optional<uint32_t> priority;
};

// A graph in a context of its own, since QNN frees only whole contexts. Not for concurrent use.
class Graph {
 public:
  // Compiles a graph.
  Graph(const Backend& backend, const std::vector<Operation>& operations, Tensors inputs,
        Tensors outputs, const GraphSettings& settings);
  // Restores a saved graph. The tensors must have the ids that they got when it was compiled.
  // With `spill_fill_bytes`, it joins the buffer of `leader`, or makes one that others can join.
  Graph(const Backend& backend, Bytes binary, Tensors inputs, Tensors outputs,
        const GraphSettings& settings, uint64_t spill_fill_bytes, const Graph* leader);
  Graph(const Graph&) = delete;
  ~Graph();

  std::vector<Event> execute(const std::vector<Bytes>& inputs, const std::vector<Bytes>& outputs,
                             Profiling profiling);
  std::string binary() const;
  // The room that it needs for what does not fit in the NPU's own memory. 0 if QNN does not say.
  uint64_t spill_fill_bytes() const;

 private:
  Graph(const Backend& backend, Tensors inputs, Tensors outputs);

  void add(const Operation& operation);
  void create(Tensor& tensor);
  void start_profile(Profiling profiling);
  void collect(std::span<const uint64_t> ids, std::vector<Event>& events) const;

  const Backend& backend_;
  Tensors inputs_;
  Tensors outputs_;
  std::unordered_set<const Tensor*> created_;
  abi::Handle context_ = nullptr;
  abi::Handle graph_ = nullptr;
  abi::Handle profile_ = nullptr;
  Profiling profiling_ = Profiling::kOff;
};

}  // namespace epkit_qnn
