// Products of a vector with a matrix that is read in place, without packing.
#pragma once

#include "simd/vector.h"

namespace epkit::simd {
namespace {

template <int Rows>
EPKIT_INLINE void dot_rows(const float* matrix, int64_t stride, int64_t columns, const float* x,
                           float* y) {
  Vec sums[Rows] = {};
  for_each_vector(columns, [&](int64_t at, int64_t lanes) {
    const Vec factors = load(x + at, lanes);
    EPKIT_UNROLL
    for (int row = 0; row < Rows; ++row) {
      sums[row] += factors * load(matrix + row * stride + at, lanes);
    }
  });
  EPKIT_UNROLL
  for (int row = 0; row < Rows; ++row) {
    y[row] = sum_of_lanes(sums[row]);
  }
}

void matrix_times_vector(const float* matrix, int64_t stride, int64_t rows, int64_t columns,
                         const float* x, float* y) {
  int64_t row = 0;
  for (; row + 4 <= rows; row += 4) {
    dot_rows<4>(matrix + row * stride, stride, columns, x, y + row);
  }
  for (; row < rows; ++row) {
    dot_rows<1>(matrix + row * stride, stride, columns, x, y + row);
  }
}

template <int Vectors>
EPKIT_INLINE void sum_rows(const float* matrix, int64_t stride, int64_t rows, const float* x,
                           float* y, int64_t lanes) {
  Vec sums[Vectors] = {};
  for (int64_t row = 0; row < rows; ++row) {
    EPKIT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[v] += x[row] * load(matrix + row * stride + v * kLanes, lanes);
    }
  }
  EPKIT_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    store(y + v * kLanes, sums[v], lanes);
  }
}

void vector_times_matrix(const float* matrix, int64_t stride, int64_t rows, int64_t columns,
                         const float* x, float* y) {
  int64_t at = 0;
  for (; at + 8 * kLanes <= columns; at += 8 * kLanes) {
    sum_rows<8>(matrix + at, stride, rows, x, y + at, kLanes);
  }
  for (; at + 4 * kLanes <= columns; at += 4 * kLanes) {
    sum_rows<4>(matrix + at, stride, rows, x, y + at, kLanes);
  }
  for (; at < columns; at += kLanes) {
    sum_rows<1>(matrix + at, stride, rows, x, y + at, columns - at);
  }
}

}  // namespace
}  // namespace epkit::simd
