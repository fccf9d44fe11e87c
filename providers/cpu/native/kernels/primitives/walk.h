// Visiting a shape row by row, through several sets of strides at once.
#pragma once

#include <array>

#include "runtime/run.h"

namespace epkit {

// The basis of broadcasting and of strided copies. Axes of size one are dropped and axes that are
// contiguous in every operand are merged, so rows are as long as they can be.
template <size_t Operands>
class Walk {
 public:
  using Offsets = std::array<int64_t, Operands>;

  Walk(const Shape& shape, const std::array<Shape, Operands>& strides) : count_(shape.count()) {
    for (int axis = 0; axis < shape.rank() && count_ > 0; ++axis) {
      if (shape[axis] == 1) {
        continue;
      }
      bool merges = shape_.rank() > 0;
      for (size_t i = 0; i < Operands && merges; ++i) {
        merges = strides_[i].back() == strides[i][axis] * shape[axis];
      }
      if (merges) {
        shape_.back() *= shape[axis];
      } else {
        add_axis(shape[axis]);
      }
      for (size_t i = 0; i < Operands; ++i) {
        strides_[i].back() = strides[i][axis];
      }
    }
    if (shape_.rank() == 0) {
      add_axis(1);
    }
  }

  int64_t count() const { return count_; }
  const Shape& shape() const { return shape_; }
  const Shape& strides(size_t operand) const { return strides_[operand]; }
  // The distance between the elements of a row.
  int64_t step(size_t operand) const { return strides_[operand].back(); }

  // Calls row(offsets, length) for the elements numbered [begin, end), in row-major order.
  void visit(int64_t begin, int64_t end, FunctionRef<void(const Offsets&, int64_t)> row) const {
    const int last = shape_.rank() - 1;
    Shape position = shape_;
    Offsets offsets = {};
    int64_t rest = begin;
    for (int axis = last; axis >= 0; --axis) {
      position[axis] = rest % shape_[axis];
      rest /= shape_[axis];
      advance(offsets, axis, position[axis]);
    }
    while (begin < end) {
      const int64_t length = std::min(end - begin, shape_[last] - position[last]);
      row(offsets, length);
      begin += length;
      advance(offsets, last, -position[last]);
      position[last] = 0;
      for (int axis = last - 1; axis >= 0; --axis) {
        advance(offsets, axis, 1);
        if (++position[axis] < shape_[axis]) {
          break;
        }
        advance(offsets, axis, -shape_[axis]);
        position[axis] = 0;
      }
    }
  }

  // Visits everything, in parallel if `work_per_element` makes that worth it.
  void visit(Run& run, double work_per_element,
             FunctionRef<void(const Offsets&, int64_t)> row) const {
    run.parallel_ranges(count_, work_per_element,
                        [&](int64_t begin, int64_t end) { visit(begin, end, row); });
  }

 private:
  void add_axis(int64_t size) {
    shape_.push_back(size);
    for (Shape& strides : strides_) {
      strides.push_back(0);
    }
  }

  void advance(Offsets& offsets, int axis, int64_t distance) const {
    for (size_t i = 0; i < Operands; ++i) {
      offsets[i] += distance * strides_[i][axis];
    }
  }

  int64_t count_;
  Shape shape_;
  std::array<Shape, Operands> strides_;
};

}  // namespace epkit
