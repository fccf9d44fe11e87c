// If, Loop and SequenceMap.
#include "kernels/control/body.h"
#include "kernels/primitives/scalar.h"

namespace epkit {
namespace {

// The inputs are the condition, the captures of one branch, and then those of the other.
class If final : public Kernel {
 public:
  explicit If(const Setup& setup)
      : then_(setup.program("then_branch")), else_(setup.program("else_branch")) {
    const int outputs = setup.output_count();
    require(then_->output_count() == outputs && else_->output_count() == outputs,
            "both branches must have ", outputs, " outputs, as the node does");
  }

  void run(Call& call) const override {
    const bool holds = is_true(call.input(0));
    const Program& branch = holds ? *then_ : *else_;
    const int first = 1 + (holds ? 0 : then_->input_count());
    std::vector<Value> values;
    values.reserve(branch.slot_count());
    for (int index = 0; index < branch.input_count(); ++index) {
      values.push_back(call.take(first + index));
    }
    values = branch.execute(call.run, std::move(values));
    for (int index = 0; index < call.output_count(); ++index) {
      call.set_output(index, std::move(values[index]));
    }
  }

 private:
  std::shared_ptr<const Program> then_, else_;
};

// The body takes the round's number, the condition and the carried values. It gives the condition,
// the carried values and the scan outputs. As in onnxruntime, its condition counts even if the node
// has none to start with.
class Loop final : public Kernel {
 public:
  explicit Loop(const Setup& setup)
      : body_(setup),
        carried_(body_.node_inputs() - 2),
        scanned_(read_declared(setup, 1 + carried_, body_.outputs())),
        counter_shape_(setup.shape("counter_shape")),
        condition_shape_(setup.shape("condition_shape")) {
    require(body_.inputs() == 2 + carried_ && body_.outputs() > carried_ &&
                body_.outputs() == 1 + setup.output_count(),
            "a body with ", body_.inputs(), " inputs and ", body_.outputs(),
            " outputs does not fit a loop with ", carried_, " carried values and ",
            setup.output_count(), " outputs");
  }

  void run(Call& call) const override {
    constexpr int64_t kFirstCapacity = 4;
    static constexpr Truth kTrue = 1;
    const int64_t limit = call.optional_input(0) ? call.input(0).to_integer() : INT64_MAX;
    bool going = !call.optional_input(1) || is_true(call.input(1));
    std::vector<Stack> stacks(scanned_.size(), Stack(std::min(limit, kFirstCapacity)));
    std::vector<Value> results(1 + carried_);
    for (int index = 0; index < carried_; ++index) {
      results[1 + index] = call.take(2 + index);
    }
    for (int64_t round = 0; going && round < limit; ++round) {
      Tensor counter = call.run.temporary(DType::kInt64, counter_shape_);
      *counter.raw<int64_t>() = round;
      results.resize(1 + carried_);
      results[0] = Tensor::borrow(DType::kBool, condition_shape_, &kTrue);
      results.insert(results.begin(), std::move(counter));
      results = body_(call, std::move(results));
      going = is_true(as_tensor(results[0]));
      for (size_t index = 0; index < stacks.size(); ++index) {
        if (call.wants(carried_ + index)) {
          stacks[index].push(call.run, results[1 + carried_ + index]);
        }
      }
    }
    for (int index = 0; index < carried_; ++index) {
      call.set_output(index, std::move(results[1 + index]));
    }
    for (size_t index = 0; index < stacks.size(); ++index) {
      if (call.wants(carried_ + index)) {
        call.set_output(carried_ + index, stacks[index].finish(call.run, scanned_[index]));
      }
    }
  }

 private:
  Body body_;
  int carried_;
  std::vector<Declared> scanned_;
  Shape counter_shape_, condition_shape_;
};

class SequenceMap final : public Kernel {
 public:
  explicit SequenceMap(const Setup& setup) : body_(setup) {
    require(body_.inputs() == body_.node_inputs() && body_.outputs() == setup.output_count(),
            "the body must have as many inputs and outputs as the node");
  }

  void run(Call& call) const override {
    const size_t length = as_sequence(call.value(0)).size();
    for (int index = 1; index < body_.inputs(); ++index) {
      const Sequence* other = std::get_if<Sequence>(&call.value(index));
      require(!other || other->size() == length, "the sequences differ in length");
    }
    std::vector<Sequence> outputs(call.output_count());
    for (size_t position = 0; position < length; ++position) {
      std::vector<Value> values;
      for (int index = 0; index < body_.inputs(); ++index) {
        const Sequence* sequence = std::get_if<Sequence>(&call.value(index));
        values.emplace_back(sequence ? (*sequence)[position] : call.input(index));
      }
      values = body_(call, std::move(values));
      for (size_t index = 0; index < outputs.size(); ++index) {
        outputs[index].push_back(as_tensor(values[index]));
      }
    }
    for (size_t index = 0; index < outputs.size(); ++index) {
      call.set_output(index, std::move(outputs[index]));
    }
  }

 private:
  Body body_;
};

EPKIT_KERNEL(If, "If");
EPKIT_KERNEL(Loop, "Loop");
EPKIT_KERNEL(SequenceMap, "SequenceMap");

}  // namespace
}  // namespace epkit
