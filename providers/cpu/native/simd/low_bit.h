// Products of floats with weights of a few bits each.
#pragma once

#include "simd/dot_products.h"
#include "simd/integer_vector.h"
#include "simd/quantized_table.h"

namespace epkit::simd {
namespace {

constexpr int kLowBitVectors = 4;
constexpr int kLowBitPanel = kLowBitVectors * kLanes;
static_assert(kLowBitPanel <= kMaxLowBitPanelWidth);
constexpr int kWordLookahead = 512;

template <int Bits>
EPKIT_INLINE Vec zeros_at(const LowBitPanel& panel, int64_t at) {
  return panel.zeros ? load(panel.zeros + at) : splat(1 << (Bits - 1));
}

// A weight costs a mask, a conversion and a multiply-add. Zeros and scales are applied per block.
template <int Bits>
void low_bit_gemv_of(const LowBitPanel& panel, const float* a, const float* block_sums, float* y) {
  constexpr int kPerHalf = 16 / Bits;
  const uint32_t* words = panel.words;
  __builtin_memset(y, 0, kLowBitPanel * sizeof(float));
  for (int64_t block = 0; block < panel.blocks; ++block) {
    Vec sums[2][kLowBitVectors] = {};  // Two chains hide the latency of a multiply-add.
    for (const float* end = a + panel.block_size; a < end; a += 2 * kPerHalf) {
      EPKIT_UNROLL
      for (int v = 0; v < kLowBitVectors; ++v) {
        if (v * kLanes % 16 == 0) {
          __builtin_prefetch(words + v * kLanes + kWordLookahead);
        }
      }
      _Pragma("GCC unroll 1") for (int half = 0; half < 2; ++half) {
        UintVec fields[kLowBitVectors];
        EPKIT_UNROLL
        for (int v = 0; v < kLowBitVectors; ++v) {
          // Loading two bytes further on puts the high half of each word in the low half.
          fields[v] =
              load_as<UintVec>(reinterpret_cast<const uint16_t*>(words + v * kLanes) + half);
        }
        EPKIT_UNROLL
        for (int field = 0; field < kPerHalf; ++field) {
          const Vec factor = splat(a[half * kPerHalf + field]);
          const uint32_t mask = ((1u << Bits) - 1) << (field * Bits);
          EPKIT_UNROLL
          for (int v = 0; v < kLowBitVectors; ++v) {
            sums[field % 2][v] += factor * to_floats(fields[v] & mask);
          }
        }
      }
      words += kLowBitPanel;
    }
    EPKIT_UNROLL
    for (int v = 0; v < kLowBitVectors; ++v) {
      const int64_t at = block * kLowBitPanel + v * kLanes;
      const Vec sum = sums[0][v] + sums[1][v] - zeros_at<Bits>(panel, at) * block_sums[block];
      store(y + v * kLanes, load(y + v * kLanes) + sum * load(panel.scales + at));
    }
  }
}

template <int Bits>
void low_bit_expand_of(const LowBitPanel& panel, int64_t first, int64_t count, float* y) {
  constexpr int kPerWord = 32 / Bits;
  const int64_t words_per_block = panel.block_size / kPerWord;
  for (int64_t block = 0; block < panel.blocks; ++block) {
    for (int64_t column = 0; column < count; column += kLanes) {
      const int64_t at = block * kLowBitPanel + first + column;
      const Vec scale = load(panel.scales + at);
      const Vec zero = zeros_at<Bits>(panel, at);
      for (int64_t word = block * words_per_block; word < (block + 1) * words_per_block; ++word) {
        const UintVec fields = load_as<UintVec>(panel.words + word * kLowBitPanel + first + column);
        EPKIT_UNROLL
        for (int field = 0; field < kPerWord; ++field) {
          const Vec weight = to_floats((fields >> (field * Bits)) & ((1u << Bits) - 1));
          store(y + (word * kPerWord + field) * count + column, (weight - zero) * scale);
        }
      }
    }
  }
}

#if EPKIT_DOTS
using NibbleSum = IntVec;

EPKIT_INLINE void add_products(NibbleSum& sum, const int8_t* inputs, IntVec weights, bool first) {
  sum = first ? IntVec{} : sum;
  add_dots(sum, inputs, weights);
}

EPKIT_INLINE IntVec total_of(NibbleSum sum) {
  return sum;
}
#elif EPKIT_BYTE_FORMS
// A step's sixteen products of at most 15 * 127 fit in a 16-bit sum.
using NibbleSum = WordVec;

EPKIT_INLINE void add_products(NibbleSum& sum, const int8_t* inputs, IntVec weights, bool first) {
  if (first) {
    sum = dot_bytes(weights, splat_bytes(inputs));
  } else {
    add_in_place(sum, dot_bytes(weights, splat_bytes(inputs)));
  }
}

EPKIT_INLINE IntVec total_of(NibbleSum sum) {
  return dot_words(IntVec{} + 0x10001, sum);
}
#endif

#if EPKIT_DOTS || EPKIT_BYTE_FORMS
constexpr int kNibbleVectors = kRegisters / 8;

template <int Rows>
EPKIT_INLINE void nibble_step(const uint32_t* words, const NibbleStep* a, int64_t a_stride,
                              NibbleSum (&sums)[Rows][kNibbleVectors]) {
  EPKIT_UNROLL
  for (int word = 0; word < NibbleStep::kDepth / 8; ++word, words += kLowBitPanel) {
    EPKIT_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      IntVec weights[kNibbleVectors];
      EPKIT_UNROLL
      for (int v = 0; v < kNibbleVectors; ++v) {
        weights[v] = (load_as(words + v * kLanes) >> 4 * odd) & 0x0f0f0f0f;
      }
      EPKIT_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const int8_t* const inputs = a[row * a_stride].inputs + 8 * word + 4 * odd;
        EPKIT_UNROLL
        for (int v = 0; v < kNibbleVectors; ++v) {
          add_products(sums[row][v], inputs, weights[v], word == 0 && odd == 0);
        }
      }
    }
  }
}

