// Copying matrices, straight or transposed.
#pragma once

#include "simd/vector.h"

namespace epkit::simd {
namespace {

void copy_rows(const float* x, int64_t x_stride, float* y, int64_t y_stride, int64_t rows,
               int64_t columns) {
  for (int64_t row = 0; row < rows; ++row, x += x_stride, y += y_stride) {
    if (columns < kLanes) {
      store(y, load(x, columns), columns);
      continue;
    }
    for (int64_t at = 0; at < columns - kLanes; at += kLanes) {
      store(y + at, load(x + at));
      asm("");  // Keeps the compiler from turning the loop back into memcpy.
    }
    // The last vector overlaps the one before it, since masked stores are slow.
    store(y + columns - kLanes, load(x + columns - kLanes));
  }
}

// Four by four is what every instruction set shuffles within one 128-bit lane.
using Quad = int32_t __attribute__((vector_size(16)));

EPKIT_INLINE void transpose_tile(const float* x, int64_t x_stride, float* y, int64_t y_stride) {
  Quad rows[4];
  EPKIT_UNROLL
  for (int row = 0; row < 4; ++row) {
    __builtin_memcpy(&rows[row], x + row * x_stride, sizeof(Quad));
  }
  EPKIT_UNROLL
  for (int round = 0; round < 2; ++round) {
    const Quad a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    rows[0] = Quad{a[0], c[0], a[1], c[1]};
    rows[1] = Quad{a[2], c[2], a[3], c[3]};
    rows[2] = Quad{b[0], d[0], b[1], d[1]};
    rows[3] = Quad{b[2], d[2], b[3], d[3]};
  }
  EPKIT_UNROLL
  for (int row = 0; row < 4; ++row) {
    __builtin_memcpy(y + row * y_stride, &rows[row], sizeof(Quad));
  }
}

// The planes of a colour image become its pixels. Gives how many columns it has done.
EPKIT_INLINE int64_t interleave_three(const float* x, int64_t x_stride, float* y, int64_t columns) {
  int64_t column = 0;
  for (; column + 4 <= columns; column += 4) {
    Quad r, g, b;
    __builtin_memcpy(&r, x + column, sizeof r);
    __builtin_memcpy(&g, x + x_stride + column, sizeof g);
    __builtin_memcpy(&b, x + 2 * x_stride + column, sizeof b);
    const Quad pixels[] = {
        {r[0], g[0], b[0], r[1]}, {g[1], b[1], r[2], g[2]}, {b[2], r[3], g[3], b[3]}};
    EPKIT_UNROLL
    for (int part = 0; part < 3; ++part) {
      __builtin_memcpy(y + 3 * column + 4 * part, &pixels[part], sizeof(Quad));
    }
  }
  return column;
}

void transpose(const float* x, int64_t x_stride, float* y, int64_t y_stride, int64_t rows,
               int64_t columns) {
  if (rows == 3 && y_stride == 3) {
    const int64_t done = interleave_three(x, x_stride, y, columns);
    x += done;
    y += 3 * done;
    columns -= done;
  }
  // A band of rows fills whole cache lines of the output.
  constexpr int64_t kBand = 16;
  const int64_t tiled_rows = rows / 4 * 4;
  const int64_t tiled_columns = columns / 4 * 4;
  for (int64_t band = 0; band < tiled_rows; band += kBand) {
    for (int64_t column = 0; column < tiled_columns; column += 4) {
      for (int64_t row = band; row < least(band + kBand, tiled_rows); row += 4) {
        transpose_tile(x + row * x_stride + column, x_stride, y + column * y_stride + row,
                       y_stride);
      }
    }
  }
  const auto move = [=](int64_t row, int64_t column) {
    __builtin_memcpy(y + column * y_stride + row, x + row * x_stride + column, sizeof(float));
  };
  for (int64_t column = tiled_columns; column < columns; ++column) {
    for (int64_t row = 0; row < tiled_rows; ++row) {
      move(row, column);
    }
  }
  for (int64_t row = tiled_rows; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      move(row, column);
    }
  }
}

}  // namespace
}  // namespace epkit::simd
