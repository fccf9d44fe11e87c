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
    return sums + Eights(_mm256_shuffle_epi32(__m256i(sums), 0x4e));
  };
  const __m256i order = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15));
  constexpr int64_t kFirstPairs = 0x0000ffff0000ffff;
  const bool tiny = form == IntegerForm::kTinyInputs;
  const auto [flags, high_bits] = outliers;
  int64_t found = 0;
  for (uint64_t at = 0; at < static_cast<uint64_t>(count); at += kInputChunk) {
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

// A bit for each flag of a stretch.
EPKIT_INLINE uint32_t flags_of(const uint8_t* flags, int64_t depth) {
  static_assert(kMaxStretchDepth <= sizeof(__m256i) * kInputsPerFlag);
  const uint32_t all = _mm256_movemask_epi8(__m256i(load_as<ByteVec>(flags) != 0));
  return _bzhi_u32(all, depth / kInputsPerFlag);
}

// Outliers are rare and scattered. They are listed first, so that their bytes can be prefetched.
template <int Groups>
class OutlierList {
 public:
  OutlierList(int64_t panels, int64_t panel_bytes) : panels_(panels), panel_bytes_(panel_bytes) {}

  EPKIT_INLINE void add(const uint8_t* inputs, const int8_t* b, int32_t* sums) {
    __builtin_prefetch(inputs);
    items_[count_++] = {inputs, b, sums};
    if (count_ == kCapacity) {
      multiply();
    }
  }

  // Empties the list.
  [[gnu::noinline]] void multiply() {
    const int64_t panels = panels_, panel_bytes = panel_bytes_;
    for (const Item *item = items_, *end = items_ + count_; item != end; ++item) {
      auto [inputs, b, target] = *item;
      for (int64_t panel = 0; panel < panels; ++panel, b += panel_bytes, target += kIntegerPanel) {
        IntVec sums[1][kIntegerVectors] = {{load_as(target), load_as(target + kLanes)}};
        byte_step<Groups, 1 << kLowBits>(sums, {inputs}, 0, b);
        store_as(target, sums[0][0]);
        store_as(target + kLanes, sums[0][1]);
      }
    }
    count_ = 0;
  }

 private:
  static constexpr int kCapacity = 64;

  struct Item {
    const uint8_t* inputs;
    const int8_t* b;
    int32_t* sums;
  };

  const int64_t panels_, panel_bytes_;
  int64_t count_ = 0;
  Item items_[kCapacity];
};

template <int Groups>
void add_outliers(const IntegerBlock& block, const Outliers& outliers, int64_t panels) {
  int64_t panel_bytes = 0;
  for (int64_t i = 0; i < block.stretch_count; ++i) {
    panel_bytes += block.stretches[i].depth * kIntegerPanel;
  }
  OutlierList<Groups> list(panels, panel_bytes);
  const int8_t* b = block.b;
  for (int64_t i = 0; i < block.stretch_count; b += block.stretches[i++].depth * kIntegerPanel) {
    const IntegerStretch stretch = block.stretches[i];
    const int64_t offset = block.segment_offsets[stretch.segment] + stretch.start;
    for (int64_t row = 0; row < block.rows; ++row) {
      const uint64_t at = block.row_offsets[row] + offset;
      uint32_t flags = flags_of(outliers.flags + at / kInputsPerFlag, stretch.depth);
      for (; flags; flags &= flags - 1) {
        const int64_t k = __builtin_ctz(flags) * kInputsPerFlag;
        list.add(outliers.high_bits + at + k, b + k * kIntegerPanel,
                 block.sums + row * kStripColumns);
      }
    }
  }
  list.multiply();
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
