// The integer product where one instruction adds four products of bytes to a 32-bit sum.
#pragma once

#include "simd/dot_products.h"
#include "simd/integer_tile.h"

namespace epkit::simd {
namespace {

#if EPKIT_DOTS
// The first tile arranges the weights, and leaves them in `arranged` for the others.
template <int Rows, bool First>
[[gnu::noinline]] void dot_tile(const IntegerBlock& block, Slab& slab, int64_t first_row,
                                IntVec* arranged) {
  IntegerTile<Rows> tile(block, slab, first_row);
  const int8_t* b = slab.b;
  tile.template for_each_step<1, 1>(block, slab, [&](int64_t at) EPKIT_INLINE_LAMBDA {
    IntVec weights[kIntegerVectors];
    EPKIT_UNROLL
    for (int v = 0; v < kIntegerVectors; ++v) {
      if constexpr (First) {
        arranged[v] = arrange_weights(load_as(b + v * kVectorBytes));
      }
      weights[v] = arranged[v];
    }
    EPKIT_UNROLL
    for (int row = 0; row < Rows; ++row) {
      EPKIT_UNROLL
      for (int v = 0; v < kIntegerVectors; ++v) {
        add_dots(tile.sums[row][v], tile.a[row] + at, weights[v]);
      }
    }
    b += kGroupBytes;
    arranged += kIntegerVectors;
  });
  tile.write();
}

// Sums exactly the bytes that a tile reads, including those past the end of a segment. The weights
// there equal their zero points, so whatever such bytes add is subtracted again.
EPKIT_INLINE int32_t sum_of_inputs(const IntegerBlock& block, const Slab& slab, int64_t row) {
  IntVec sums = {};
  for (const IntegerStretch* stretch = slab.stretches; stretch != slab.end; ++stretch) {
    const uint8_t* const a =
        block.a + block.row_offsets[row] + block.segment_offsets[stretch->segment] + stretch->start;
    for_each_vector(stretch->depth / kGroupDepth, [&](int64_t group, int64_t groups) {
      add_byte_sums(sums, bits(load(reinterpret_cast<const float*>(a) + group, groups)));
    });
  }
  return sum_of_lanes(sums);
}

// A weight less its zero point need not fit a byte, so a * (b - zero) is a * b - sum(a) * zero.
void subtract_zero_points(const IntegerBlock& block, const Slab& slab) {
  IntVec zeros[kIntegerVectors];
  IntVec nonzero = {};
  EPKIT_UNROLL
  for (int v = 0; v < kIntegerVectors; ++v) {
    zeros[v] = (load_as(block.b_zeros + v * 2 * kLanes) >> 16) + kWeightLift;
    nonzero |= zeros[v] != 0;
  }
  if (sum_of_lanes(nonzero) == 0) {
    return;
  }
  for (int64_t row = 0; row < block.rows; ++row) {
    const int32_t inputs = sum_of_inputs(block, slab, row);
    int32_t* const sums = block.sums + row * block.sums_stride;
    EPKIT_UNROLL
    for (int v = 0; v < kIntegerVectors; ++v) {
      store_as(sums + v * kLanes, load_as(sums + v * kLanes) - inputs * zeros[v]);
    }
  }
}

void dot_tiles(const IntegerBlock& block, Slab& slab) {
  IntVec arranged[kMaxStretchDepth / kGroupDepth * kIntegerVectors];
  for_each_tile(block.rows, [&]<int Rows, bool First>(int64_t first_row) {
    dot_tile<Rows, First>(block, slab, first_row, arranged);
  });
  subtract_zero_points(block, slab);
}
#endif

}  // namespace
}  // namespace epkit::simd
