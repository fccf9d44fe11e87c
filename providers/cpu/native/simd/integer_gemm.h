// The register-blocked heart of every product and convolution of 8-bit integers.
#pragma once

#include "simd/integer_vector.h"
#include "simd/quantized_table.h"

namespace epkit::simd {
namespace {

constexpr int kIntegerVectors = 2;
constexpr int kIntegerPanel = kIntegerVectors * kLanes;
constexpr int kWordTileRows = 6;
constexpr int kWeightLookahead = 1024;  // In bytes.

template <int Rows>
struct IntegerTile {
  IntVec sums[Rows][kIntegerVectors];
  const uint8_t* a[Rows];

  EPKIT_INLINE IntegerTile(const IntegerBlock& block, int64_t first_row) {
    EPKIT_UNROLL
    for (int row = 0; row < Rows; ++row) {
      a[row] = block.a + block.row_offsets[first_row + row];
      sums[row][0] = sums[row][1] = IntVec{};
    }
  }

  // Calls step(offset) with the place of each step's elements within a row of A.
  template <int StepBytes, int ElementBytes, class Step>
  EPKIT_INLINE static void for_each_step(const IntegerBlock& block, Step step) {
    for (int64_t i = 0; i < block.stretch_count; ++i) {
      const IntegerStretch& stretch = block.stretches[i];
      int64_t at = block.segment_offsets[stretch.segment] + int64_t{stretch.start} * ElementBytes;
      const int64_t end = at + int64_t{stretch.steps} * StepBytes;
      for (; at + StepBytes < end; at += 2 * StepBytes) {
        step(at);
        step(at + StepBytes);
      }
      if (at < end) {
        step(at);
      }
    }
  }

  EPKIT_INLINE void write(const IntegerBlock& block, int64_t first_row) const {
    const int64_t stride = block.sums_stride;
    int32_t* const target = block.sums + first_row * stride;
    EPKIT_UNROLL
    for (int row = 0; row < Rows; ++row) {
      store_as(target + row * stride, sums[row][0]);
      store_as(target + row * stride + kLanes, sums[row][1]);
    }
  }
};

// The first tile of a block widens the weights, and leaves them behind if other tiles follow.
template <int Rows, bool First>
[[gnu::noinline]] void word_tile(const IntegerBlock& block, int64_t first_row) {
  constexpr int kWords = 2 * kLanes;
  IntegerTile<Rows> tile(block, first_row);
  const int8_t* b = block.b;
  const int16_t* const zeros = block.b_zeros;
  int16_t* widened = block.widened;
  const int64_t widened_step = First && block.rows == Rows ? 0 : kIntegerVectors * kWords;
  tile.template for_each_step<4, 2>(block, [&](int64_t at) __attribute__((always_inline)) {
    WordVec weights[kIntegerVectors];
    EPKIT_UNROLL
    for (int v = 0; v < kIntegerVectors; ++v) {
      if constexpr (First) {
        weights[v] = load_words(b + v * kWords) - load_as<WordVec>(zeros + v * kWords);
        store_as(widened + v * kWords, weights[v]);
      } else {
        weights[v] = load_as<WordVec>(widened + v * kWords);
      }
    }
    if constexpr (First) {
      __builtin_prefetch(b + kWeightLookahead);
      b += kIntegerVectors * kWords;
    }
    widened += widened_step;
    EPKIT_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const IntVec pair = splat_bytes(tile.a[row] + at);
      add_in_place(tile.sums[row][0], dot_words(pair, weights[0]));
      add_in_place(tile.sums[row][1], dot_words(pair, weights[1]));
    }
  });
  tile.write(block, first_row);
}

template <bool First, int Rows = kWordTileRows>
void word_tile_of(int64_t rows, const IntegerBlock& block, int64_t first_row) {
  if (rows >= Rows) {
    word_tile<Rows, First>(block, first_row);
  } else if constexpr (Rows > 1) {
    word_tile_of<First, Rows - 1>(rows, block, first_row);
  }
}

#if defined(__AVX2__)
// Three multiplications do the work of four in word_tile.
template <int Rows>
void byte_tiles(const IntegerBlock& block, int64_t first_row) {
  constexpr int kBytes = 4 * kLanes;
  const IntVec ones = IntVec{} + 0x10001;
  for (; first_row + Rows <= block.rows; first_row += Rows) {
    IntegerTile<Rows> tile(block, first_row);
    const int8_t* b = block.b;
    tile.template for_each_step<8, 1>(block, [&](int64_t at) __attribute__((always_inline)) {
      const IntVec front[] = {load_as(b), load_as(b + kBytes)};
      const IntVec back[] = {load_as(b + 2 * kBytes), load_as(b + 3 * kBytes)};
      b += 4 * kBytes;
      EPKIT_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const IntVec a_front = splat_bytes(tile.a[row] + at);
        const IntVec a_back = splat_bytes(tile.a[row] + at + 4);
        EPKIT_UNROLL
        for (int v = 0; v < kIntegerVectors; ++v) {
          const WordVec quads = dot_bytes(a_front, front[v]) + dot_bytes(a_back, back[v]);
          add_in_place(tile.sums[row][v], dot_words(ones, quads));
        }
      }
    });
    tile.write(block, first_row);
  }
  if constexpr (Rows > 1) {
    byte_tiles<Rows - 1>(block, first_row);
  }
}
#endif

void integer_gemm(const IntegerBlock& block) {
#if defined(__AVX2__)
  if (block.form == IntegerForm::kBytes) {
    return byte_tiles<kRegisters == 16 ? 3 : 6>(block, 0);
  }
#endif
  word_tile_of<true>(block.rows, block, 0);
  for (int64_t row = kWordTileRows; row < block.rows; row += kWordTileRows) {
    word_tile_of<false>(block.rows - row, block, row);
  }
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
        // The inputs' high words are zero, so those of the weights do not count.
        sums[v] +=
            dot_words(load_bytes(inputs + v * kLanes), load_as<WordVec>(weights + v * kLanes));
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
  if (form == IntegerForm::kBytes) {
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
