// Scan, and its batched form from opset 8.
#include <numeric>

#include "kernels/control/body.h"
#include "kernels/primitives/axis.h"
#include "kernels/primitives/strided_copy.h"

namespace epkit {
namespace {

// The slice at `index` along the first axis, as a view.
Tensor slice_at(const Tensor& whole, int64_t index) {
  const Shape shape = whole.shape().slice(1, whole.rank());
  return whole.window(index * shape.count(), shape);
}

Tensor with_axis_moved(Run& run, const Tensor& x, int from, int to) {
  Shape perm = x.shape();
  std::iota(perm.begin(), perm.end(), 0);
  perm.erase(from);
  perm.insert(to, from);
  return transposed(run, x, perm);
}

Tensor reversed(Run& run, const Tensor& x) {
  const Tensor y = run.temporary(x.dtype(), x.shape());
  const int64_t length = x.shape()[0];
  const int64_t width = x.shape().count(1, x.rank());
  strided_copy(run, {length, width}, {x, {-width, 1}, (length - 1) * width}, {y, {width, 1}});
  return y;
}

// One entry per tensor, which is zero by default.
std::vector<int64_t> per_tensor(const Setup& setup, const char* name, int64_t count) {
  std::vector<int64_t> values = setup.integers(name);
  require(values.empty() || std::ssize(values) == count, name, " must have ", count, " entries");
  values.resize(count);
  return values;
}

class Sweeping : public Kernel {
 protected:
  // `skipped` inputs come before the states.
  Sweeping(const Setup& setup, int skipped, const char* directions) : body_(setup) {
    const int64_t scanned = setup.integer("num_scan_inputs");
    const int tensors = body_.node_inputs() - skipped;
    require(scanned >= 1 && scanned <= tensors, "cannot scan ", scanned, " of ", tensors,
            " inputs");
    scanned_ = scanned;
    states_ = tensors - scanned_;
    require(body_.inputs() == tensors && body_.outputs() >= states_ &&
                body_.outputs() == setup.output_count(),
            "a body with ", body_.inputs(), " inputs and ", body_.outputs(),
            " outputs does not fit a scan with ", states_, " states, ", scanned_,
            " scan inputs and ", setup.output_count(), " outputs");
    backwards_ = per_tensor(setup, directions, scanned_);
    declared_ = read_declared(setup, states_, body_.outputs());
  }

  // Goes through the first `length` slices of each input. `values` are the states; the result is
  // the final states and then the stacked outputs.
  std::vector<Value> sweep(Call& call, std::vector<Value> values, std::span<const Tensor> inputs,
                           int64_t length) const {
    std::vector<Stack> stacks(declared_.size(), Stack(length));
    for (int64_t step = 0; step < length; ++step) {
      for (int index = 0; index < scanned_; ++index) {
        values.emplace_back(slice_at(inputs[index], backwards_[index] ? length - 1 - step : step));
      }
      values = body_(call, std::move(values));
      for (size_t index = 0; index < stacks.size(); ++index) {
        stacks[index].push(call.run, values[states_ + index]);
      }
      values.resize(states_);
    }
    for (size_t index = 0; index < stacks.size(); ++index) {
      values.emplace_back(stacks[index].finish(call.run, declared_[index]));
    }
    return values;
  }

  Body body_;
  int states_, scanned_;
  std::vector<int64_t> backwards_;
  std::vector<Declared> declared_;
};

class Scan final : public Sweeping {
 public:
  explicit Scan(const Setup& setup)
      : Sweeping(setup, 0, "scan_input_directions"),
        input_axes_(per_tensor(setup, "scan_input_axes", scanned_)),
        output_axes_(per_tensor(setup, "scan_output_axes", declared_.size())),
        prepends_(per_tensor(setup, "scan_output_directions", declared_.size())) {}

