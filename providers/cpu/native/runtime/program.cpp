#include "runtime/program.h"

#include <numeric>
#include <ranges>

#include "platform/platform.h"

namespace epkit {
namespace {

void run_recorded(const Step& step, Call& call, const Value* registers, Recording& recording) {
  if (recording.full()) {
    recording.count_dropped();
    step.kernel->run(call);
    return;
  }
  const Recording::Extent inputs = recording.describe(
      call.input_count(), [&](size_t index) -> const Value& { return call.value(index); });
  const int64_t start_ns = platform::now_ns();
  step.kernel->run(call);
  const int64_t duration_ns = platform::now_ns() - start_ns;
  const Recording::Extent outputs = recording.describe(
      step.outputs.size(),
      [&](size_t index) -> const Value& { return registers[step.outputs[index].slot]; });
  recording.add({&step, start_ns, duration_ns, inputs, outputs});
}

void run_step(const Step& step, Run& run, Value* registers) {
  try {
    run.poll();
    Call call(run, step, registers);
    // A view computes nothing, and recording it would take many times longer than it does.
    if (run.recording() && !step.kernel->is_view()) {
      run_recorded(step, call, registers, *run.recording());
    } else {
      step.kernel->run(call);
    }
  } catch (...) {
    rethrow_at_node(step.node);
  }
}

}  // namespace

void rethrow_at_node(const std::string& node) {
  const auto out_of_memory = [&] {
    Fault fault(Fault::Kind::kOutOfMemory, "cannot allocate working memory");
    fault.node = node;
    return fault;
  };
  try {
    throw;
  } catch (Fault& fault) {
    if (fault.node.empty()) {
      fault.node = node;
    }
    throw;
  } catch (const std::bad_alloc&) {
    throw out_of_memory();
  } catch (const std::length_error&) {
    throw out_of_memory();
  }
}

const Value* Program::keep(const Tensor& constant, Opaque owner) {
  owners_.push_back(std::move(owner));
  // Borrowed, so that runs on several threads touch no reference count.
  const Tensor borrowed = Tensor::borrow(constant.dtype(), constant.shape(), constant.raw());
  constants_.emplace_front(constant);
  return &constants_.emplace_front(borrowed);
}

void Program::add(Step step) {
  if (step.kernel->is_view() && (step.inputs.empty() || step.outputs.empty())) {
    throw std::logic_error("a view needs an input and an output");
  }
  for (const Operand& operand : step.inputs) {
    if (operand.slot < kAbsent || operand.slot >= slot_count_) {
      throw std::logic_error("a step reads a slot that no earlier step wrote");
    }
  }
  for (Result& result : step.outputs) {
    result.slot = slot_count_++;
  }
  steps_.push_back(std::move(step));
}

void Program::finish(std::vector<Operand> outputs, bool nested) {
  outputs_ = std::move(outputs);
  mark_lifetimes(nested);
  if (!nested) {
    trace_outputs();
    find_in_place_outputs();
  }
  assign_registers();
}

void Program::mark_lifetimes(bool nested) {
  std::vector<bool> read_later(slot_count_);
  std::vector<bool> leaves(slot_count_);
  for (Operand& output : std::views::reverse(outputs_)) {
    if (output.slot != kAbsent) {
      output.last_use = !read_later.at(output.slot);
      read_later[output.slot] = true;
      leaves[output.slot] = !nested;
    }
  }
  std::vector<int> readers(slot_count_);
  for (Step& step : std::views::reverse(steps_)) {
    for (Result& result : step.outputs) {
      result.wanted = read_later[result.slot];
      result.leaves = leaves[result.slot];
      if (!result.wanted) {
        step.dead.push_back(result.slot);
      }
    }
    for (const Operand& operand : step.inputs) {
      if (operand.slot != kAbsent && !read_later[operand.slot] && ++readers[operand.slot] == 1) {
        step.dead.push_back(operand.slot);
      }
    }
    for (Operand& operand : step.inputs) {
      if (operand.slot != kAbsent) {
        operand.last_use = !read_later[operand.slot] && readers[operand.slot] == 1;
        read_later[operand.slot] = true;
      }
    }
    if (step.kernel->is_view() && step.outputs[0].leaves && step.inputs[0].slot != kAbsent) {
      leaves[step.inputs[0].slot] = true;
    }
  }
}

void Program::trace_outputs() {
  std::vector<int> output_of(slot_count_, kAbsent);
  for (int output = 0; output < output_count(); ++output) {
    if (outputs_[output].slot != kAbsent) {
      output_of[outputs_[output].slot] = output;
    }
  }
  for (Step& step : std::views::reverse(steps_)) {
    for (Result& result : step.outputs) {
      result.output = output_of[result.slot];
    }
    if (step.kernel->is_view() && step.inputs[0].slot != kAbsent) {
      int& viewed = output_of[step.inputs[0].slot];
      viewed = viewed == kAbsent ? step.outputs[0].output : viewed;
    }
  }
}

// Only an input's sole reader may overwrite it, since any other could have kept a view of it.
void Program::find_in_place_outputs() {
  std::vector<int> readers(input_count_);
  const auto count = [&](const std::vector<Operand>& operands) {
    for (const Operand& operand : operands) {
      if (operand.slot != kAbsent && operand.slot < input_count_) {
        ++readers[operand.slot];
      }
    }
  };
  count(outputs_);
  for (const Step& step : steps_) {
    if (step.kernel->reads_elements()) {
      count(step.inputs);
    }
  }
  for (const Step& step : steps_) {
    for (int index = 0; index < std::ssize(step.outputs); ++index) {
      const int output = step.outputs[index].output;
      const InPlace in_place = step.kernel->in_place(index);
      if (output == kAbsent || in_place.input == kAbsent ||
          in_place.input >= std::ssize(step.inputs)) {
        continue;
      }
      const int slot = step.inputs[in_place.input].slot;
      if (slot != kAbsent && slot < input_count_ && readers[slot] == 1) {
        in_place_outputs_.push_back({output, slot, in_place.append_only});
      }
    }
  }
}

void Program::assign_registers() {
  std::vector<int> register_of(slot_count_);
  std::iota(register_of.begin(), register_of.begin() + input_count_, 0);
  std::vector<int> vacant;
  int register_count = input_count_;
  const auto rename = [&](int& slot) { slot = slot == kAbsent ? kAbsent : register_of[slot]; };
  for (Step& step : steps_) {
    for (Operand& operand : step.inputs) {
      rename(operand.slot);
    }
    for (Result& result : step.outputs) {
      if (vacant.empty()) {
        vacant.push_back(register_count++);
      }
      register_of[result.slot] = vacant.back();
      vacant.pop_back();
      rename(result.slot);
    }
    for (int& slot : step.dead) {
      rename(slot);
      vacant.push_back(slot);
    }
  }
  for (Operand& output : outputs_) {
    rename(output.slot);
  }
  slot_count_ = register_count;
}

std::vector<Value> Program::execute(Run& run, std::vector<Value> inputs) const {
  require(std::ssize(inputs) == input_count_, "a graph with ", input_count_, " inputs was given ",
          inputs.size());
  std::vector<Value> registers = std::move(inputs);
  registers.resize(slot_count_);
  for (const Step& step : steps_) {
    run_step(step, run, registers.data());
    for (int slot : step.dead) {
      registers[slot] = Nothing{};
    }
  }
  std::vector<Value> outputs;
  outputs.reserve(outputs_.size());
  for (const Operand& output : outputs_) {
    if (output.constant) {
      outputs.push_back(*output.constant);
    } else if (output.last_use) {
      outputs.push_back(std::move(registers[output.slot]));
    } else {
      outputs.push_back(registers.at(output.slot));
    }
  }
  return outputs;
}

}  // namespace epkit
