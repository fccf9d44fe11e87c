#include "graph.h"

#include <limits>

namespace epkit_qnn {
namespace {

constexpr const char* kGraphName = "epkit";

// The low byte of a type is its width in bits, as two decimal digits.
size_t element_size(uint32_t type) {
  return ((type >> 4 & 0xF) * 10 + (type & 0xF)) / 8;
}

std::vector<abi::Tensor> describe_all(const Tensors& tensors) {
  std::vector<abi::Tensor> described;
  for (const auto& tensor : tensors) {
    described.push_back(tensor->describe());
  }
  return described;
}

std::vector<abi::Tensor> bind(const Tensors& tensors, const std::vector<Bytes>& buffers) {
  if (buffers.size() != tensors.size()) throw Failure("the number of buffers is wrong");
  std::vector<abi::Tensor> bound;
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (buffers[index].empty()) throw Failure("a buffer is empty");
    bound.push_back(tensors[index]->describe(buffers[index]));
  }
  return bound;
}

// Validating and adding an operation take the same arguments.
abi::Status submit(const Backend& backend, abi::Slot<abi::Handle, abi::Operation> slot,
                   abi::Handle target, const Operation& operation) {
  std::vector<abi::Parameter> parameters;
  for (const auto& [name, type, bits] : operation.scalars) {
    parameters.emplace_back(name.c_str(), abi::Scalar{type, bits});
  }
  for (const auto& [name, tensor] : operation.arrays) {
    parameters.emplace_back(name.c_str(), tensor->describe());
  }
  std::vector<abi::Tensor> inputs = describe_all(operation.inputs);
  std::vector<abi::Tensor> outputs = describe_all(operation.outputs);
  return backend.attempt(slot, target,
                         {.name = operation.name.c_str(),
                          .type = operation.type.c_str(),
                          .parameter_count = static_cast<uint32_t>(parameters.size()),
                          .parameters = parameters.data(),
                          .input_count = static_cast<uint32_t>(inputs.size()),
                          .inputs = inputs.data(),
                          .output_count = static_cast<uint32_t>(outputs.size()),
                          .outputs = outputs.data()});
}

std::vector<abi::HtpRecord> graph_records(uint32_t optimization_level, uint32_t vtcm_mb) {
  std::vector<abi::HtpRecord> records;
  if (optimization_level != 0) {
    records.push_back({.option = abi::HtpRecord::kGraphOptimization,
                       .value = abi::HtpRecord::kFinalizeLevel,
                       .level = static_cast<float>(optimization_level)});
  }
  if (vtcm_mb != 0) records.push_back({.option = abi::HtpRecord::kGraphVtcm, .value = vtcm_mb});
  return records;
}

}  // namespace

abi::Tensor Tensor::describe(Bytes data) const {
  size_t size = element_size(type);
  for (uint32_t extent : shape) {
    size *= extent;
    if (size == 0 || size > std::numeric_limits<uint32_t>::max()) {
      throw Failure("tensor " + name + " is empty, or has 4 GiB or more");
    }
  }
  if ((role == abi::Role::kConstant || !data.empty()) && data.size() != size) {
    throw Failure("tensor " + name + " has " + std::to_string(size) + " bytes, not " +
                  std::to_string(data.size()));
  }

  abi::Tensor tensor;
  tensor.id = id;
  tensor.name = name.c_str();
  tensor.role = role;
  tensor.type = type;
  tensor.rank = shape.size();
  tensor.sizes = shape.data();
  tensor.data = data.data();
  tensor.data_size = data.size();
  if (scales.empty()) return tensor;

  tensor.quantization.defined = 1;
  if (axis) {
    tensor.quantization.encoding = abi::Quantization::kPerAxis;
    tensor.quantization.per_axis = {*axis, static_cast<uint32_t>(scales.size()), scales.data()};
  } else {
    tensor.quantization.encoding = abi::Quantization::kPerTensor;
    tensor.quantization.per_tensor = scales.front();
  }
  return tensor;
}

abi::Status validate(const Backend& backend, const Operation& operation) {
  std::lock_guard lock(backend.compiler_mutex());
  return submit(backend, abi::kBackendValidate, backend.handle(), operation);
}

// The other constructors delegate to this one, so that the destructor runs if they throw.
Graph::Graph(const Backend& backend, Tensors inputs, Tensors outputs)
    : backend_(backend), inputs_(std::move(inputs)), outputs_(std::move(outputs)) {}

