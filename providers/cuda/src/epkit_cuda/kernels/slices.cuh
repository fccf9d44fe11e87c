// A product with too few tiles to fill the GPU is cut into slices along its summed axis. Each slice
// stores its own sums, and a second kernel adds them in a fixed order, so results never vary.

#pragma once

#include "common.cuh"

namespace epkit {

struct Slices {
  f32* sums;  // For each slice, `size` of them, laid out as the result. Null if there is one slice.
  i64 count;
  i64 size;

  __device__ f32* at(i32 slice, i32 offset) const { return sums + slice * size + offset; }
};

}  // namespace epkit
