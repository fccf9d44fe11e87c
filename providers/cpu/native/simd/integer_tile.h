// What every form of the integer product shares: a tile's sums, and its walk along the depth.
#pragma once

#include "simd/integer_vector.h"
#include "simd/quantized_table.h"

namespace epkit::simd {
namespace {

// With registers enough, a panel is four vectors wide, so that a tile spends less time loading A.
constexpr int kIntegerVectors = EPKIT_DOTS && kRegisters == 32 ? 4 : 2;
constexpr int kIntegerPanel = kIntegerVectors * kLanes;
constexpr IntegerForm kGeneralForm = EPKIT_DOTS ? IntegerForm::kDots : IntegerForm::kWords;
constexpr int kGeneralTileRows = 6;
constexpr int kVectorBytes = sizeof(IntVec);
constexpr int kGroupBytes = kIntegerPanel * kGroupDepth;
constexpr int kLineBytes = 64;
constexpr int kSlabBytes = 16 << 10;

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

template <int Rows, int Vectors = kIntegerVectors>
struct IntegerTile {
  IntVec sums[Rows][Vectors];
  const uint8_t* a[Rows];
  int32_t* const target;

  EPKIT_INLINE IntegerTile(const IntegerBlock& block, const Slab& slab, int64_t first_row)
      : target(block.sums + first_row * kStripColumns) {
    EPKIT_UNROLL
    for (int row = 0; row < Rows; ++row) {
      a[row] = block.a + block.row_offsets[first_row + row];
      EPKIT_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        sums[row][v] =
            slab.accumulates ? load_as(target + row * kStripColumns + v * kLanes) : IntVec{};
      }
    }
  }

  // Calls step(offset) with the place of each step's elements within a row of A.
  template <int Groups, int ElementBytes, class Step>
  EPKIT_INLINE static void for_each_step(const IntegerBlock& block, Slab& slab, Step step) {
    constexpr int kStepBytes = Groups * kGroupBytes;
    const int8_t* upcoming = slab.upcoming;
    const int64_t upcoming_step = Groups * slab.upcoming_step;
    for (const IntegerStretch* stretch = slab.stretches; stretch != slab.end; ++stretch) {
      int64_t at = block.segment_offsets[stretch->segment] + int64_t{stretch->start} * ElementBytes;
      const int64_t end = at + stretch->depth * ElementBytes;
      do {
        __builtin_prefetch(upcoming, 0, 2);
        // With few tiles, each has more than a line to fetch in a step.
        if (kStepBytes > kLineBytes && upcoming_step > kLineBytes) [[unlikely]] {
          EPKIT_UNROLL
          for (int line = kLineBytes; line < kStepBytes; line += kLineBytes) {
            __builtin_prefetch(upcoming + line, 0, 2);
          }
        }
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
      for (int v = 0; v < Vectors; ++v) {
        store_as(target + row * kStripColumns + v * kLanes, sums[row][v]);
      }
    }
  }
};

// Calls body<size>(), for a size from 1 to Most.
template <int Most, class Body>
EPKIT_INLINE void with_size(int64_t size, const Body& body) {
  if (size >= Most) {
    body.template operator()<Most>();
  } else if constexpr (Most > 1) {
    with_size<Most - 1>(size, body);
  }
}

// Covers the rows with calls of tile<Rows>(first_row). The last two tiles share their rows evenly,
// since a very low one has too few sums to hide their latency.
template <class Tile>
EPKIT_INLINE void for_each_tile(int64_t rows, const Tile& tile) {
  for (int64_t row = 0, height; row < rows; row += height) {
    const int64_t left = rows - row;
    const bool last_two = left > kGeneralTileRows && left < 2 * kGeneralTileRows;
    height = last_two ? (left + 1) / 2 : least(left, kGeneralTileRows);
    with_size<kGeneralTileRows>(height, [&]<int Rows>() { tile.template operator()<Rows>(row); });
  }
}

}  // namespace
}  // namespace epkit::simd