Graph::Graph(const Backend& backend, const std::vector<Operation>& operations, Tensors inputs,
             Tensors outputs, uint32_t optimization_level, uint32_t vtcm_mb)
    : Graph(backend, std::move(inputs), std::move(outputs)) {
  std::lock_guard lock(backend.compiler_mutex());
  HtpSettings settings(graph_records(optimization_level, vtcm_mb));
  backend.call(abi::kContextCreate, backend.handle(), backend.device(), nullptr, &context_);
  backend.call(abi::kGraphCreate, context_, kGraphName, settings.list(), &graph_);
  for (const auto& input : inputs_) {
    create(*input);
  }
  for (const Operation& operation : operations) {
    add(operation);
  }
  backend.call(abi::kGraphFinalize, graph_, nullptr, nullptr);
}

Graph::Graph(const Backend& backend, Bytes binary, Tensors inputs, Tensors outputs)
    : Graph(backend, std::move(inputs), std::move(outputs)) {
  std::lock_guard lock(backend.compiler_mutex());
  abi::Handle context = nullptr;
  backend.call(abi::kContextRestore, backend.handle(), backend.device(), nullptr, binary.data(),
               binary.size(), &context, nullptr);
  context_ = context;
  backend.call(abi::kGraphRetrieve, context_, kGraphName, &graph_);
}

Graph::~Graph() {
  std::lock_guard lock(backend_.compiler_mutex());
  if (context_) backend_.attempt(abi::kContextFree, context_, nullptr);
  if (profile_) backend_.attempt(abi::kProfileFree, profile_);
}

void Graph::add(const Operation& operation) {
  for (const Tensors* tensors : {&operation.inputs, &operation.outputs}) {
    for (const auto& tensor : *tensors) {
      create(*tensor);
    }
  }
  for (const auto& [name, tensor] : operation.arrays) {
    create(*tensor);
  }
  if (abi::Status status = submit(backend_, abi::kGraphAddNode, graph_, operation)) {
    throw Failure("adding a " + operation.type, status);
  }
}

void Graph::create(Tensor& tensor) {
  if (tensor.id != 0) return;
  abi::Tensor described = tensor.describe();
  backend_.call(abi::kTensorCreate, graph_, &described);
  tensor.id = described.id;
}

std::vector<Event> Graph::execute(const std::vector<Bytes>& inputs,
                                  const std::vector<Bytes>& outputs, uint32_t profile_level) {
  std::vector<abi::Tensor> sources = bind(inputs_, inputs);
  std::vector<abi::Tensor> targets = bind(outputs_, outputs);
  abi::Handle profile = profile_at(profile_level);
  backend_.call(abi::kGraphExecute, graph_, sources.data(), sources.size(), targets.data(),
                targets.size(), profile, nullptr);
  std::vector<Event> events;
  const uint64_t* ids = nullptr;
  uint32_t count = 0;
  if (profile && backend_.attempt(abi::kProfileGetEvents, profile, &ids, &count) == 0) {
    collect({ids, count}, events);
  }
  return events;
}

abi::Handle Graph::profile_at(uint32_t level) {
  if (level == 0) return nullptr;
  if (level != profile_level_) {
    std::lock_guard lock(backend_.compiler_mutex());
    abi::Handle profile = nullptr;
    backend_.call(abi::kProfileCreate, backend_.handle(), level, &profile);
    if (profile_) backend_.attempt(abi::kProfileFree, profile_);
    profile_ = profile;
    profile_level_ = level;
  }
  return profile_;
}

void Graph::collect(std::span<const uint64_t> ids, std::vector<Event>& events) const {
  for (uint64_t id : ids) {
    abi::Event event;
    if (backend_.attempt(abi::kProfileGetEvent, id, &event) == 0) {
      events.emplace_back(event.type, event.unit, event.value.bits,
                          event.identifier ? event.identifier : "");
    }
    const uint64_t* inner = nullptr;
    uint32_t count = 0;
    if (backend_.attempt(abi::kProfileGetSubEvents, id, &inner, &count) == 0) {
      collect({inner, count}, events);
    }
  }
}

std::string Graph::binary() const {
  std::lock_guard lock(backend_.compiler_mutex());
  uint64_t size = 0;
  backend_.call(abi::kContextGetBinarySize, context_, &size);
  std::string binary(size, '\0');
  backend_.call(abi::kContextGetBinary, context_, binary.data(), size, &size);
  binary.resize(size);
  return binary;
}

}  // namespace epkit_qnn
