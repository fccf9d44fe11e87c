// Helpers that create the outputs of operators that move data.
#pragma once

#include "kernels/primitives/axis.h"
#include "runtime/kernel.h"

namespace epkit {

// An Allocate that creates an output.
inline auto as_output(Call& call, int index = 0) {
  return
      [&call, index](DType dtype, const Shape& shape) { return call.output(index, dtype, shape); };
}

inline auto as_temporary(Run& run) {
  return [&run](DType dtype, const Shape& shape) { return run.temporary(dtype, shape); };
}

// Output 0, holding the elements of input 0 for the kernel to change.
inline const Tensor& output_to_edit(Call& call) {
  const Tensor& x = call.input(0);
  const Tensor& y = call.output_in_place(0, x.dtype(), x.shape(), {0});
  y.copy_from(x);
  return y;
}

}  // namespace epkit
