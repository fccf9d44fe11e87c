#include "emulator/program.h"

#include <algorithm>
#include <stdexcept>

#include "average.h"

namespace epkit::vitisai {
namespace {

using std::int64_t;
using Ints = std::vector<int>;

// Within these, sums of products fit 32 bits and exact results fit 64.
constexpr int64_t kMostTaps = (1 << 17) - 1;
constexpr int kMostSumShift = 20;
constexpr int kMostCodeShift = 40;
constexpr int kMostFixPoint = 40;
constexpr int64_t kMostElements = int64_t{1} << 30;

void require(bool condition, const std::string& complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

template <typename T, typename Holder>
T attribute(const Holder& holder, const std::string& name) {
  require(holder.has_attr(name), "the attribute " + name + " is missing");
  return holder.template get_attr<T>(name);
}

template <typename T>
T attribute_or(const xir::Op& op, const std::string& name, T otherwise) {
  return op.has_attr(name) ? op.get_attr<T>(name) : otherwise;
}

Activation activation_of(const xir::Op& op) {
  const auto name = attribute_or<std::string>(op, "nonlinear", "NONE");
  if (name == "NONE" || name.empty()) return Activation::kNone;
  if (name == "RELU") return Activation::kRelu;
  if (name == "RELU6") return Activation::kRelu6;
  require(name == "LEAKYRELU", "the activation " + name + " is not emulated");
  return Activation::kLeakyRelu;
}

// AMD's compiler moves a constant's bytes from the op to the subgraph.
void read_constant(const xir::Subgraph& subgraph, const xir::Op& op, std::span<Code> codes) {
  using Bytes = std::vector<char>;
  auto bytes = attribute_or<Bytes>(op, "data", {});
  int64_t offset = 0;
  if (bytes.empty()) {
    require(attribute<std::string>(subgraph, "dpu_name") == "DPUCZDX8G_ISA1_B4096",
            "the layout of compiled weights is known only for DPUCZDX8G_ISA1_B4096");
    const xir::Tensor& tensor = *op.get_output_tensor();
    auto blocks = attribute<std::map<std::string, Bytes>>(subgraph, "reg_id_to_parameter_value");
    bytes = std::move(blocks["REG_" + std::to_string(attribute<int>(tensor, "reg_id"))]);
    offset = attribute<int>(tensor, "ddr_addr");
  }
  require(offset >= 0 && offset + std::ssize(codes) <= std::ssize(bytes), "its data is cut short");
  std::copy_n(bytes.begin() + offset, codes.size(), codes.begin());
}

}  // namespace

Program::Program(const xir::Subgraph& subgraph) {
  for (const xir::Tensor* input : subgraph.get_input_tensors()) {
    define(*input);
  }
  for (const xir::Op* op : subgraph.topological_sort()) {
    try {
      add_op(subgraph, *op);
    } catch (const std::invalid_argument& error) {
      throw std::invalid_argument(op->get_type() + " " + op->get_name() + ": " + error.what());
    }
  }
}

void Program::run() const {
  for (const auto& step : steps_) {
    step();
  }
}

Program::Tensor& Program::define(const xir::Tensor& tensor) {
  const Ints shape = tensor.get_shape();
  int64_t size = 1;
  for (const int extent : shape) {
    size *= extent;
    require(size > 0 && size <= kMostElements, "a tensor must have 1 to 2^30 elements");
  }
  require(!shape.empty() && tensor.get_data_type().bit_width == 8,
          "a tensor is not of 8-bit codes");
  const int fix_point = attribute<int>(tensor, "fix_point");
  require(fix_point >= -kMostFixPoint && fix_point <= kMostFixPoint, "a fix point is out of range");
  const auto [entry, added] =
      tensors_.emplace(tensor.get_name(), Tensor{shape, fix_point, std::vector<Code>(size)});
  require(added, "two tensors have one name");
  return entry->second;
}

const Program::Tensor& Program::argument(const xir::Op& op, const std::string& name,
                                         int index) const {
  require(index < op.get_input_num(name), "the argument " + name + " is missing");
  return tensors_.at(op.get_input_tensor(name, index)->get_name());
}

void Program::add_op(const xir::Subgraph& subgraph, const xir::Op& op) {
  const std::string type = op.get_type();
  Tensor& output = define(*op.get_output_tensor());
  if (type == "const-fix") return read_constant(subgraph, op, output.codes);
  if (type == "pool-fix") return add_pool(op, output);
  if (type == "eltwise-fix") return add_elementwise(op, output);
  if (type == "concat-fix") return add_concat(op, output);
  if (type == "conv2d-fix" || type == "depthwise-conv2d-fix" || type == "transposed-conv2d-fix") {
    return add_convolution(op, output);
  }

  const bool copies = type == "reshape-fix" || type == "upload" || type == "download";
  require(copies || type == "hard-sigmoid-fix", "this op is not emulated");
  const Tensor& input = argument(op, "input");
  require(input.codes.size() == output.codes.size(), "its input and output differ in size");
  steps_.push_back([&input, &output, copies] {
    if (copies) {
      rescale(input.codes.data(), {input.fix_point, output.fix_point}, output.codes);
    } else {
      hard_sigmoid(input.codes.data(), input.fix_point, output.fix_point, output.codes);
    }
  });
}

Window Program::window_of(const xir::Op& op, const Tensor& input, const Tensor& output) {
  for (const Tensor* image : {&input, &output}) {
    require(image->shape.size() == 4 && image->shape[0] == 1, "it needs single images");
  }
  const auto kernel = attribute<Ints>(op, "kernel");
  const auto stride = attribute<Ints>(op, "stride");
  const auto dilation = attribute_or<Ints>(op, "dilation", {1, 1});
  const auto pad = attribute_or<Ints>(op, "pad", {0, 0, 0, 0});
  for (const Ints* pair : {&kernel, &stride, &dilation}) {
    require(pair->size() == 2 && std::ranges::min(*pair) > 0, "its window is malformed");
  }
  require(pad.size() == 4, "its padding is malformed");
  require(int64_t{kernel[0]} * kernel[1] <= kMostTaps, "its window is too large");

  const auto axis = [&](int dimension) {
    const int i = 2 - dimension;  // Attributes have the width first.
    Axis result{input.shape[dimension],
                output.shape[dimension],
                kernel[i],
                stride[i],
                dilation[i],
                pad[2 * i]};
    if (op.get_type() == "transposed-conv2d-fix") {
      std::swap(result.stride, result.spacing);
      result.pad = (result.kernel - 1) * result.dilation - result.pad;
    }
    return result;
  };
  return {axis(1), axis(2), input.shape[3]};
}

void Program::add_convolution(const xir::Op& op, Tensor& output) {
  const bool depthwise = op.get_type() == "depthwise-conv2d-fix";
  const Tensor& input = argument(op, "input");
  const Tensor& weights = argument(op, "weights");
  const Tensor* bias = op.get_input_num("bias") > 0 ? &argument(op, "bias") : nullptr;
  const Window window = window_of(op, input, output);
  const int filters = output.shape[3];

  const Ints expected{depthwise ? 1 : filters, static_cast<int>(window.rows.kernel),
                      static_cast<int>(window.columns.kernel), input.shape[3]};
  require(weights.shape == expected && (!depthwise || filters == window.channels),
          "its weights do not fit its input and output");
  require(depthwise || std::ssize(weights.codes) / filters <= kMostTaps, "its window is too large");
  require(!bias || std::ssize(bias->codes) == filters, "its bias does not fit its output");
  require(op.get_input_op("weights")->get_type() == "const-fix" &&
              (!bias || op.get_input_op("bias")->get_type() == "const-fix"),
          "its weights and bias must be constants");

  const int product = input.fix_point + weights.fix_point;
  const int exact = bias ? std::max(product, bias->fix_point) : product;
  require(exact - product <= kMostSumShift && (!bias || exact - bias->fix_point <= kMostCodeShift),
          "its fix points are too far apart");
  Filter filter{
      {weights.codes.begin(), weights.codes.end()}, std::vector<int64_t>(filters), exact - product};
  for (int f = 0; bias && f < filters; ++f) {
    filter.bias[f] = int64_t{bias->codes[f]} << (exact - bias->fix_point);
  }
  const Rounding rounding{exact, output.fix_point, activation_of(op)};
  const auto kernel = depthwise ? convolve_depthwise : convolve;
  steps_.push_back([=, &input, &output, filter = std::move(filter)] {
    kernel(window, filter, rounding, input.codes.data(), output.codes.data());
  });
}

void Program::add_pool(const xir::Op& op, Tensor& output) {
  const Tensor& input = argument(op, "input");
  const Window window = window_of(op, input, output);
  require(output.shape[3] == window.channels, "its input and output differ in channels");
  const auto type = attribute<std::string>(op, "type");
  Rounding rounding{input.fix_point, output.fix_point, activation_of(op)};
  if (type == "MAX") {
    steps_.push_back([=, &input, &output] {
      max_pool(window, rounding, input.codes.data(), output.codes.data());
    });
    return;
  }
  require(type == "AVG", "the type " + type + " is not emulated");
  const auto scale = average_scale(window.rows.kernel, window.columns.kernel);
  rounding.exact_fix_point += scale.second;
  steps_.push_back([=, &input, &output] {
    average_pool(window, scale.first, rounding, input.codes.data(), output.codes.data());
  });
}

void Program::add_elementwise(const xir::Op& op, Tensor& output) {
  require(op.get_input_num("input") == 2, "it needs two inputs");
  const Tensor& a = argument(op, "input", 0);
  const Tensor& b = argument(op, "input", 1);
  require(a.shape == output.shape && b.shape == output.shape, "broadcasting is not emulated");
  const auto type = attribute_or<std::string>(op, "type", "ADD");
  if (type == "MUL") {
    const Rounding rounding{a.fix_point + b.fix_point, output.fix_point, activation_of(op)};
    steps_.push_back(
        [=, &a, &b, &output] { multiply(a.codes.data(), b.codes.data(), rounding, output.codes); });
    return;
  }
  require(type == "ADD", "the type " + type + " is not emulated");
  require(std::abs(a.fix_point - b.fix_point) <= kMostCodeShift,
          "its fix points are too far apart");
  const int exact = std::max(a.fix_point, b.fix_point);
  const Rounding rounding{exact, output.fix_point, activation_of(op)};
  steps_.push_back([=, &a, &b, &output] {
    add(a.codes.data(), exact - a.fix_point, b.codes.data(), exact - b.fix_point, rounding,
        output.codes);
  });
}

void Program::add_concat(const xir::Op& op, Tensor& output) {
  const int rank = output.shape.size();
  int axis = attribute<int>(op, "axis");
  axis += axis < 0 ? rank : 0;
  require(axis >= 0 && axis < rank, "its axis is out of range");
  std::size_t rows = 1;
  for (int i = 0; i < axis; ++i) {
    rows *= output.shape[i];
  }
  const std::size_t row_size = output.codes.size() / rows;
  std::size_t offset = 0;
  for (int i = 0; i < op.get_input_num("input"); ++i) {
    const Tensor& part = argument(op, "input", i);
    const std::size_t size = part.codes.size() / rows;
    steps_.push_back([=, &part, &output] {
      for (std::size_t row = 0; row < rows; ++row) {
        rescale(part.codes.data() + row * size, {part.fix_point, output.fix_point},
                std::span(output.codes).subspan(row * row_size + offset, size));
      }
    });
    offset += size;
  }
  require(offset == row_size, "its inputs do not add up to its output");
}

}  // namespace epkit::vitisai
