// The register-blocked inner loop of every product and convolution of 8-bit integers.
#pragma once

#include "simd/integer_dots.h"
#include "simd/integer_tile.h"

namespace epkit::simd {
namespace {

#if !EPKIT_DOTS
// The first tile widens the weights, and leaves them in `widened` for the others.
template <int Rows, bool First>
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
        if constexpr (First) {
          const WordVec bytes = load_as<WordVec>(b + v * kVectorBytes);
          const WordVec zero = load_as<WordVec>(zeros + v * 2 * kLanes);
          widened[v] = ((pair == 0 ? bytes << 8 : bytes) >> 8) - zero;
        }
        weights[v] = widened[v];
      }
      EPKIT_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const IntVec inputs = splat_bytes(tile.a[row] + at + 4 * pair);
        add_in_place(tile.sums[row][0], dot_words(inputs, weights[0]));
        add_in_place(tile.sums[row][1], dot_words(inputs, weights[1]));
      }
    }
    b += kGroupBytes;
  });
  tile.write();
}

void word_tiles(const IntegerBlock& block, Slab& slab) {
  WordVec widened[kMaxStretchDepth / 2 * kIntegerVectors];
  for_each_tile(block.rows, [&]<int Rows, bool First>(int64_t first_row) {
    word_tile<Rows, First>(block, slab, first_row, widened);
  });
}
#endif

#if EPKIT_BYTE_FORMS
constexpr int kByteTileRows = 3;

// sums += factor * a * b, for a step of bytes.
template <int Groups, int Rows>
EPKIT_INLINE void byte_step(IntVec (&sums)[Rows][kIntegerVectors], const uint8_t* const (&a)[Rows],
                            int64_t at, const int8_t* b, int16_t factor) {
  WordVec partial[Rows][kIntegerVectors];
  EPKIT_UNROLL
  for (int group = 0; group < Groups; ++group, b += kGroupBytes) {
    const IntVec weights[] = {load_as(b), load_as(b + kVectorBytes)};
    EPKIT_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const IntVec inputs = splat_bytes(a[row] + at + group * kGroupDepth);
      EPKIT_UNROLL
      for (int v = 0; v < kIntegerVectors; ++v) {
        if (group == 0) {
          partial[row][v] = dot_bytes(inputs, weights[v]);
        } else {
          add_in_place(partial[row][v], dot_bytes(inputs, weights[v]));
        }
        if (group == Groups - 1) {
          add_in_place(sums[row][v], dot_words(IntVec(partial[row][v]), WordVec{} + factor));
        }
      }
    }
  }
}

template <int Groups, int Rows = kByteTileRows>
void byte_tiles(const IntegerBlock& block, Slab& slab, int64_t first_row = 0) {
  for (; first_row + Rows <= block.rows; first_row += Rows) {
    IntegerTile<Rows> tile(block, slab, first_row);
    const int8_t* b = slab.b;
    tile.template for_each_step<Groups, 1>(block, slab, [&](int64_t at) EPKIT_INLINE_LAMBDA {
      byte_step<Groups>(tile.sums, tile.a, at, b, 1);
      b += Groups * kGroupBytes;
    });
    tile.write();
  }
  if constexpr (Rows > 1) {
    byte_tiles<Groups, Rows - 1>(block, slab, first_row);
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
  const int64_t max_bytes = (general ? 1 : 2) * kMaxStretchDepth * kIntegerPanel;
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
}

template <int Vectors>
EPKIT_INLINE void depthwise_vectors(const IntegerDepthwise& block, const uint8_t* x, int32_t* y,
                                    int64_t& channel, int64_t end) {
  for (; channel + Vectors * kLanes <= end; channel += Vectors * kLanes) {
    IntVec sums[Vectors] = {};
    for (int64_t tap = 0; tap < block.taps; ++tap) {
      const uint8_t* const inputs = x + block.tap_offsets[tap] + channel;
      const int32_t* const weights = block.weights + tap * block.weight_stride + channel;
      EPKIT_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        sums[v] += short_product(load_bytes(inputs + v * kLanes), load_as(weights + v * kLanes));
      }
    }
    EPKIT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      store_as(y + channel + v * kLanes, sums[v]);
    }
  }
}

void integer_depthwise(const IntegerDepthwise& block) {
  const int64_t end = block.channels + kLanes - 1;
  for (int64_t pixel = 0; pixel < block.pixels; ++pixel) {
    const uint8_t* const x = block.x + block.pixel_offsets[pixel];
    int32_t* const y = block.sums + pixel * block.sums_stride;
    int64_t channel = 0;
    depthwise_vectors<4>(block, x, y, channel, end);
    depthwise_vectors<1>(block, x, y, channel, end);
  }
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
