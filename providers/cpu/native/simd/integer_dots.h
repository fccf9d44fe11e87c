// The integer product where one instruction adds four products of bytes to a 32-bit sum.
#pragma once

#include "simd/dot_products.h"
#include "simd/integer_tile.h"

namespace epkit::simd {
namespace {

#if EPKIT_DOTS
template <int Rows, int Vectors>
[[gnu::noinline]] void dot_tile(const IntegerBlock& block, Slab& slab, int64_t first_row) {
  IntegerTile<Rows, Vectors> tile(block, slab, first_row);
  const int8_t* b = slab.b;
  tile.template for_each_step<1, 1>(block, slab, [&](int64_t at) EPKIT_INLINE_LAMBDA {
    IntVec weights[Vectors];
    EPKIT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      weights[v] = load_as(b + v * kVectorBytes);
    }
    EPKIT_UNROLL
    for (int row = 0; row < Rows; ++row) {
      EPKIT_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        add_dots(tile.sums[row][v], tile.a[row] + at, weights[v]);
      }
    }
    b += kGroupBytes;
  });
  tile.write();
}

void dot_tiles(const IntegerBlock& block, Slab& slab) {
  with_size<kIntegerVectors>((block.columns + kLanes - 1) / kLanes, [&]<int Vectors>() {
    for_each_tile(block.rows, [&]<int Rows>(int64_t first_row) {
      dot_tile<Rows, Vectors>(block, slab, first_row);
    });
  });
}

// Sums exactly the bytes that a tile reads, including those past the end of a segment. The weights
// there equal their zero points, so whatever such bytes add is subtracted again.
void sum_rows(const IntegerBlock& block, int32_t* row_sums) {
  for (int64_t row = 0; row < block.rows; ++row) {
    IntVec sums = {};
    for (int64_t i = 0; i < block.stretch_count; ++i) {
      const auto [segment, start, depth] = block.stretches[i];
      const uint8_t* const a =
          block.a + block.row_offsets[row] + block.segment_offsets[segment] + start;
      for_each_vector(depth / kGroupDepth, [&](int64_t group, int64_t groups) {
        add_byte_sums(sums, bits(load(reinterpret_cast<const float*>(a) + group, groups)));
      });
    }
    row_sums[row] = sum_of_lanes(sums);
  }
}

// A weight less its zero point need not fit a byte, so a * (b - zero) is a * b - sum(a) * zero.
void subtract_zero_points(const IntegerBlock& block) {
  for (int64_t column = 0; column < block.columns; column += kLanes) {
    const IntVec zeros = (load_as(block.b_zeros + 2 * column) >> 16) + kWeightLift;
    int32_t* sums = block.sums + column;
    for (int64_t row = 0; row < block.rows; ++row, sums += kStripColumns) {
      store_as(sums, load_as(sums) - block.row_sums[row] * zeros);
    }
  }
}
#else
constexpr auto sum_rows = nullptr;
#endif

}  // namespace
}  // namespace epkit::simd