template <int Rows = 4>
void nibble_gemm_tiles(const LowBitPanel& given, const NibbleStep* a, int64_t rows, float* y) {
  constexpr int kStepWords = NibbleStep::kDepth / 8 * kLowBitPanel;
  const LowBitPanel panel = given;
  const int64_t steps = panel.blocks * panel.block_size / NibbleStep::kDepth;
  const int block_shift = __builtin_ctzll(panel.block_size / NibbleStep::kDepth);
  for (; rows >= Rows; rows -= Rows, a += Rows * steps, y += Rows * kLowBitPanel) {
    __builtin_memset(y, 0, Rows * kLowBitPanel * sizeof(float));
    for (int64_t step = 0; step < steps; ++step) {
      const uint32_t* const words = panel.words + step * kStepWords;
      EPKIT_UNROLL
      for (int line = 0; line < kStepWords && Rows < 3; line += 16) {
        __builtin_prefetch(words + line + kWordLookahead);
      }
      for (int column = 0; column < kLowBitPanel; column += kNibbleVectors * kLanes) {
        NibbleSum sums[Rows][kNibbleVectors];
        nibble_step(words + column, a + step, steps, sums);
        EPKIT_UNROLL
        for (int v = 0; v < kNibbleVectors; ++v) {
          const int64_t at = (step >> block_shift) * kLowBitPanel + column + v * kLanes;
          const Vec scale = load(panel.scales + at), zero = zeros_at<4>(panel, at);
          EPKIT_UNROLL
          for (int row = 0; row < Rows; ++row) {
            const NibbleStep& inputs = a[row * steps + step];
            const Vec sum = to_floats(total_of(sums[row][v]));
            float* const target = y + row * kLowBitPanel + column + v * kLanes;
            store(target, load(target) + (sum * inputs.scale - zero * inputs.sum) * scale);
          }
        }
      }
    }
  }
  if constexpr (Rows > 1) {
    nibble_gemm_tiles<Rows - 1>(panel, a, rows, y);
  }
}

constexpr auto nibble_gemm = nibble_gemm_tiles<>;
#else
constexpr auto nibble_gemm = nullptr;
#endif

void low_bit_gemv(const LowBitPanel& panel, const float* a, const float* block_sums, float* y) {
  const auto loop = panel.bits == 2   ? low_bit_gemv_of<2>
                    : panel.bits == 4 ? low_bit_gemv_of<4>
                                      : low_bit_gemv_of<8>;
  loop(panel, a, block_sums, y);
}

void low_bit_expand(const LowBitPanel& panel, int64_t first, int64_t count, float* y) {
  const auto loop = panel.bits == 2   ? low_bit_expand_of<2>
                    : panel.bits == 4 ? low_bit_expand_of<4>
                                      : low_bit_expand_of<8>;
  loop(panel, first, count, y);
}

}  // namespace
}  // namespace epkit::simd
