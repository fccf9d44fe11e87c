// The instructions that round floats to bfloat16, and that add products of those to floats.
#pragma once

#include "simd/gemm.h"

namespace epkit::simd {
namespace {

using Bfloat16Vec = uint16_t __attribute__((vector_size(4 * kLanes)));

#if defined(__aarch64__)

constexpr int kGroup = 4;

EPKIT_INLINE Bfloat16Vec round_two(Vec first, Vec second) {
  return vreinterpretq_u16_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(first), second));
}

// With the intrinsic, Clang moves loads up until it spills the sums. With assembly, GCC spills
// them.
EPKIT_INLINE void add_products(Vec& sum, bfloat16x8_t two_rows, bfloat16x8_t two_columns) {
#ifdef __clang__
  asm volatile("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(two_rows), "w"(two_columns));
#else
  sum = vbfmmlaq_f32(sum, two_rows, two_columns);
#endif
}

// BFMMLA multiplies two rows by two columns, four deep: twice what BFDOT does in the same time.
// Until they are arranged, sums[row][v] has the left half of the vector for two rows, and
// sums[row + 1][v] the right half.
struct Bfloat16Terms {
  using Element = float;
  static constexpr int kStep = 2, kRowsAtOnce = 2, kFewSums = 8;

  template <int SumRows, int Vectors, int Rows>
  EPKIT_INLINE static void multiply_add(Vec (&sums)[SumRows][Vectors],
                                        const float* const (&a)[Rows], int64_t k, const float* b) {
    bfloat16x8_t two_rows[SumRows / 2];
    EPKIT_UNROLL
    for (int row = 0; row < Rows; row += 2) {
      const float32x2_t upper = vld1_f32(a[row] + k);
      const float32x2_t lower = row + 1 < Rows ? vld1_f32(a[row + 1] + k) : float32x2_t{};
      two_rows[row / 2] = vreinterpretq_bf16_f32(vcombine_f32(upper, lower));
    }
    EPKIT_UNROLL
    for (int half = 0; half < 2 * Vectors; ++half) {
      const bfloat16x8_t two_columns = vreinterpretq_bf16_f32(load(b + half * kLanes));
      EPKIT_UNROLL
      for (int row = 0; row < Rows; row += 2) {
        add_products(sums[row + half % 2][half / 2], two_rows[row / 2], two_columns);
      }
    }
  }

  template <int SumRows, int Vectors>
  EPKIT_INLINE static void arrange(Vec (&sums)[SumRows][Vectors]) {
    EPKIT_UNROLL
    for (int row = 0; row < SumRows; row += 2) {
      EPKIT_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Vec left = sums[row][v], right = sums[row + 1][v];
        sums[row][v] = __builtin_shufflevector(left, right, 0, 1, 4, 5);
        sums[row + 1][v] = __builtin_shufflevector(left, right, 2, 3, 6, 7);
      }
    }
  }
};

constexpr auto kGemmRow = nullptr;

#else

constexpr int kGroup = 2;

EPKIT_INLINE Bfloat16Vec round_two(Vec first, Vec second) {
  return Bfloat16Vec(_mm512_cvtne2ps_pbh(second, first));
}

// VDPBF16PS is a fused multiply-add of pairs, so the tile is that of floats.
struct Bfloat16Pairs : Floats {
  // Its latency is 6 cycles, in each of which Zen 5 starts two.
  static constexpr int kFewSums = 8;

  // As an integer, because the bits may be those of a subnormal float.
  EPKIT_INLINE static Vec load_a(const float* a) {
    int32_t pair;
    __builtin_memcpy(&pair, a, sizeof pair);
    return from_bits(pair + IntVec{});
  }

  EPKIT_INLINE static void add(Vec& sum, Vec a, Vec b) {
    sum = _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
    asm("" : "+v"(sum));  // Keeps the sum in its own register.
  }
};

using Bfloat16Terms = ByRows<Bfloat16Pairs>;

constexpr auto kGemmRow = row_by_panels<Bfloat16Pairs>;

#endif

}  // namespace
}  // namespace epkit::simd
