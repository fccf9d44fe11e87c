// Products of a few vectors with a matrix that is read once from memory, as a cache of keys is.
#pragma once

#include "simd/gemv.h"
#include "simd/table.h"

namespace epkit::simd {
namespace {

// A tile of three vectors by four sums fills three quarters of sixteen registers.
constexpr int kVectorsAtOnce = 3;
constexpr int kSumsPerVector = 4;
constexpr int kBandRows = 8;
constexpr int kRowsAhead = 8;

// In the order of their addresses, or the processor's own prefetcher would not join in.
EPKIT_INLINE void prefetch_rows(const FewVectors& job, int64_t first, int64_t count) {
  for (int64_t row = first + kRowsAhead; row < first + kRowsAhead + count; ++row) {
    for (int64_t at = 0; at < job.columns; at += kFloatsPerLine) {
      __builtin_prefetch(job.matrix + row * job.stride + at);
    }
  }
}

// Calls body<Count>(first) for each tile's share of the vectors.
template <int Count = kVectorsAtOnce, class Body>
EPKIT_INLINE void for_each_share(int64_t first, int64_t end, Body body) {
  for (; first + Count <= end; first += Count) {
    body.template operator()<Count>(first);
  }
  if constexpr (Count > 1) {
    for_each_share<Count - 1>(first, end, body);
  }
}

template <int Distance>
EPKIT_INLINE Vec swap_lanes(Vec x) {
  Vec swapped{};
  EPKIT_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    swapped[lane] = x[(lane ^ Distance) % kLanes];
  }
  return swapped;
}

// Adds lanes that are `Distance` apart. The lower of each two gets the sum for `a`, the upper `b`.
template <int Distance>
EPKIT_INLINE Vec add_pairs(Vec a, Vec b) {
  const IntVec upper = (lane_numbers() & Distance) != 0;
  return (upper ? b : a) + swap_lanes<Distance>(upper ? a : b);
}

// The sum of each vector's lanes, in the first four lanes.
EPKIT_INLINE Vec four_sums(Vec a, Vec b, Vec c, Vec d) {
  Vec sums = add_pairs<2>(add_pairs<1>(a, b), add_pairs<1>(c, d));
  if constexpr (kLanes > 4) {
    sums += swap_lanes<4>(sums);
  }
  if constexpr (kLanes > 8) {
    sums += swap_lanes<8>(sums);
  }
  return sums;
}

template <int Count>
EPKIT_INLINE void dot_four_rows(const FewVectors& job, int64_t first, int64_t row) {
  const float* const x = job.x + first * job.x_stride;
  const float* const matrix = job.matrix + row * job.stride;
  // A partial vector comes first, which leaves the loop free of masks and needs no zeroing.
  int64_t at = (job.columns - 1) % kLanes + 1;
  Vec sums[Count][kSumsPerVector];
  EPKIT_UNROLL
  for (int r = 0; r < kSumsPerVector; ++r) {
    const Vec elements = load(matrix + r * job.stride, at);
    EPKIT_UNROLL
    for (int i = 0; i < Count; ++i) {
      sums[i][r] = load(x + i * job.x_stride, at) * elements;
    }
  }
  for (; at < job.columns; at += kLanes) {
    Vec factors[Count];
    EPKIT_UNROLL
    for (int i = 0; i < Count; ++i) {
      factors[i] = load(x + i * job.x_stride + at);
    }
    EPKIT_UNROLL
    for (int r = 0; r < kSumsPerVector; ++r) {
      const Vec elements = load(matrix + r * job.stride + at);
      EPKIT_UNROLL
      for (int i = 0; i < Count; ++i) {
        sums[i][r] += factors[i] * elements;
      }
    }
  }
  EPKIT_UNROLL
  for (int i = 0; i < Count; ++i) {
    const Vec four = four_sums(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
    __builtin_memcpy(job.y + (first + i) * job.y_stride + row, &four, 4 * sizeof(float));
  }
}

void matrix_times_vectors(const FewVectors& given) {
  const FewVectors job = given;  // A copy, which the stores cannot alias.
  int64_t row = 0;
  for (; row + kSumsPerVector <= job.rows; row += kSumsPerVector) {
    // A single vector reads dense rows in order, which the processor follows better by itself.
    if (job.count > 1 || job.stride != job.columns) {
      prefetch_rows(job, row, kSumsPerVector);
    }
    for_each_share(0, job.count, [&]<int Count>(int64_t first) EPKIT_INLINE_LAMBDA {
      dot_four_rows<Count>(job, first, row);
    });
  }
  for (int64_t i = 0; i < job.count && row < job.rows; ++i) {
    matrix_times_vector(job.matrix + row * job.stride, job.stride, job.rows - row, job.columns,
                        job.x + i * job.x_stride, job.y + i * job.y_stride + row);
  }
}

// Adds rows [row, end) to `Width` vectors of columns, of which each has `lanes`.
template <int Count, int Width>
EPKIT_INLINE void add_weighted_rows(const FewVectors& job, int64_t first, int64_t row, int64_t end,
                                    int64_t column, int64_t lanes) {
  const float* const x = job.x + first * job.x_stride;
  float* const y = job.y + first * job.y_stride + column;
  Vec sums[Count][Width];
  EPKIT_UNROLL
  for (int i = 0; i < Count; ++i) {
    EPKIT_UNROLL
    for (int v = 0; v < Width; ++v) {
      sums[i][v] = load(y + i * job.y_stride + v * kLanes, lanes);
    }
  }
  for (; row < end; ++row) {
    const float* const elements = job.matrix + row * job.stride + column;
    Vec factors[Count];
    EPKIT_UNROLL
    for (int i = 0; i < Count; ++i) {
      factors[i] = splat(x[i * job.x_stride + row]);
    }
    EPKIT_UNROLL
    for (int v = 0; v < Width; ++v) {
      const Vec vector = load(elements + v * kLanes, lanes);
      EPKIT_UNROLL
      for (int i = 0; i < Count; ++i) {
        accumulate(sums[i][v], factors[i], vector);
      }
    }
  }
  EPKIT_UNROLL
  for (int i = 0; i < Count; ++i) {
    EPKIT_UNROLL
    for (int v = 0; v < Width; ++v) {
      store(y + i * job.y_stride + v * kLanes, sums[i][v], lanes);
    }
  }
}

// A band of rows stays in the first-level cache for all the columns and vectors.
void vectors_times_matrix(const FewVectors& given) {
  constexpr int kWide = kSumsPerVector * kLanes;
  const FewVectors job = given;
  for (int64_t i = 0; i < job.count; ++i) {
    __builtin_memset(job.y + i * job.y_stride, 0, job.columns * sizeof(float));
  }
  for (int64_t row = 0; row < job.rows; row += kBandRows) {
    const int64_t end = least(row + kBandRows, job.rows);
    prefetch_rows(job, row, kBandRows);
    for_each_share(0, job.count, [&]<int Count>(int64_t first) EPKIT_INLINE_LAMBDA {
      int64_t column = 0;
      for (; column + kWide <= job.columns; column += kWide) {
        add_weighted_rows<Count, kSumsPerVector>(job, first, row, end, column, kLanes);
      }
      for (; column < job.columns; column += kLanes) {
        add_weighted_rows<Count, 1>(job, first, row, end, column, job.columns - column);
      }
    });
  }
}

}  // namespace
}  // namespace epkit::simd
