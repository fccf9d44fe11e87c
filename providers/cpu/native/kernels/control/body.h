// What the kernels with bodies share.
#pragma once

#include "runtime/program.h"

namespace epkit {

// The attribute `body`. The step's last inputs, `captures` of them, are what it uses from outside.
class Body {
 public:
  explicit Body(const Setup& setup);

  // The number of inputs of the step, and of the body, without the captures.
  int node_inputs() const { return node_inputs_; }
  int inputs() const { return program_->input_count() - captures_; }
  int outputs() const { return program_->output_count(); }

  // Runs one iteration. The values that it is given may be overwritten; the captures are not.
  std::vector<Value> operator()(Call& call, std::vector<Value> values) const;

 private:
  std::shared_ptr<const Program> program_;
  int captures_, node_inputs_;
};

// What a body declares about one of its outputs. It is needed only when the body never runs.
struct Declared {
  DType dtype;
  Shape shape;
};

// For the body's outputs from `first` on.
std::vector<Declared> read_declared(const Setup& setup, int first, int end);

// Collects one tensor from each round along a new first axis.
class Stack {
 public:
  // The first allocation makes room for `expected` rounds.
  explicit Stack(int64_t expected) : expected_(expected) {}

  void push(Run& run, const Value& element);
  Tensor finish(Run& run, const Declared& declared) const;

 private:
  Shape stacked(int64_t rounds) const;

  int64_t expected_, size_ = 0, capacity_ = 0;
  Shape element_shape_;
  Tensor storage_;
};

}  // namespace epkit
