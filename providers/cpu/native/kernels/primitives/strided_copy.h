// The primitive behind Transpose, Slice, Expand, Concat, Pad and similar operators.
#pragma once

#include "runtime/run.h"

namespace epkit {

// Elements of a tensor, picked by an offset and strides, both counted in elements. A stride may be
// negative, or zero to repeat.
struct Strided {
  const Tensor& tensor;
  Shape strides;
  int64_t offset = 0;
};

// Copies `shape` elements of any type. Fails if either side would leave its tensor.
void strided_copy(Run& run, const Shape& shape, const Strided& source, const Strided& target);

// Checks that `perm` permutes the axes of `shape`, and applies it. An empty one reverses them.
Shape permuted(const Shape& shape, const Shape& perm);

// Fills `target`, whose shape is permuted(source.shape(), perm).
void transpose(Run& run, const Tensor& source, const Shape& perm, const Tensor& target);

// Like `transpose`, into a temporary; or a view, if no element has to move.
Tensor transposed(Run& run, const Tensor& source, const Shape& perm);

// False if the permutation only moves axes of size one.
bool moves_elements(const Shape& shape, const Shape& perm);

}  // namespace epkit
