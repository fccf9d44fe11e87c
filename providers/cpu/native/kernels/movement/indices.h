// From the index tensors of gathers and scatters to positions that are safe to use.
#pragma once

#include <span>

#include "runtime/run.h"

namespace epkit {

// Indices that are checked, not negative, and stored in the arena.
class Positions {
 public:
  Positions(Run& run, int64_t count) : items_(run.scratch<int64_t>(count)), count_(count) {}

  int64_t count() const { return count_; }
  int64_t& operator[](int64_t index) const { return items_[index]; }
  operator std::span<const int64_t>() const { return {items_.data(), static_cast<size_t>(count_)}; }

 private:
  Scratch<int64_t> items_;
  int64_t count_;
};

// Each index is along an axis of `size`.
Positions axis_positions(Run& run, const Tensor& indices, int64_t size);

// For each index, the flat position in `shape` of the element that it selects: the index's own
// coordinates, with the one along `axis` replaced by its value.
Positions element_positions(Run& run, const Tensor& indices, const Shape& shape, int axis);

// For indices whose last axis holds coordinates, after `batch_rank` axes shared with `shape`.
struct TupleIndexing {
  TupleIndexing(const Shape& indices, const Shape& shape, int64_t batch_rank);

  // The flat position of the slice that each tuple selects.
  Positions positions(Run& run, const Tensor& indices) const;

  Shape batch, indexed, slice;  // The parts of the tensor's shape.
  Shape picked;                 // The shape of all the selected slices together.
};

}  // namespace epkit
