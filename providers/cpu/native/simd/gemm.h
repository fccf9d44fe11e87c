// The register-blocked inner loop of every matrix product and convolution.
#pragma once

#include "simd/elementwise.h"

namespace epkit::simd {
namespace {

// A tile's sums fill three quarters of the registers. The rest hold a row of B and an element of A.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;
constexpr int kDepthUnroll = 4;

// The progress of a block's tiles in prefetching the next panel.
struct Prefetcher {
  const char* next;
  int64_t step;  // Per turn of the unrolled loop, so that the panel is spread over the block.
};

template <int Rows, int Vectors>
EPKIT_INLINE void multiply_add(Vec (&sums)[Rows][Vectors], const float* const (&a)[Rows], int64_t k,
                               const float* b) {
  Vec b_row[Vectors];
  EPKIT_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    b_row[v] = load(b + v * kLanes);
  }
  EPKIT_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const Vec a_element = splat(a[row][k]);
    EPKIT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      accumulate(sums[row][v], a_element, b_row[v]);
    }
  }
}

// `Ragged` says that the last vector of each row is only partly there.
template <int Rows, int Vectors, bool Ragged>
EPKIT_INLINE void gemm_tile(const GemmBlock& block, int64_t first_row, Prefetcher& prefetcher) {
  const int64_t stride = block.c_stride;
  float* const c = block.c + first_row * stride;
  const float* const residual = block.residual ? block.residual + first_row * stride : nullptr;
  const int64_t last_lanes = Ragged ? block.columns - (Vectors - 1) * kLanes : kLanes;
  const auto for_each_sum = [&](auto body) EPKIT_INLINE_LAMBDA {
    EPKIT_UNROLL
    for (int row = 0; row < Rows; ++row) {
      EPKIT_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        body(row, v, row * stride + v * kLanes, v == Vectors - 1 ? last_lanes : kLanes);
      }
    }
  };

  Vec sums[Rows][Vectors] = {};
  const float* a[Rows];
  EPKIT_UNROLL
  for (int row = 0; row < Rows; ++row) {
    a[row] = block.a + (first_row + row) * block.a_stride;
    __builtin_prefetch(c + row * stride, 1);
    if (residual) {
      __builtin_prefetch(residual + row * stride);
    }
  }

  // A tile with few sums would stall on FMA latency, so it keeps a second set for every other k.
  constexpr bool kTwoSets = Rows * Vectors <= 4;
  Vec other_sums[Rows][Vectors] = {};

  constexpr int kWidth = Vectors * kLanes;
  const float* b = block.b;
  const char* upcoming = prefetcher.next;
  const int64_t upcoming_step = prefetcher.step;
  int64_t k = 0;
  int64_t piece = block.a_gaps.first;
  for (int64_t left = block.depth; left > 0; piece = block.a_gaps.each, k += block.a_gaps.skip) {
    const int64_t end = k + least(piece, left);
    left -= end - k;
    for (; k + kDepthUnroll <= end; k += kDepthUnroll, b += kDepthUnroll * kWidth) {
      __builtin_prefetch(upcoming, 0, 2);
      upcoming += upcoming_step;
      EPKIT_UNROLL
      for (int turn = 0; turn < kDepthUnroll; ++turn) {
        multiply_add(kTwoSets && turn % 2 ? other_sums : sums, a, k + turn, b + turn * kWidth);
      }
    }
    for (; k < end; ++k, b += kWidth) {
      multiply_add(sums, a, k, b);
    }
  }
  prefetcher.next = upcoming;

  if constexpr (kTwoSets) {
    for_each_sum([&](int row, int v, int64_t, int64_t)
                     EPKIT_INLINE_LAMBDA { sums[row][v] += other_sums[row][v]; });
  }
  if (block.accumulate) {
    for_each_sum([&](int row, int v, int64_t at, int64_t n)
                     EPKIT_INLINE_LAMBDA { sums[row][v] += load(c + at, n); });
  } else if (const float* const bias = block.bias) {
    // Added last, since a sum that began with a large bias would round each small product.
    for_each_sum([&](int row, int v, int64_t, int64_t n)
                     EPKIT_INLINE_LAMBDA { sums[row][v] += load(bias + v * kLanes, n); });
  }
  if (residual) {
    for_each_sum([&](int row, int v, int64_t at, int64_t n)
                     EPKIT_INLINE_LAMBDA { sums[row][v] += load(residual + at, n); });
  }
  if (const Finish finish(block.activation); finish.clips) {
    for_each_sum([&](int row, int v, int64_t, int64_t) EPKIT_INLINE_LAMBDA {
      sums[row][v] = clip(sums[row][v], finish.low, finish.high);
    });
  }
  for_each_sum([&](int row, int v, int64_t at, int64_t n)
                   EPKIT_INLINE_LAMBDA { store(c + at, sums[row][v], n); });
}

// Covers `count` tiles of the same height, and gives the row after them.
template <int Rows, int Vectors, bool Ragged>
[[gnu::noinline]] int64_t gemm_tiles(const GemmBlock& block, int64_t row, int64_t count,
                                     Prefetcher& prefetcher) {
  for (; count > 0; --count, row += Rows) {
    gemm_tile<Rows, Vectors, Ragged>(block, row, prefetcher);
  }
  return row;
}

template <int Vectors, bool Ragged>
void gemm_panel(const GemmBlock& block) {
  // Tiles of one to three rows have too few sums to keep the FMA units busy, so the rows are shared
  // out evenly: 6 + 2 become 4 + 4.
  const int64_t tiles = (block.rows + kTileRows - 1) / kTileRows;
  const int64_t turns = tiles * (block.depth / kDepthUnroll);
  Prefetcher prefetcher{static_cast<const char*>(block.upcoming ? block.upcoming : block.b), 0};
  if (block.upcoming && turns > 0) {
    prefetcher.step =
        least((block.upcoming_bytes + turns - 1) / turns, kFloatsPerLine * sizeof(float));
  }
  const int64_t height = block.rows / tiles;
  const int64_t taller = block.rows % tiles;
  const auto cover = [&](int64_t rows, int64_t row, int64_t count) {
    switch (count > 0 ? rows : 0) {
      case 6:
        return gemm_tiles<6, Vectors, Ragged>(block, row, count, prefetcher);
      case 5:
        return gemm_tiles<5, Vectors, Ragged>(block, row, count, prefetcher);
      case 4:
        return gemm_tiles<4, Vectors, Ragged>(block, row, count, prefetcher);
      case 3:
        return gemm_tiles<3, Vectors, Ragged>(block, row, count, prefetcher);
      case 2:
        return gemm_tiles<2, Vectors, Ragged>(block, row, count, prefetcher);
      case 1:
        return gemm_tiles<1, Vectors, Ragged>(block, row, count, prefetcher);
      default:
        return row;
    }
  };
  cover(height, cover(height + 1, 0, taller), tiles - taller);
}

template <int Vectors>
void gemm_by_width(const GemmBlock& block) {
  if (block.columns == Vectors * kLanes) {
    gemm_panel<Vectors, false>(block);
  } else if (block.columns > (Vectors - 1) * kLanes) {
    gemm_panel<Vectors, true>(block);
  } else if constexpr (Vectors > 1) {
    gemm_by_width<Vectors - 1>(block);
  }
}

void gemm(const GemmBlock& block) {
  if (block.rows <= 0) {
    return;
  }
  gemm_by_width<kTileVectors>(block);
  if (Finish(block.activation).needs_pass) {
    activate_rows(block.activation, block.c, block.c, block.rows, block.columns, block.c_stride);
  }
}

}  // namespace
}  // namespace epkit::simd
