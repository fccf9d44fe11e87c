// Lets a product assume small inputs: the few large ones, the outliers, get a separate pass.
//
// After a Relu, most inputs are far below the largest that their quantization allows.
#pragma once

#include "simd/integer_gemm.h"

namespace epkit::simd {
namespace {

#if EPKIT_BYTE_FORMS
constexpr int kLowBits = 3;  // Eight inputs of five bits stay below kMaxInputSum.

int64_t split_outliers(IntegerForm form, const uint8_t* x, uint8_t flip, uint8_t* y,
                       const Outliers& outliers, int64_t count) {
  // Each 64-bit lane is eight inputs, and has a flag.
  using Eights = int64_t __attribute__((vector_size(kInputChunk)));
  const auto repeated = [](uint8_t byte) { return Eights(_mm256_set1_epi8(byte)); };
  const auto sums_of = [](Eights bytes) {
    return Eights(_mm256_sad_epu8(__m256i(bytes), __m256i{}));
  };
  const auto with_neighbours = [](Eights sums) {
    return sums + Eights{sums[1], sums[0], sums[3], sums[2]};
  };
  const __m256i order = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15));
  constexpr int64_t kFirstPairs = 0x0000ffff0000ffff;
  const bool tiny = form == IntegerForm::kTinyInputs;
  const auto [flags, high_bits] = outliers;
  int64_t found = 0;
  for (int64_t at = 0; at < count; at += kInputChunk) {
    const Eights given = load_as<Eights>(x + at) ^ repeated(flip);
    Eights inputs = Eights(_mm256_shuffle_epi8(__m256i(given), order));
    Eights firsts = sums_of(inputs & kFirstPairs);
    Eights lasts = sums_of(inputs & ~kFirstPairs);
    if (tiny) {
      firsts = with_neighbours(firsts);
      lasts = with_neighbours(lasts);
    }
    const Eights large = (firsts > kMaxInputSum) | (lasts > kMaxInputSum);
    const uint32_t starts = _mm256_movemask_pd(__m256d(large)) & (tiny ? 0b0101 : 0b1111);
    // The product moves bit i to bit 8 * i.
    store_as(flags + at / kInputsPerFlag, starts * 0x204081 & 0x01010101);
    if (starts) {
      const Eights shifted = Eights(_mm256_srli_epi64(__m256i(inputs), kLowBits));
      store_as(high_bits + at, shifted & repeated(UINT8_MAX >> kLowBits));
      inputs &= ~large | repeated((1 << kLowBits) - 1);
      found += __builtin_popcount(starts);
    }
    store_as(y + at, inputs);
  }
  return found;
}

// Calls visit(k) with the start of each outlier among `depth` inputs.
template <class Visit>
EPKIT_INLINE void for_each_outlier(const uint8_t* flags, int64_t depth, Visit visit) {
  constexpr int kInputsPerWord = 8 * kInputsPerFlag;
  for (int64_t start = 0; start < depth; start += kInputsPerWord, flags += 8) {
    // There are eight bits of flag for eight inputs.
    uint64_t word = _bzhi_u64(load_as<uint64_t>(flags), least(depth - start, kInputsPerWord));
    for (; word; word &= word - 1) {
      visit(start + __builtin_ctzll(word));
    }
  }
}

template <int Groups>
void add_outliers(const IntegerBlock& block, const Outliers& outliers, int64_t panels) {
  int64_t panel_bytes = 0;
  for (int64_t i = 0; i < block.stretch_count; ++i) {
    panel_bytes += block.stretches[i].depth * kIntegerPanel;
  }
  const uint8_t* const high_bits[] = {outliers.high_bits};
  const int8_t* b = block.b;
  for (int64_t i = 0; i < block.stretch_count; b += block.stretches[i++].depth * kIntegerPanel) {
    const IntegerStretch stretch = block.stretches[i];
    const int64_t offset = block.segment_offsets[stretch.segment] + stretch.start;
    for (int64_t row = 0; row < block.rows; ++row) {
      const uint64_t at = block.row_offsets[row] + offset;
      for_each_outlier(outliers.flags + at / kInputsPerFlag, stretch.depth, [&](int64_t k) {
        for (int64_t panel = 0; panel < panels; ++panel) {
          int32_t* const target = block.sums + row * block.sums_stride + panel * kIntegerPanel;
          IntVec sums[1][kIntegerVectors] = {{load_as(target), load_as(target + kLanes)}};
          byte_step<Groups>(sums, high_bits, at + k, b + panel * panel_bytes + k * kIntegerPanel,
                            1 << kLowBits);
          store_as(target, sums[0][0]);
          store_as(target + kLanes, sums[0][1]);
        }
      });
    }
  }
}

void integer_outliers(const IntegerBlock& block, const Outliers& outliers, int64_t panels) {
  const auto add = block.form == IntegerForm::kTinyInputs ? add_outliers<4> : add_outliers<2>;
  add(block, outliers, panels);
}
#else
constexpr auto split_outliers = nullptr;
constexpr auto integer_outliers = nullptr;
#endif

}  // namespace
}  // namespace epkit::simd
