// A compiled partition: a flat list of kernel calls over numbered registers.
#pragma once

#include <forward_list>
#include <memory>
#include <string>
#include <vector>

#include "runtime/kernel.h"

namespace epkit {

struct Operand {
  int slot = kAbsent;
  const Value* constant = nullptr;
  bool last_use = false;  // No other operand, of this step or a later one, reads the slot.
};

struct Result {
  int slot = kAbsent;
  bool wanted = false;
  bool leaves = false;   // Goes to the program's caller, so it cannot live in the arena.
  int output = kAbsent;  // The program's output that it becomes, perhaps through views.
};

struct Step {
  std::unique_ptr<Kernel> kernel;
  std::vector<Operand> inputs;
  std::vector<Result> outputs;
  std::vector<int> dead;  // Slots to clear after the step.
  std::string node;       // Named in errors.
  Opaque label;           // Handed back with profile records.
};

// An output of a program that can be written over one of its inputs.
struct InPlaceOutput {
  int output, input;
  bool append_only;
};

// Rethrows the exception being handled. A fault, or a failed allocation, then names `node`.
[[noreturn]] void rethrow_at_node(const std::string& node);

// Built step by step, then finished. After that it is immutable and shared between threads.
class Program {
 public:
  // While the program is being built, each slot is written once, and the inputs are the first.
  explicit Program(int input_count) : input_count_(input_count), slot_count_(input_count) {}

  // Keeps a constant, and the owner of its memory, for as long as the program lives.
  const Value* keep(const Tensor& constant, Opaque owner);
  StringPool& strings() { return strings_; }
  // The step's outputs take the next free slots.
  void add(Step step);

  // Works out lifetimes and maps slots onto as few registers as they allow. The outputs of a
  // `nested` program, the body of a loop or a branch, stay within the run.
  void finish(std::vector<Operand> outputs, bool nested);

  int input_count() const { return input_count_; }
  int output_count() const { return static_cast<int>(outputs_.size()); }
  int step_count() const { return static_cast<int>(steps_.size()); }
  const Kernel& kernel(int step) const { return *steps_.at(step).kernel; }
  int slot_count() const { return slot_count_; }
  const std::vector<InPlaceOutput>& in_place_outputs() const { return in_place_outputs_; }

  std::vector<Value> execute(Run& run, std::vector<Value> inputs) const;

 private:
  void mark_lifetimes(bool nested);
  void trace_outputs();
  void find_in_place_outputs();
  void assign_registers();

  int input_count_;
  int slot_count_;
  std::vector<Step> steps_;
  std::vector<Operand> outputs_;
  std::vector<InPlaceOutput> in_place_outputs_;
  std::forward_list<Value> constants_;
  std::vector<Opaque> owners_;
  StringPool strings_;
};

}  // namespace epkit
