// What every form of the integer product shares: a tile's sums, and its walk along the depth.
#pragma once

#include "simd/integer_vector.h"
#include "simd/quantized_table.h"

namespace epkit::simd {
namespace {

// Narrow vectors take four to a panel, so that a tile does not spend its time loading A.
constexpr int kIntegerVectors = EPKIT_DOTS && kLanes == 4 ? 4 : 2;
constexpr int kIntegerPanel = kIntegerVectors * kLanes;
constexpr IntegerForm kGeneralForm = EPKIT_DOTS ? IntegerForm::kDots : IntegerForm::kWords;
constexpr int kGeneralTileRows = 6;
constexpr int kVectorBytes = sizeof(IntVec);
constexpr int kGroupBytes = kIntegerPanel * kGroupDepth;

// Some of a block's stretches: as many as keep their part of B in the first-level cache.
struct Slab {
  const IntegerStretch* stretches;
  const IntegerStretch* end;
  const int8_t* b;
  int64_t bytes;
  bool accumulates;
  // The tiles share the prefetching of the next slab: `upcoming_step` bytes for each group.
  const int8_t* upcoming;
  int64_t upcoming_step;
};

template <int Rows>
struct IntegerTile {
  IntVec sums[Rows][kIntegerVectors];
  const uint8_t* a[Rows];
  int32_t* const target;
  const int64_t stride;

  EPKIT_INLINE IntegerTile(const IntegerBlock& block, const Slab& slab, int64_t first_row)
      : target(block.sums + first_row * block.sums_stride), stride(block.sums_stride) {
    EPKIT_UNROLL
    for (int row = 0; row < Rows; ++row) {
      a[row] = block.a + block.row_offsets[first_row + row];
      EPKIT_UNROLL
      for (int v = 0; v < kIntegerVectors; ++v) {
        sums[row][v] = slab.accumulates ? load_as(target + row * stride + v * kLanes) : IntVec{};
      }
    }
  }

  // Calls step(offset) with the place of each step's elements within a row of A.
  template <int Groups, int ElementBytes, class Step>
  EPKIT_INLINE static void for_each_step(const IntegerBlock& block, Slab& slab, Step step) {
    const int8_t* upcoming = slab.upcoming;
    const int64_t upcoming_step = Groups * slab.upcoming_step;
    for (const IntegerStretch* stretch = slab.stretches; stretch != slab.end; ++stretch) {
      int64_t at = block.segment_offsets[stretch->segment] + int64_t{stretch->start} * ElementBytes;
      const int64_t end = at + stretch->depth * ElementBytes;
      do {
        __builtin_prefetch(upcoming, 0, 2);
        upcoming += upcoming_step;
        step(at);
        at += Groups * kGroupDepth * ElementBytes;
      } while (at < end);
    }
    slab.upcoming = upcoming;
  }

  EPKIT_INLINE void write() const {
    EPKIT_UNROLL
    for (int row = 0; row < Rows; ++row) {
      EPKIT_UNROLL
      for (int v = 0; v < kIntegerVectors; ++v) {
        store_as(target + row * stride + v * kLanes, sums[row][v]);
      }
    }
  }
};

template <bool First, int Rows = kGeneralTileRows, class Tile>
void tallest_tile(int64_t rows, int64_t first_row, const Tile& tile) {
  if (first_row + Rows <= rows) {
    tile.template operator()<Rows, First>(first_row);
  } else if constexpr (Rows > 1) {
    tallest_tile<First, Rows - 1>(rows, first_row, tile);
  }
}

// Covers the rows with calls of tile<Rows, First>(first_row).
template <class Tile>
void for_each_tile(int64_t rows, const Tile& tile) {
  tallest_tile<true>(rows, 0, tile);
  for (int64_t row = kGeneralTileRows; row < rows; row += kGeneralTileRows) {
    tallest_tile<false>(rows, row, tile);
  }
}

}  // namespace
}  // namespace epkit::simd
