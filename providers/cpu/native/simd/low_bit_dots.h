// Products of 4- and 8-bit weights with inputs that are rounded to int8.
#pragma once

#include "simd/dot_products.h"
#include "simd/low_bit.h"
#include "simd/quantize.h"

namespace epkit::simd {
namespace {

#if EPKIT_DOTS || EPKIT_BYTE_FORMS
constexpr int kStepDepth = RoundedStep::kDepth;
constexpr int kStepGroups = kStepDepth / kGroupDepth;

// The low nibbles of a word hold its even depths, and are multiplied first.
EPKIT_INLINE void order_for_nibbles(RoundedStep& step) {
  using Bytes = int8_t __attribute__((vector_size(16)));
  EPKIT_UNROLL
  for (int at = 0; at < kStepDepth; at += sizeof(Bytes)) {
    const Bytes given = load_as<Bytes>(step.inputs + at);
    Bytes ordered{};
    EPKIT_UNROLL
    for (int i = 0; i < 16; ++i) {
      ordered[i] = given[i / 8 * 8 + i % 4 * 2 + i % 8 / 4];
    }
    store_as(step.inputs + at, ordered);
  }
}

// In three loops, since one would wait for each block's long chain of dependent instructions.
void round_row(const float* x, int64_t depth, int64_t block_size, int64_t bits, RoundedStep* steps,
               int64_t stride) {
  // A block's largest magnitude becomes 127. A NaN, which rounding loses, stays in the scale.
  int64_t count = 0;
  for (int64_t block = 0; block < depth; block += block_size) {
    const float scale = largest_magnitude(x + block, least(block_size, depth - block)) / INT8_MAX;
    for (int64_t k = 0; k < block_size; k += kStepDepth) {
      steps[count++ * stride] = {.inputs = {}, .scale = scale, .offset = 0};
    }
  }
  const Rounder rounder({0, -INT8_MAX, INT8_MAX});
  for (int64_t k = 0; k < depth; k += kStepDepth) {
    RoundedStep& step = steps[k / kStepDepth * stride];
    const float scale = step.scale;
    if (scale > 0) {
      rounder.store(reinterpret_cast<uint8_t*>(step.inputs), least(kStepDepth, depth - k),
                    [&](int64_t at, int64_t lanes)
                        EPKIT_INLINE_LAMBDA { return load(x + k + at, lanes) / scale; });
    }
  }
  for (int64_t index = 0; index < count; ++index) {
    RoundedStep& step = steps[index * stride];
    int16_t sum = 0;
    for (const int8_t input : step.inputs) {
      sum += input;
    }
    step.offset = step.scale * (sum << (bits - 1));
    if (bits == 4) {
      order_for_nibbles(step);
    }
  }
}

#if EPKIT_DOTS
using StepSum = IntVec;

EPKIT_INLINE void add_products(StepSum& sum, const int8_t* inputs, IntVec weights, bool first) {
  sum = first ? IntVec{} : sum;
  add_dots(sum, inputs, weights);
}

EPKIT_INLINE IntVec total_of(StepSum sum) {
  return sum;
}
#else
// A step's sixteen products of at most 15 * 127 fit in a 16-bit sum.
using StepSum = WordVec;

EPKIT_INLINE void add_products(StepSum& sum, const int8_t* inputs, IntVec weights, bool first) {
  if (first) {
    sum = dot_bytes(weights, splat_bytes(inputs));
  } else {
    add_in_place(sum, dot_bytes(weights, splat_bytes(inputs)));
  }
}

EPKIT_INLINE IntVec total_of(StepSum sum) {
  return dot_words(IntVec{} + 0x10001, sum);
}
#endif

// One step of a panel, read where it lies. Where whole bytes would overflow the sums, they take two
// passes: one for the low nibbles and one for the high.
template <int Bits, bool UsualZeros>
struct PackedStep {
  static constexpr bool kUsualZeros = UsualZeros;
  static constexpr int kPasses = Bits == 8 && !EPKIT_DOTS ? 2 : 1;
  static constexpr int kWords = kStepDepth * Bits / 32 * kLowBitPanel;

  // For each of a vector of columns, the four weights that meet a group of inputs.
  EPKIT_INLINE IntVec weights(int group, int vector) const {
    const IntVec packed = load_as(words + group * Bits / 8 * kLowBitPanel + vector * kLanes);
#if EPKIT_DOTS
    if constexpr (Bits == 8) {
      return packed ^ in_each_byte(kWeightLift);
    }
#endif
    return packed >> 4 * (Bits == 4 ? group % 2 : pass) & 0x0f0f0f0f;
  }

  EPKIT_INLINE Vec scale(int vector) const {
    const Vec scale = load(panel.scales, block * kLowBitPanel + vector * kLanes);
    return pass == 0 ? scale : 16 * scale;
  }

  // As a multiple of the usual zero point.
  EPKIT_INLINE Vec zero(int vector) const {
    Vec zero = zeros_at<Bits>(panel, block * kLowBitPanel + vector * kLanes);
#if EPKIT_DOTS
    zero -= Bits == 8 ? kWeightLift : 0.0f;
#endif
    return pass == 0 ? zero / splat(1 << (Bits - 1)) : Vec{};
  }

  const LowBitPanel& panel;
  const uint32_t* words;
  int64_t block;
  int pass;
};

// The same, unpacked once for many rows.
template <bool UsualZeros>
class UnpackedStep {
 public:
  static constexpr bool kUsualZeros = UsualZeros;

