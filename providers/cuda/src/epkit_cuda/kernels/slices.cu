// Adds up the slices of a product, and applies its epilogue.
//
// Needs ELEMENT and WIDTH, the number of columns that a thread computes.

#include "epilogue.cuh"
#include "slices.cuh"

extern "C" __global__ void add_slices(Slices slices, u32 columns, Epilogue<ELEMENT> epilogue) {
  const u32 offset = global_thread() * WIDTH;
  if (offset >= slices.size) return;
  f32 sums[WIDTH] = {};
#pragma unroll 4
  for (i32 slice = 0; slice < slices.count; ++slice) {
    const auto terms = load_pack<WIDTH>(slices.at(slice, offset));
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      sums[i] += terms[i];
    }
  }
  epilogue.finish<WIDTH>(sums, offset, offset % columns);
}
