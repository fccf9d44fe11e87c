// The one header a kernel needs.
//
// A kernel is a class that is constructed from a Setup and registered under a name, or a plain
// function if it has no attributes. It learns its shapes and types when it runs, and trusts none of
// them. It is immutable, because runs on several threads share it.
//
// A Python class of the same name, under src/epkit_cpu/_kernels/, lists its operands and its
// attributes with their defaults.
#pragma once

#include <initializer_list>
#include <memory>

#include "runtime/run.h"
#include "runtime/setup.h"

namespace epkit {

constexpr int kAbsent = -1;

// One invocation of a kernel: its inputs, and the means to create its outputs.
class Call {
 public:
  Call(Run& run, const Step& step, Value* registers)
      : run(run), step_(step), registers_(registers) {}

  Run& run;

  int input_count() const;
  int output_count() const;

  // An input that must be a tensor.
  const Tensor& input(int index) const;
  // Null if the input was left out.
  const Tensor* optional_input(int index) const;
  // Any kind of input; Nothing if it was left out.
  const Value& value(int index) const;
  // The input itself if no later step reads it, else a copy. Other calls must not read it again.
  Value take(int index);

  // False if nobody reads the output. Creating it all the same is harmless.
  bool wants(int index) const;

  // A new, uninitialised output. The reference stays valid for the rest of the call.
  const Tensor& output(int index, DType dtype, const Shape& shape);
  // Like `output`, but over the memory of an input with the same size in elements and in bytes, if
  // nothing else will read that input. For kernels that read each element before writing it.
  const Tensor& output_reusing(int index, DType dtype, const Shape& shape,
                               std::initializer_list<int> inputs);
  // The very input that Kernel::in_place names, with its contents, if the program's caller wants
  // that updated in place and it has this type and shape. Else as `output_reusing` with `donors`.
  const Tensor& output_in_place(int index, DType dtype, const Shape& shape,
                                std::initializer_list<int> donors = {});
  // An output that exists already: a view of an input, a temporary, or a sequence.
  void set_output(int index, Value value);

 private:
  Value& output_register(int index);
  const Destination* destination(int index) const;

  const Step& step_;
  Value* registers_;
};

// The input that a kernel can write one of its outputs over, as it does with a cache.
struct InPlace {
  int input = kAbsent;
  // Whether a call, finished or not, leaves the input such that a repeat gives the same results.
  bool append_only = false;
};

class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(Call& call) const = 0;

  // Whether output 0 is always a view of input 0. A result that leaves the program through such a
  // step is then put straight into memory that the caller can keep.
  virtual bool is_view() const { return false; }
  // A kernel that names an input here creates that output with Call::output_in_place.
  virtual InPlace in_place(int /*output*/) const { return {}; }
  // False if only the shapes of the inputs matter, which an update in place leaves alone.
  virtual bool reads_elements() const { return true; }
};

using KernelFactory = std::unique_ptr<Kernel> (*)(Setup&);

bool register_kernel(KernelFactory factory, std::initializer_list<const char*> names);
std::unique_ptr<Kernel> create_kernel(Setup& setup);
std::vector<std::string> kernel_names();

template <class Class>
std::unique_ptr<Kernel> construct_kernel(Setup& setup) {
  if constexpr (std::is_constructible_v<Class, Setup&>) {
    return std::make_unique<Class>(setup);
  } else {
    return std::make_unique<Class>();
  }
}

template <void (*function)(Call&)>
struct FunctionKernel final : Kernel {
  void run(Call& call) const override { function(call); }
};

#define EPKIT_JOIN_(a, b) a##b
#define EPKIT_JOIN(a, b) EPKIT_JOIN_(a, b)

// EPKIT_KERNEL(Softmax, "Softmax", "LogSoftmax");
#define EPKIT_KERNEL(Class, ...)                                     \
  [[maybe_unused]] const bool EPKIT_JOIN(registered_, __COUNTER__) = \
      ::epkit::register_kernel(::epkit::construct_kernel<Class>, {__VA_ARGS__})

#define EPKIT_FUNCTION(function, ...) EPKIT_KERNEL(::epkit::FunctionKernel<function>, __VA_ARGS__)

}  // namespace epkit
