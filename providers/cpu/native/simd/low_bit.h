// Products of floats with weights of a few bits each.
#pragma once

#include "simd/integer_vector.h"
#include "simd/quantized_table.h"
#include "simd/stored.h"

namespace epkit::simd {
namespace {

constexpr int kLowBitVectors = 4;
constexpr int kLowBitPanel = kLowBitVectors * kLanes;
constexpr int kWordLookahead = 256;

template <int Bits>
EPKIT_INLINE Vec zeros_at(const LowBitPanel& panel, int64_t at) {
  return panel.zeros ? load(panel.zeros + at) : splat(1 << (Bits - 1));
}

EPKIT_INLINE void prefetch_scales(const LowBitPanel& panel, int64_t block) {
  constexpr int kBlocksAhead = 4;
  EPKIT_UNROLL
  for (int line = 0; line < kLowBitPanel; line += kFloatsPerLine) {
    __builtin_prefetch(address_of(panel.scales, (block + kBlocksAhead) * kLowBitPanel + line));
  }
}

// A weight costs a mask, a conversion and a multiply-add. Zeros and scales are applied per block.
template <int Bits>
void low_bit_gemv_of(const LowBitPanel& panel, const float* a, const float* block_sums, float* y) {
  constexpr int kPerHalf = 16 / Bits;
  const uint32_t* words = panel.words;
  __builtin_memset(y, 0, kLowBitPanel * sizeof(float));
  for (int64_t block = 0; block < panel.blocks; ++block) {
    prefetch_scales(panel, block);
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
      store(y + v * kLanes, load(y + v * kLanes) + sum * load(panel.scales, at));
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
      const Vec scale = load(panel.scales, at);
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
