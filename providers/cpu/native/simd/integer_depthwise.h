// Depthwise convolutions of bytes, as dot products of two taps at a time.
#pragma once

#include "simd/dot_products.h"
#include "simd/quantized_table.h"

namespace epkit::simd {
namespace {

// sums[0] and sums[1] gain the products of the first and the second half of each 16 `bytes`.
EPKIT_INLINE void add_tap_pairs(IntVec* sums, ByteVec bytes, const int16_t* weights) {
  const IntVec inputs[] = {IntVec(interleave<false>(bytes, ByteVec{})),
                           IntVec(interleave<true>(bytes, ByteVec{}))};
  const WordVec factors[] = {load_as<WordVec>(weights), load_as<WordVec>(weights + 2 * kLanes)};
  add_word_dots(sums, inputs, factors);
}

#if defined(__AVX2__)
// Of two vectors in a row, every other piece of 16 bytes, from the one numbered `First` on.
template <int First>
EPKIT_INLINE IntVec alternate_pieces(IntVec a, IntVec b) {
#if defined(__AVX512F__)
  return IntVec(_mm512_maskz_shuffle_i32x4(0xffff, __m512i(a), __m512i(b), First ? 0xdd : 0x88));
#else
  return IntVec(_mm256_permute2x128_si256(__m256i(a), __m256i(b), First ? 0x31 : 0x20));
#endif
}
#endif

// Interleaving works within 16 bytes, so the channels of a band end up in pieces of four sums: the
// first piece of each vector, then the second of each, and so on.
EPKIT_INLINE void store_band(int32_t* y, IntVec (&sums)[4]) {
#if defined(__AVX2__)
  EPKIT_UNROLL
  for (int pieces = kLanes / 4; pieces > 1; pieces /= 2) {
    const IntVec a = sums[0], b = sums[1], c = sums[2], d = sums[3];
    sums[0] = alternate_pieces<0>(a, b);
    sums[1] = alternate_pieces<0>(c, d);
    sums[2] = alternate_pieces<1>(a, b);
    sums[3] = alternate_pieces<1>(c, d);
  }
#endif
  EPKIT_UNROLL
  for (int v = 0; v < 4; ++v) {
    store_as(y + v * kLanes, sums[v]);
  }
}

// With `Pairs` of zero, their number is the block's.
template <int Pairs>
void depthwise_of(const IntegerDepthwise& given) {
  constexpr int kBand = 4 * kLanes;
  const IntegerDepthwise block = given;  // A copy, which the stores cannot alias.
  for (int64_t pixel = 0; pixel < block.pixels; ++pixel) {
    const int16_t* weights = block.weights;
    for (int64_t channel = 0; channel < block.channels; channel += kBand) {
      const uint8_t* const x = block.x + block.pixel_offsets[pixel] + channel;
      IntVec sums[4] = {};
      _Pragma("GCC unroll 5") for (int64_t pair = 0; pair < (Pairs ? Pairs : block.pairs);
                                   ++pair, weights += 2 * kBand) {
        const ByteVec first = load_as<ByteVec>(x + block.tap_offsets[2 * pair]);
        const ByteVec second = load_as<ByteVec>(x + block.tap_offsets[2 * pair + 1]);
        add_tap_pairs(sums, interleave<false>(first, second), weights);
        add_tap_pairs(sums + 2, interleave<true>(first, second), weights + kBand);
      }
      store_band(block.sums + pixel * block.sums_stride + channel, sums);
    }
  }
}

void integer_depthwise(const IntegerDepthwise& block) {
  constexpr int kUsualPairs = 5;  // Of 3x3 taps.
  const auto loop = block.pairs == kUsualPairs ? depthwise_of<kUsualPairs> : depthwise_of<0>;
  loop(block);
}

}  // namespace
}  // namespace epkit::simd