  void run(Call& call) const override {
    std::vector<Tensor> inputs;
    for (int index = 0; index < scanned_; ++index) {
      const Tensor& x = call.input(states_ + index);
      inputs.push_back(
          with_axis_moved(call.run, x, normalize_axis(input_axes_[index], x.rank()), 0));
      require(inputs[index].dim(0) == inputs[0].dim(0),
              "the scan inputs differ in length: ", inputs[0].dim(0), " and ",
              inputs[index].dim(0));
    }
    std::vector<Value> values;
    for (int index = 0; index < states_; ++index) {
      values.push_back(call.take(index));
    }
    values = sweep(call, std::move(values), inputs, inputs[0].dim(0));
    for (int index = 0; index < states_; ++index) {
      call.set_output(index, std::move(values[index]));
    }
    for (size_t index = 0; index < declared_.size(); ++index) {
      const Tensor& stack = as_tensor(values[states_ + index]);
      const int axis = normalize_axis(output_axes_[index], stack.rank());
      const Tensor ordered = prepends_[index] ? reversed(call.run, stack) : stack;
      call.set_output(states_ + index, with_axis_moved(call.run, ordered, 0, axis));
    }
  }

 private:
  std::vector<int64_t> input_axes_, output_axes_, prepends_;
};

// Axis 0 is the batch and axis 1 the sequence. Input 0 may give each row a length of its own, and
// shorter rows of the scan outputs are padded with zeros.
class BatchedScan final : public Sweeping {
 public:
  explicit BatchedScan(const Setup& setup) : Sweeping(setup, 1, "directions") {}

  void run(Call& call) const override {
    const int64_t batch = call.input(1 + states_).dim(0);
    const int64_t longest = call.input(1 + states_).dim(1);
    for (int index = 0; index < states_ + scanned_; ++index) {
      const Tensor& x = call.input(1 + index);
      require(x.dim(0) == batch && (index < states_ || x.dim(1) == longest), "the shape ",
              x.shape(), " does not fit ", batch, " sequences of length ", longest);
    }
    const Tensor* lengths = call.optional_input(0);
    require(!lengths || lengths->shape() == Shape{batch}, "expected ", batch, " sequence lengths");

    std::vector<Stack> states(states_, Stack(batch));
    std::vector<const Tensor*> outputs(declared_.size());
    for (int64_t row = 0; row < batch; ++row) {
      call.run.poll();
      const int64_t length = lengths ? lengths->data<int64_t>()[row] : longest;
      require(length >= 0 && length <= longest, "a length of ", length, " is not in [0, ", longest,
              "]");
      const std::vector<Value> results = sweep_row(call, row, length);
      for (int index = 0; index < states_; ++index) {
        states[index].push(call.run, results[index]);
      }
      for (size_t index = 0; index < outputs.size() && length > 0; ++index) {
        const Tensor& stack = as_tensor(results[states_ + index]);
        const Shape element = stack.shape().slice(1, stack.rank());
        if (!outputs[index]) {
          outputs[index] = &padding(call, index, {stack.dtype(), element}, {batch, longest});
        }
        const Tensor target = slice_at(*outputs[index], row);
        require(target.shape() == with_size(stack.shape(), 0, longest),
                "a scan output changes shape within the batch");
        target.window(0, stack.shape()).copy_from(stack);
      }
    }
    for (int index = 0; index < states_; ++index) {
      call.set_output(index,
                      batch > 0 ? states[index].finish(call.run, {}) : call.input(1 + index));
    }
    for (size_t index = 0; index < outputs.size(); ++index) {
      if (!outputs[index]) {
        padding(call, index, declared_[index], {batch, longest});
      }
    }
  }

 private:
  std::vector<Value> sweep_row(Call& call, int64_t row, int64_t length) const {
    std::vector<Tensor> slices;
    for (int index = 0; index < states_ + scanned_; ++index) {
      slices.push_back(slice_at(call.input(1 + index), row));
    }
    return sweep(call, {slices.begin(), slices.begin() + states_},
                 std::span(slices).subspan(states_), length);
  }

  const Tensor& padding(Call& call, int index, const Declared& element, Shape shape) const {
    require(element.dtype != DType::kUndefined, "a scan output must be a tensor of a known type");
    shape.extend(element.shape);
    const Tensor& output = call.output(states_ + index, element.dtype, shape);
    output.fill_zero();
    return output;
  }
};

EPKIT_KERNEL(Scan, "Scan");
EPKIT_KERNEL(BatchedScan, "BatchedScan");

}  // namespace
}  // namespace epkit
