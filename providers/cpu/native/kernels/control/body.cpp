#include "kernels/control/body.h"

namespace epkit {

Body::Body(const Setup& setup)
    : program_(setup.program("body")),
      captures_(setup.integer("captures")),
      node_inputs_(setup.input_count() - captures_) {}

std::vector<Value> Body::operator()(Call& call, std::vector<Value> values) const {
  call.run.poll();  // A body may have no step that polls.
  for (int index = node_inputs_; index < call.input_count(); ++index) {
    values.push_back(call.value(index));
  }
  return program_->execute(call.run, std::move(values));
}

std::vector<Declared> read_declared(const Setup& setup, int first, int end) {
  const std::vector<int64_t> types = setup.integers("output_types");
  const std::vector<int64_t> ranks = setup.integers("output_ranks");
  const std::vector<int64_t> sizes = setup.integers("output_sizes");
  require(std::ssize(types) == end && std::ssize(ranks) == end,
          "each output of the body needs a type and a rank");
  std::span<const int64_t> rest = sizes;
  std::vector<Declared> declared;
  for (int index = 0; index < end; ++index) {
    const int64_t rank = ranks[index];
    require(rank >= 0 && rank <= std::ssize(rest), "the sizes of the body's outputs are missing");
    if (index >= first) {
      const DType dtype = types[index] == 0 ? DType::kUndefined : dtype_from_code(types[index]);
      declared.push_back({dtype, Shape(rest.first(rank))});
    }
    rest = rest.subspan(rank);
  }
  return declared;
}

void Stack::push(Run& run, const Value& value) {
  const Tensor& element = as_tensor(value);
  if (size_ == 0) {
    element_shape_ = element.shape();
  } else {
    require(element.shape() == element_shape_ && element.dtype() == storage_.dtype(),
            "a scan output changes from ", storage_.dtype(), element_shape_, " to ",
            element.dtype(), element.shape());
  }
  if (size_ == capacity_) {
    capacity_ = size_ == 0 ? std::max<int64_t>(expected_, 1) : 2 * size_;
    Tensor grown = run.temporary(element.dtype(), stacked(capacity_));
    if (size_ > 0) {
      grown.window(0, storage_.shape()).copy_from(storage_);
    }
    storage_ = std::move(grown);
  }
  storage_.window(size_++ * element.count(), element_shape_).copy_from(element);
}

Tensor Stack::finish(Run& run, const Declared& declared) const {
  if (size_ > 0) {
    return storage_.window(0, stacked(size_));
  }
  require(declared.dtype != DType::kUndefined, "a scan output must be a tensor of a known type");
  Shape shape = declared.shape;
  shape.insert(0, 0);
  return run.temporary(declared.dtype, shape);
}

Shape Stack::stacked(int64_t rounds) const {
  Shape shape = element_shape_;
  shape.insert(0, rounds);
  return shape;
}

}  // namespace epkit
