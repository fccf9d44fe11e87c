// The register-blocked inner loop of every product and convolution of 8-bit integers.
#pragma once

#include "simd/integer_dots.h"
#include "simd/integer_tile.h"

namespace epkit::simd {
namespace {

#if !EPKIT_DOTS
// Where a tile gets its weights as words.
enum class Widening {
  kFirst,  // It widens them, and leaves them in `widened` for the others.
  kLater,
  kAlone,  // It is the only tile, and the weights have no zero points.
};

template <int Rows, Widening kWidening>
[[gnu::noinline]] void word_tile(const IntegerBlock& block, Slab& slab, int64_t first_row,
                                 WordVec* widened) {
  IntegerTile<Rows> tile(block, slab, first_row);
  const int8_t* b = slab.b;
  const int16_t* const zeros = block.b_zeros;
  tile.template for_each_step<1, 2>(block, slab, [&](int64_t at) EPKIT_INLINE_LAMBDA {
    EPKIT_UNROLL
    for (int pair = 0; pair < 2; ++pair, widened += kIntegerVectors) {
      WordVec weights[kIntegerVectors];
      EPKIT_UNROLL
      for (int v = 0; v < kIntegerVectors; ++v) {
        if constexpr (kWidening == Widening::kLater) {
          weights[v] = widened[v];
        } else {
          weights[v] = widen_bytes(load_as<WordVec>(b + v * kVectorBytes), pair);
        }
        if constexpr (kWidening == Widening::kFirst) {
          weights[v] -= load_as<WordVec>(zeros + v * 2 * kLanes);
          widened[v] = weights[v];
        }
      }
      add_word_step(tile.sums, [&](int row) { return tile.a[row] + at + 4 * pair; }, weights);
    }
    b += kGroupBytes;
  });
  tile.write();
}

void word_tiles(const IntegerBlock& block, Slab& slab) {
  WordVec widened[kSlabBytes / kVectorBytes];
  for_each_tile(block.rows, [&]<int Rows>(int64_t first_row) {
    if (first_row > 0) {
      word_tile<Rows, Widening::kLater>(block, slab, first_row, widened);
    } else if (block.rows == Rows && block.symmetric) {
      word_tile<Rows, Widening::kAlone>(block, slab, 0, widened);
    } else {
      word_tile<Rows, Widening::kFirst>(block, slab, 0, widened);
    }
  });
}
#endif

#if EPKIT_BYTE_FORMS
constexpr int kByteTileRows = 3;

// sums += Factor * a * b, for a step of bytes.
template <int Groups, int16_t Factor, int Rows>
EPKIT_INLINE void byte_step(IntVec (&sums)[Rows][kIntegerVectors], const uint8_t* const (&a)[Rows],
                            int64_t at, const int8_t* b) {
  WordVec partial[Rows][kIntegerVectors];
  EPKIT_UNROLL
  for (int group = 0; group < Groups; ++group, b += kGroupBytes) {
    IntVec weights[] = {load_as(b), load_as(b + kVectorBytes)};
    side_by_side(weights[0], weights[1]);
    EPKIT_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const IntVec inputs = splat_bytes(a[row] + at + group * kGroupDepth);
      WordVec first = dot_bytes(inputs, weights[0]), second = dot_bytes(inputs, weights[1]);
      side_by_side(first, second);
      if (group == 0) {
        partial[row][0] = first;
        partial[row][1] = second;
      } else {
        add_in_place(partial[row][0], first);
        add_in_place(partial[row][1], second);
      }
    }
  }
  // The factor is loaded anew in each step, since the weights need the last register.
  static constexpr WordVec kFactors = WordVec{} + Factor;
  const WordVec factor = *static_cast<const volatile WordVec*>(&kFactors);
  const WordVec factors[] = {factor, factor};
  EPKIT_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const IntVec words[] = {IntVec(partial[row][0]), IntVec(partial[row][1])};
    add_word_dots(sums[row], words, factors);
  }
}

template <int Groups, int Rows = kByteTileRows>
[[gnu::noinline]] void byte_tiles(const IntegerBlock& block, Slab& slab, int64_t first_row = 0) {
  for (; first_row + Rows <= block.rows; first_row += Rows) {
    IntegerTile<Rows> tile(block, slab, first_row);
    const int8_t* b = slab.b;
    tile.template for_each_step<Groups, 1>(block, slab, [&](int64_t at) EPKIT_INLINE_LAMBDA {
      byte_step<Groups, 1>(tile.sums, tile.a, at, b);
      b += Groups * kGroupBytes;
    });
    tile.write();
  }
  if constexpr (Rows > 1) {
    if (first_row < block.rows) {
      byte_tiles<Groups, Rows - 1>(block, slab, first_row);
    }
  }
}
#else
constexpr int kByteTileRows = kGeneralTileRows;
#endif

void multiply_slab(const IntegerBlock& block, Slab& slab) {
#if EPKIT_BYTE_FORMS
  if (block.form != IntegerForm::kWords) {
    return block.form == IntegerForm::kTinyInputs ? byte_tiles<4>(block, slab)
                                                  : byte_tiles<2>(block, slab);
  }
#endif
#if EPKIT_DOTS
  dot_tiles(block, slab);
#else
  word_tiles(block, slab);
#endif
}

void integer_gemm(const IntegerBlock& block) {
  const bool general = block.form == kGeneralForm;
  const int64_t max_bytes = block.form == IntegerForm::kWords ? kSlabBytes / 2 : kSlabBytes;
  const int64_t tiles = block.rows / (general ? kGeneralTileRows : kByteTileRows);
  const IntegerStretch* const end = block.stretches + block.stretch_count;
  Slab slab = {};
  slab.end = block.stretches;
  slab.b = block.b;
  slab.upcoming_step = tiles > 0 ? (kGroupBytes + tiles - 1) / tiles : kGroupBytes;
  do {
    slab.stretches = slab.end;
    slab.b += slab.bytes;
    slab.bytes = 0;
    for (; slab.end != end && slab.bytes + slab.end->depth * kIntegerPanel <= max_bytes;
         ++slab.end) {
      slab.bytes += slab.end->depth * kIntegerPanel;
    }
    slab.upcoming = slab.b + slab.bytes;
    multiply_slab(block, slab);
    slab.accumulates = true;
  } while (slab.end != end);
#if EPKIT_DOTS
  if (block.row_sums) {
    subtract_zero_points(block);
  }
#endif
}

void integer_operand(IntegerForm form, const uint8_t* __restrict x, uint8_t flip,
                     uint8_t* __restrict y, int64_t count) {
  if (form != IntegerForm::kWords) {
    for (int64_t i = 0; i < count; ++i) {
      y[i] = x[i] ^ flip;
    }
  } else {
    for (int64_t i = 0; i < count; ++i) {
      reinterpret_cast<int16_t*>(y)[i] = static_cast<uint8_t>(x[i] ^ flip);
    }
  }
}

}  // namespace
}  // namespace epkit::simd
