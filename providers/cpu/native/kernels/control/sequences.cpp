// Sequences of tensors, and optional values. They share elements and never copy them.
#include "kernels/movement/outputs.h"
#include "kernels/primitives/scalar.h"

namespace epkit {
namespace {

// Takes input 0 as a sequence that the kernel may change.
Sequence take_sequence(Call& call) {
  as_sequence(call.value(0));
  return std::get<Sequence>(call.take(0));
}

void add(Sequence& sequence, int64_t position, const Tensor& tensor) {
  if (!sequence.empty()) {
    require(tensor.dtype() == sequence[0].dtype(), "a sequence of ", sequence[0].dtype(),
            " cannot hold ", tensor.dtype());
  }
  if (sequence.size() == sequence.capacity()) {
    check_allocation(2 * sequence.size() * sizeof(Tensor));
  }
  sequence.insert(sequence.begin() + position, tensor);
}

void construct(Call& call) {
  Sequence sequence;
  for (int index = 0; index < call.input_count(); ++index) {
    add(sequence, index, call.input(index));
  }
  call.set_output(0, std::move(sequence));
}

void insert(Call& call) {
  Sequence sequence = take_sequence(call);
  const int64_t size = std::ssize(sequence);
  const int64_t position = call.optional_input(2) ? call.input(2).to_integer() : size;
  add(sequence, position == size ? size : normalize_index(position, size), call.input(1));
  call.set_output(0, std::move(sequence));
}

void erase(Call& call) {
  Sequence sequence = take_sequence(call);
  const int64_t position = call.optional_input(1) ? call.input(1).to_integer() : -1;
  sequence.erase(sequence.begin() + normalize_index(position, std::ssize(sequence)));
  call.set_output(0, std::move(sequence));
}

void at(Call& call) {
  const Sequence& sequence = as_sequence(call.value(0));
  call.set_output(0, sequence[normalize_index(call.input(1).to_integer(), std::ssize(sequence))]);
}

void length(Call& call) {
  *call.output(0, DType::kInt64, {}).raw<int64_t>() = std::ssize(as_sequence(call.value(0)));
}

class ConcatFromSequence final : public Kernel {
 public:
  explicit ConcatFromSequence(const Setup& setup)
      : axis_(setup.integer("axis")), stacks_(setup.flag("new_axis")) {}

  void run(Call& call) const override {
    const Sequence& sequence = as_sequence(call.value(0));
    const auto part = [&](int64_t index) -> const Tensor& { return sequence[index]; };
    join(call.run, std::ssize(sequence), part, axis_, stacks_, as_output(call));
  }

 private:
  int64_t axis_;
  bool stacks_;
};

class SplitToSequence final : public Kernel {
 public:
  explicit SplitToSequence(const Setup& setup)
      : axis_(setup.integer("axis")), keeps_axis_(setup.flag("keepdims")) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Tensor* split = call.optional_input(1);
    const int axis = normalize_axis(axis_, x.rank());
    const int64_t total = x.shape()[axis];
    const bool listed = split && split->rank() > 0;
    const int64_t chunk = split && !listed ? split->to_integer() : 1;
    require(chunk > 0, "the size of the parts must be positive, not ", chunk);
    const int64_t parts = listed ? split->count() : ceil_div(total, chunk);
    const std::vector<int64_t> lengths = listed ? split->to_integers() : std::vector<int64_t>();
    // Even an empty part has a header in the arena.
    check_allocation(checked_mul(parts, sizeof(Tensor) + 2 * kAlignment));
    Sequence sequence;
    sequence.reserve(parts);
    int64_t first = 0;
    for (int64_t index = 0; index < parts; ++index) {
      call.run.poll();
      const int64_t length = listed ? lengths[index] : std::min(chunk, total - first);
      const Tensor part = cut(call.run, x, axis, first, length, as_temporary(call.run));
      Shape shape = part.shape();
      if (!split && !keeps_axis_) {
        shape.erase(axis);
      }
      sequence.push_back(part.reshaped(shape));
      first += length;
    }
    require(first == total, "the sizes do not add up to ", total);
    call.set_output(0, std::move(sequence));
  }

 private:
  int64_t axis_;
  bool keeps_axis_;
};

void has_element(Call& call) {
  *call.output(0, DType::kBool, {}).raw<Truth>() = !std::holds_alternative<Nothing>(call.value(0));
}

void get_element(Call& call) {
  require(!std::holds_alternative<Nothing>(call.value(0)), "the optional value is absent");
  call.set_output(0, call.take(0));
}

EPKIT_FUNCTION(construct, "SequenceConstruct", "SequenceEmpty");
EPKIT_FUNCTION(insert, "SequenceInsert");
EPKIT_FUNCTION(erase, "SequenceErase");
EPKIT_FUNCTION(at, "SequenceAt");
EPKIT_FUNCTION(length, "SequenceLength");
EPKIT_KERNEL(ConcatFromSequence, "ConcatFromSequence");
EPKIT_KERNEL(SplitToSequence, "SplitToSequence");
EPKIT_FUNCTION(has_element, "OptionalHasElement");
EPKIT_FUNCTION(get_element, "OptionalGetElement");

}  // namespace
}  // namespace epkit
