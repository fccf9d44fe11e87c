#include "graph.h"

#include <bit>
#include <limits>

namespace epkit_qnn {
namespace {

constexpr const char* kGraphName = "epkit";
constexpr uint32_t kBFloat16 = 0x226;

// The low byte of a type is its width in bits, as two decimal digits, with one exception.
size_t element_size(uint32_t type) {
  if (type == kBFloat16) return 2;
  return ((type >> 4 & 0xF) * 10 + (type & 0xF)) / 8;
}

std::vector<abi::Tensor> describe_all(const Tensors& tensors) {
  std::vector<abi::Tensor> described;
  for (const auto& tensor : tensors) {
    described.push_back(tensor->describe());
  }
  return described;
}

std::vector<abi::Tensor> over(const Tensors& tensors, const std::vector<Bytes>& buffers) {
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

void add_graph_settings(const GraphSettings& settings, SettingList& list) {
  if (settings.optimization_level != 0) {
    const abi::Optimization optimization{.level = static_cast<float>(settings.optimization_level)};
    list.add_htp({.option = abi::HtpRecord::kGraphOptimization,
                  .value = std::bit_cast<uint64_t>(optimization)});
  }
  if (settings.vtcm_mb != 0) {
    list.add_htp({.option = abi::HtpRecord::kGraphVtcm, .value = settings.vtcm_mb});
  }
}

abi::Quantization describe_quantization(const Tensor& tensor) {
  const Quantization& given = tensor.quantization;
  const auto count = static_cast<uint32_t>(given.scales.size());
  abi::Quantization described;
  if (!given.block_shape.empty()) {
    described.encoding = abi::Quantization::kPerBlock;
    described.per_block = {given.bits, given.block_shape.data(),
                           reinterpret_cast<const float*>(given.block_parameters.data())};
  } else if (count == 0) {
    return described;
  } else if (!given.axis) {
    described.encoding = abi::Quantization::kPerTensor;
    described.per_tensor = tensor.pairs.front();
  } else if (given.bits == 0) {
    described.encoding = abi::Quantization::kPerAxis;
    described.per_axis = {*given.axis, count, tensor.pairs.data()};
  } else {
    described.encoding = abi::Quantization::kNarrowPerAxis;
    described.narrow_per_axis = {given.bits, *given.axis, count, given.scales.data(),
                                 given.offsets.data()};
  }
  described.defined = 1;
  return described;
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
  tensor.quantization = describe_quantization(*this);
  return tensor;
}

void validate(const Backend& backend, const Operation& operation) {
  std::lock_guard lock(backend.compiler_mutex());
  if (abi::Status status = submit(backend, abi::kBackendValidate, backend.handle(), operation)) {
    throw Failure("validation", status);
  }
}

// The other constructors delegate to this one, so that the destructor runs if they throw.
Graph::Graph(const Backend& backend, Tensors inputs, Tensors outputs)
    : backend_(backend), inputs_(std::move(inputs)), outputs_(std::move(outputs)) {}

Graph::Graph(const Backend& backend, const std::vector<Operation>& operations, Tensors inputs,
             Tensors outputs, const GraphSettings& settings)
    : Graph(backend, std::move(inputs), std::move(outputs)) {
  SettingList of_context, of_graph;
  if (settings.priority) of_context.add({abi::Setting::kContextPriority, *settings.priority});
  if (settings.extended_udma) {
    of_context.add_htp({.option = abi::HtpRecord::kContextExtendedUdma, .value = 1});
  }
  add_graph_settings(settings, of_graph);

  std::lock_guard lock(backend.compiler_mutex());
  abi::Handle context = nullptr;
  backend.call(abi::kContextCreate, backend.handle(), backend.device(), of_context.get(), &context);
  context_ = context;
  backend.call(abi::kGraphCreate, context_, kGraphName, of_graph.get(), &graph_);
  for (const auto& input : inputs_) {
    create(*input);
  }
  for (const Operation& operation : operations) {
    add(operation);
  }
  if (settings.optrace) start_profile(Profiling::kOptrace);
  backend.call(abi::kGraphFinalize, graph_, profile_, nullptr);
}

Graph::Graph(const Backend& backend, Bytes binary, Tensors inputs, Tensors outputs,
             const GraphSettings& settings, uint64_t spill_fill_bytes, const Graph* leader)
    : Graph(backend, std::move(inputs), std::move(outputs)) {
  SettingList of_context;
  if (settings.priority) of_context.add({abi::Setting::kContextPriority, *settings.priority});
  if (spill_fill_bytes != 0) {
    of_context.add_htp({.option = abi::HtpRecord::kContextGroup,
                        .value = reinterpret_cast<uintptr_t>(leader ? leader->context_ : nullptr),
                        .second_value = spill_fill_bytes});
  }

  std::lock_guard lock(backend.compiler_mutex());
  abi::Handle context = nullptr;
  backend.call(abi::kContextRestore, backend.handle(), backend.device(), of_context.get(),
               binary.data(), binary.size(), &context, nullptr);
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
  if (!created_.insert(&tensor).second) return;
  tensor.id = 0;  // It has one if an earlier attempt to compile it failed.
  abi::Tensor described = tensor.describe();
  backend_.call(abi::kTensorCreate, graph_, &described);
  tensor.id = described.id;
}

std::vector<Event> Graph::execute(const std::vector<Bytes>& inputs,
                                  const std::vector<Bytes>& outputs, Profiling profiling) {
  std::vector<abi::Tensor> sources = over(inputs_, inputs);
  std::vector<abi::Tensor> targets = over(outputs_, outputs);
  if (profiling != Profiling::kOff && profiling != profiling_) {
    std::lock_guard lock(backend_.compiler_mutex());
    start_profile(profiling);
  }
  abi::Handle profile = profiling == Profiling::kOff ? nullptr : profile_;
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

void Graph::start_profile(Profiling profiling) {
  abi::Handle profile = nullptr;
  const uint32_t level = profiling == Profiling::kGraph ? 1 : 2;
  backend_.call(abi::kProfileCreate, backend_.handle(), level, &profile);
  if (profile_) backend_.attempt(abi::kProfileFree, profile_);
  profile_ = profile;
  profiling_ = profiling;
  if (profiling == Profiling::kOptrace) {
    SettingList settings;
    settings.add({abi::Setting::kProfileOptrace, 1});
    backend_.call(abi::kProfileSetConfig, profile_, settings.get());
  }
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

uint64_t Graph::spill_fill_bytes() const {
  SettingList properties;
  const abi::HtpRecord& answer = properties.add_htp({.option = abi::HtpRecord::kPropertySpillFill});
  std::lock_guard lock(backend_.compiler_mutex());
  return backend_.attempt(abi::kContextGetProperty, context_, properties.get()) ? 0 : answer.value;
}

}  // namespace epkit_qnn
