// What a kernel is constructed from: its attributes, and the inputs that are constant.
#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "runtime/value.h"

namespace epkit {

class Program;

using Attribute =
    std::variant<int64_t, double, std::string, std::vector<int64_t>, std::vector<double>,
                 std::vector<std::string>, Tensor, std::shared_ptr<const Program>, Opaque>;

// Tensors obtained from a Setup are only valid while the kernel is being constructed.
class Setup {
 public:
  Setup(std::string kernel, std::vector<std::pair<std::string, Attribute>> attributes,
        std::vector<const Tensor*> constants, int output_count);
  ~Setup();

  // The name under which the kernel was requested, for a class registered under several.
  const std::string& kernel() const { return kernel_; }
  int input_count() const { return static_cast<int>(constants_.size()); }
  int output_count() const { return output_count_; }

  // Defaults are stated in Python, in the kernel's class under `_kernels/`, and are filled in
  // there. So it is an error to read an attribute that is missing, or to leave one unread. `has` is
  // for attributes that may be None, which are left out.
  bool has(std::string_view name) const;
  int64_t integer(std::string_view name) const;
  double real(std::string_view name) const;
  bool flag(std::string_view name) const { return integer(name) != 0; }
  std::string text(std::string_view name) const;
  std::vector<int64_t> integers(std::string_view name) const;
  std::vector<double> reals(std::string_view name) const;
  std::vector<std::string> texts(std::string_view name) const;
  Shape shape(std::string_view name) const { return Shape(integers(name)); }
  DType dtype(std::string_view name) const { return dtype_from_code(integer(name)); }
  const Tensor& tensor(std::string_view name) const;
  std::shared_ptr<const Program> program(std::string_view name) const;
  Opaque opaque(std::string_view name) const;

  // A text attribute as an enum whose members are in the order of `names`.
  template <class Enum>
  Enum choice(std::string_view name, std::initializer_list<const char*> names) const {
    return static_cast<Enum>(choice_index(name, names));
  }

  // Throws if the kernel was given an attribute that its constructor did not read.
  void check_all_read() const;

  // The input's contents if they are constant, else null.
  const Tensor* constant(int input) const;

  // Says that the kernel has taken all it needs from a constant input, as by packing it. The
  // program then keeps no copy, and the input is absent at run time.
  void consume(int input) { consumed_.at(input) = true; }
  bool consumed(int input) const { return consumed_[input]; }

 private:
  const Attribute& read(std::string_view name) const;
  template <class T>
  const T& get(std::string_view name) const;
  template <class T>
  std::vector<T> list(std::string_view name) const;
  int choice_index(std::string_view name, std::initializer_list<const char*> names) const;

  std::string kernel_;
  std::vector<std::pair<std::string, Attribute>> attributes_;
  mutable std::vector<bool> was_read_;
  std::vector<const Tensor*> constants_;
  std::vector<bool> consumed_;
  int output_count_;
};

}  // namespace epkit
