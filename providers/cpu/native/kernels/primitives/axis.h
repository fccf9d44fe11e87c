// Working along one axis of a tensor: joining, cutting and picking slices.
#pragma once

#include <span>

#include "runtime/run.h"

namespace epkit {

// A shape as three sizes: those before an axis, along it and after it.
struct AroundAxis {
  AroundAxis(int64_t outer, int64_t length, int64_t inner)
      : outer(outer), length(length), inner(inner) {}
  AroundAxis(const Shape& shape, int axis)
      : AroundAxis(shape.count(0, axis), shape[axis], shape.count(axis + 1, shape.rank())) {}

  int64_t outer, length, inner;
};

inline Shape with_size(Shape shape, int axis, int64_t size) {
  shape[axis] = size;
  return shape;
}

// A bit for each of the listed axes, which may count from the back.
uint32_t axis_mask(const Shape& axes, int rank);

// Makes the tensor that a function fills, such as an output or a temporary.
using Allocate = FunctionRef<Tensor(DType, const Shape&)>;

// Joins the parts along an axis of theirs, or with `stack` along a new one.
Tensor join(Run& run, int64_t count, FunctionRef<const Tensor&(int64_t)> part, int64_t axis,
            bool stack, Allocate allocate);

// The slices [first, first + length) along an axis. A view if they lie together in memory.
Tensor cut(Run& run, const Tensor& whole, int axis, int64_t first, int64_t length,
           Allocate allocate);

// target[o, i, :] = source[o, indices[i], :], for indices that are checked and not negative.
void pick(Run& run, const Tensor& source, const AroundAxis& sizes, std::span<const int64_t> indices,
          const Tensor& target);

// Sets each element of `target` to the one element of `value`.
void fill(Run& run, const Tensor& target, const Tensor& value);

}  // namespace epkit
