// Compiled once for each instruction set that multiplies bfloat16, which EPKIT_ISA names.
#include "simd/bfloat16_table.h"

#include <utility>

#include "simd/bfloat16_terms.h"

namespace epkit::simd {
namespace {

constexpr int kWordsPerGroup = kGroup / 2;

void round_rows(const float* x, int64_t x_stride, float* y, int64_t y_stride, int64_t rows,
                int64_t columns) {
  const int64_t tail = columns % (2 * kLanes), whole = columns - tail;
  const int64_t tail_words = (tail + kGroup - 1) / kGroup * kWordsPerGroup;
  for (int64_t row = 0; row < rows; ++row, x += x_stride, y += y_stride) {
    for (int64_t at = 0; at < whole; at += 2 * kLanes) {
      store(y + at / 2, Vec(round_two(load(x + at), load(x + at + kLanes))));
    }
    if (tail > 0) {
      const Vec second = tail > kLanes ? load(x + whole + kLanes, tail - kLanes) : Vec{};
      store(y + whole / 2, Vec(round_two(load(x + whole, tail), second)), tail_words);
    }
  }
}

// Of a group of rows that follow each other, takes each column's elements together.
template <int First, int... Index>
EPKIT_INLINE Vec by_columns(Bfloat16Vec upper, Bfloat16Vec lower,
                            std::integer_sequence<int, Index...>) {
  return Vec(
      __builtin_shufflevector(upper, lower, (Index % kGroup * kLanes + Index / kGroup + First)...));
}

// `rows` and `lanes` say how much of the group and of the vector is there.
EPKIT_INLINE void pack_vector(const float* x, int64_t stride, int64_t rows, int64_t lanes,
                              float* y) {
  const auto row = [=](int index) EPKIT_INLINE_LAMBDA {
    return index < rows ? load(x + index * stride, lanes) : Vec{};
  };
  constexpr auto kIndices = std::make_integer_sequence<int, 2 * kLanes>();
  const Bfloat16Vec upper = round_two(row(0), row(1));
  const Bfloat16Vec lower = kGroup == 4 ? round_two(row(2), row(3)) : upper;
  store(y, by_columns<0>(upper, lower, kIndices));
  if constexpr (kGroup == 4) {
    store(y + kLanes, by_columns<kLanes / 2>(upper, lower, kIndices));
  }
}

void pack_panel(const float* x, int64_t x_stride, float* panel, int64_t depth, int64_t columns) {
  for (int64_t k = 0; k < depth; k += kGroup) {
    for_each_vector(columns, [&](int64_t at, int64_t lanes) EPKIT_INLINE_LAMBDA {
      pack_vector(x + k * x_stride + at, x_stride, depth - k, lanes, panel);
      panel += kWordsPerGroup * kLanes;
    });
  }
}

}  // namespace

extern constinit const Bfloat16Table EPKIT_TABLE(EPKIT_ISA) = {
    .group = kGroup,
    .round_rows = round_rows,
    .pack_panel = pack_panel,
    .gemm = gemm<Bfloat16Terms>,
    .gemm_row = kGemmRow,
};

}  // namespace epkit::simd