  template <int Bits>
  EPKIT_INLINE explicit UnpackedStep(const PackedStep<Bits, UsualZeros>& packed) {
    EPKIT_UNROLL
    for (int vector = 0; vector < kLowBitVectors; ++vector) {
      scales_[vector] = packed.scale(vector);
      zeros_[vector] = packed.zero(vector);
      EPKIT_UNROLL
      for (int group = 0; group < kStepGroups; ++group) {
        weights_[group][vector] = packed.weights(group, vector);
      }
    }
  }

  EPKIT_INLINE IntVec weights(int group, int vector) const { return weights_[group][vector]; }
  EPKIT_INLINE Vec scale(int vector) const { return scales_[vector]; }
  EPKIT_INLINE Vec zero(int vector) const { return zeros_[vector]; }

 private:
  IntVec weights_[kStepGroups][kLowBitVectors];
  Vec scales_[kLowBitVectors], zeros_[kLowBitVectors];
};

constexpr int kStepTileRows = 4;

template <int Rows, int Vectors, class Step>
EPKIT_INLINE void add_step_tile(const Step& step, int first, const RoundedStep* a, float* y,
                                int64_t y_stride) {
  StepSum sums[Rows][Vectors];
  EPKIT_UNROLL
  for (int group = 0; group < kStepGroups; ++group) {
    IntVec weights[Vectors];
    EPKIT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      weights[v] = step.weights(group, first + v);
    }
    EPKIT_UNROLL
    for (int row = 0; row < Rows; ++row) {
      EPKIT_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        add_products(sums[row][v], a[row].inputs + group * kGroupDepth, weights[v], group == 0);
      }
    }
  }
  Vec scales[Vectors], zeros[Vectors];
  EPKIT_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    scales[v] = step.scale(first + v);
    zeros[v] = step.zero(first + v);
  }
  EPKIT_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const float input_scale = a[row].scale, usual_offset = a[row].offset;
    EPKIT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Vec offset = Step::kUsualZeros ? splat(usual_offset) : zeros[v] * usual_offset;
      const Vec sum = to_floats(total_of(sums[row][v])) * input_scale - offset;
      float* const target = y + row * y_stride + (first + v) * kLanes;
      store(target, load(target) + sum * scales[v]);
    }
  }
}

// y += a * step
template <int Rows, class Step>
EPKIT_INLINE void add_step(const Step& step, const RoundedStep* a, float* y, int64_t y_stride) {
  // A single row has registers to spare, and needs the whole panel's work to hide latencies.
  constexpr int kVectors = Rows == 1 ? kLowBitVectors : kRegisters / 8;
  _Pragma("GCC unroll 1") for (int first = 0; first < kLowBitVectors; first += kVectors) {
    asm volatile("" ::: "memory");  // Or GCC keeps inputs and weights for later, and spills them.
    add_step_tile<Rows, kVectors>(step, first, a, y, y_stride);
  }
}

// In tiles of `Rows`, and then in one lower tile.
template <int Rows, class Step>
[[gnu::noinline]] void add_step_to_rows(const Step& step, const RoundedStep* a, int64_t rows,
                                        float* y, int64_t y_stride) {
  for (; rows >= Rows; rows -= Rows, a += Rows, y += Rows * y_stride) {
    add_step<Rows>(step, a, y, y_stride);
  }
  if constexpr (Rows > 1) {
    if (rows > 0) {
      add_step_to_rows<Rows - 1>(step, a, rows, y, y_stride);
    }
  }
}

// Calls body(step, its number) for each pass over each step.
template <class Step, class Body>
EPKIT_INLINE void for_each_step(const LowBitPanel panel, Body body) {
  const int64_t count = panel.blocks * panel.block_size / kStepDepth;
  const int block_shift = __builtin_ctzll(panel.block_size / kStepDepth);
  const uint32_t* words = panel.words;
  for (int64_t index = 0; index < count; ++index, words += Step::kWords) {
    prefetch_scales(panel, index >> block_shift);
    EPKIT_UNROLL
    for (int line = 0; line < Step::kWords; line += kFloatsPerLine) {
      __builtin_prefetch(words + line + kWordLookahead);
    }
    for (int pass = 0; pass < Step::kPasses; ++pass) {
      body(Step{panel, words, index >> block_shift, pass}, index);
    }
  }
}

template <class Step, int Rows = 1>
void rounded_gemm_of(const LowBitPanel& panel, const RoundedStep* a, int64_t rows, float* y,
                     int64_t y_stride) {
  if constexpr (Rows > kStepTileRows) {
    for_each_step<Step>(panel, [&](const Step& step, int64_t index) EPKIT_INLINE_LAMBDA {
      add_step_to_rows<kStepTileRows>(UnpackedStep(step), a + index * rows, rows, y, y_stride);
    });
  } else if (rows == Rows) {
    for_each_step<Step>(panel, [&](const Step& step, int64_t index) EPKIT_INLINE_LAMBDA {
      add_step<Rows>(step, a + index * Rows, y, y_stride);
    });
  } else {
    rounded_gemm_of<Step, Rows + 1>(panel, a, rows, y, y_stride);
  }
}

void rounded_gemm(const LowBitPanel& panel, const RoundedStep* a, int64_t rows, float* y,
                  int64_t y_stride) {
  for (int64_t row = 0; row < rows; ++row) {
    EPKIT_UNROLL
    for (int vector = 0; vector < kLowBitVectors; ++vector) {
      store(y + row * y_stride + vector * kLanes, Vec{});
    }
  }
  const auto loop = panel.bits == 8 ? rounded_gemm_of<PackedStep<8, false>>
                    : panel.zeros   ? rounded_gemm_of<PackedStep<4, false>>
                                    : rounded_gemm_of<PackedStep<4, true>>;
  loop(panel, a, rows, y, y_stride);
}
#else
constexpr auto round_row = nullptr;
constexpr auto rounded_gemm = nullptr;
#endif

}  // namespace
}  // namespace epkit::simd
