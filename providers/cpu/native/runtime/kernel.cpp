#include "runtime/kernel.h"

#include <unordered_map>

#include "runtime/program.h"

namespace epkit {
namespace {

std::unordered_map<std::string, KernelFactory>& factories() {
  static std::unordered_map<std::string, KernelFactory> by_name;
  return by_name;
}

const Value kNothing;

// The shapes may differ, if a view lies between the step and the program's output.
bool takes_output(const Destination* given, DType dtype, const Shape& shape) {
  return given && !given->is_input && given->tensor.dtype() == dtype &&
         given->tensor.count() == shape.count();
}

}  // namespace

bool register_kernel(KernelFactory factory, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    // A name registered twice resolves to neither kernel, so that link order cannot matter.
    const auto [entry, added] = factories().emplace(name, factory);
    if (!added) {
      entry->second = nullptr;
    }
  }
  return true;
}

std::unique_ptr<Kernel> create_kernel(Setup& setup) {
  const auto entry = factories().find(setup.kernel());
  if (entry == factories().end() || !entry->second) {
    throw std::logic_error(message("there is not exactly one kernel named ", setup.kernel()));
  }
  std::unique_ptr<Kernel> kernel = entry->second(setup);
  setup.check_all_read();
  return kernel;
}

std::vector<std::string> kernel_names() {
  std::vector<std::string> names;
  for (const auto& [name, factory] : factories()) {
    names.push_back(name);
  }
  return names;
}

int Call::input_count() const {
  return static_cast<int>(step_.inputs.size());
}

int Call::output_count() const {
  return static_cast<int>(step_.outputs.size());
}

const Value& Call::value(int index) const {
  if (index >= input_count()) {
    return kNothing;
  }
  const Operand& operand = step_.inputs[index];
  if (operand.constant) {
    return *operand.constant;
  }
  return operand.slot == kAbsent ? kNothing : registers_[operand.slot];
}

const Tensor& Call::input(int index) const {
  const Tensor* tensor = std::get_if<Tensor>(&value(index));
  require(tensor != nullptr, "input ", index, " is missing or is not a tensor");
  return *tensor;
}

const Tensor* Call::optional_input(int index) const {
  return std::holds_alternative<Nothing>(value(index)) ? nullptr : &input(index);
}

Value Call::take(int index) {
  if (index < input_count() && step_.inputs[index].last_use) {
    return std::exchange(registers_[step_.inputs[index].slot], Nothing{});
  }
  return value(index);
}

bool Call::wants(int index) const {
  return index < output_count() && step_.outputs[index].wanted;
}

Value& Call::output_register(int index) {
  require(index < output_count(), "the node needs at least ", index + 1, " outputs");
  return registers_[step_.outputs[index].slot];
}

const Destination* Call::destination(int index) const {
  const int output = step_.outputs[index].output;
  return output == kAbsent || run.destinations.empty() ? nullptr : &run.destinations[output];
}

const Tensor& Call::output(int index, DType dtype, const Shape& shape) {
  Value& target = output_register(index);
  if (const Destination* given = destination(index); takes_output(given, dtype, shape)) {
    return target.emplace<Tensor>(given->tensor.reshaped(shape));
  }
  return target.emplace<Tensor>(step_.outputs[index].leaves ? run.result(dtype, shape)
                                                            : run.temporary(dtype, shape));
}

const Tensor& Call::output_reusing(int index, DType dtype, const Shape& shape,
                                   std::initializer_list<int> inputs) {
  Value& target = output_register(index);
  if (takes_output(destination(index), dtype, shape)) {
    return output(index, dtype, shape);
  }
  for (int candidate : inputs) {
    const Tensor* donor = std::get_if<Tensor>(&value(candidate));
    if (!donor || !step_.inputs[candidate].last_use || !donor->buffer().unique()) {
      continue;
    }
    const bool fits = donor->count() == shape.count() &&
                      size_of(donor->dtype()) == size_of(dtype) &&
                      (donor->dtype() == DType::kString) == (dtype == DType::kString);
    if (fits && (donor->buffer().on_heap() || !step_.outputs[index].leaves)) {
      return target.emplace<Tensor>(donor->reshaped(shape).reinterpreted(dtype));
    }
  }
  return output(index, dtype, shape);
}

const Tensor& Call::output_in_place(int index, DType dtype, const Shape& shape,
                                    std::initializer_list<int> donors) {
  Value& target = output_register(index);
  const int input = step_.kernel->in_place(index).input;
  const Tensor* state = input == kAbsent ? nullptr : std::get_if<Tensor>(&value(input));
  const Destination* given = destination(index);
  if (given && given->is_input && state && state->raw() == given->tensor.raw() &&
      state->dtype() == dtype && state->shape() == shape) {
    return target.emplace<Tensor>(*state);
  }
  return output_reusing(index, dtype, shape, donors);
}

void Call::set_output(int index, Value value) {
  output_register(index) = std::move(value);
}

}  // namespace epkit
