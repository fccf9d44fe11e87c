// The register-blocked inner loop of every matrix product and convolution.
#pragma once

#include "simd/elementwise.h"
#include "simd/stored.h"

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

// What one lane multiplies.
struct Floats {
  using Element = float;  // Of B.
  // A tile with this few sums would stall on their latency, so it keeps a second set.
  static constexpr int kFewSums = 4;

  EPKIT_INLINE static Vec load_a(const float* a) { return splat(*a); }
  EPKIT_INLINE static Vec load_b(const float* b) { return load(b); }
  EPKIT_INLINE static void add(Vec& sum, Vec a, Vec b) { accumulate(sum, a, b); }
};

template <StoredFormat Format>
struct WidenedFloats : Floats {
  using Element = uint16_t;

  EPKIT_INLINE static Vec load_b(const uint16_t* b) { return load({b, Format}, 0); }
};

// How a tile adds up its terms. Here, each element of A meets a row of B.
template <class Lane>
struct ByRows : Lane {
  // What one `multiply_add` covers of the depth, and what a tile's rows are rounded up to.
  static constexpr int kStep = 1, kRowsAtOnce = 1;

  template <int Rows, int Vectors>
  EPKIT_INLINE static void multiply_add(Vec (&sums)[Rows][Vectors], const float* const (&a)[Rows],
                                        int64_t k, const typename Lane::Element* b) {
    Vec b_row[Vectors];
    EPKIT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      b_row[v] = Lane::load_b(b + v * kLanes);
    }
    EPKIT_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Vec a_element = Lane::load_a(a[row] + k);
      EPKIT_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        Lane::add(sums[row][v], a_element, b_row[v]);
      }
    }
  }

  // Brings finished sums into the order of C.
  EPKIT_INLINE static void arrange(auto&) {}
};

// `Ragged` says that the last vector of each row is only partly there.
template <int Rows, int Vectors, bool Ragged>
EPKIT_INLINE void store_tile(const GemmBlock& block, int64_t first_row, Vec (*sums)[Vectors]) {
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
  if (const float* const scale = block.scale) {
    for_each_sum([&](int row, int v, int64_t, int64_t n)
                     EPKIT_INLINE_LAMBDA { sums[row][v] *= load(scale + v * kLanes, n); });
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

template <class Terms, int Rows, int Vectors, bool Ragged>
EPKIT_INLINE void gemm_tile(const GemmBlock& block, int64_t first_row, Prefetcher& prefetcher) {
  const int64_t stride = block.c_stride;
  float* const c = block.c + first_row * stride;
  const float* const residual = block.residual ? block.residual + first_row * stride : nullptr;

  constexpr int kSumRows = Rows + Rows % Terms::kRowsAtOnce;
  Vec sums[kSumRows][Vectors] = {};
  const float* a[Rows];
  EPKIT_UNROLL
  for (int row = 0; row < Rows; ++row) {
    a[row] = block.a + (first_row + row) * block.a_stride;
    __builtin_prefetch(c + row * stride, 1);
    if (residual) {
      __builtin_prefetch(residual + row * stride);
    }
  }

  constexpr bool kTwoSets = kSumRows * Vectors <= Terms::kFewSums;
  Vec other_sums[kSumRows][Vectors] = {};  // For every other step.

  constexpr int kWidth = Vectors * kLanes;
  constexpr int kStep = Terms::kStep;
  auto* b = static_cast<const typename Terms::Element*>(block.b);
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
      for (int turn = 0; turn < kDepthUnroll; turn += kStep) {
        Terms::multiply_add(kTwoSets && turn / kStep % 2 ? other_sums : sums, a, k + turn,
                            b + turn * kWidth);
      }
    }
    for (; k < end; k += kStep, b += kStep * kWidth) {
      Terms::multiply_add(sums, a, k, b);
    }
  }
  prefetcher.next = upcoming;

  Terms::arrange(sums);
  if constexpr (kTwoSets) {
    Terms::arrange(other_sums);
    EPKIT_UNROLL
    for (int sum = 0; sum < Rows * Vectors; ++sum) {
      sums[sum / Vectors][sum % Vectors] += other_sums[sum / Vectors][sum % Vectors];
    }
  }
  store_tile<Rows, Vectors, Ragged>(block, first_row, sums);
}

// Covers `count` tiles of the same height, and gives the row after them.
template <class Terms, int Rows, int Vectors, bool Ragged>
[[gnu::noinline]] int64_t gemm_tiles(const GemmBlock& block, int64_t row, int64_t count,
                                     Prefetcher& prefetcher) {
  for (; count > 0; --count, row += Rows) {
    gemm_tile<Terms, Rows, Vectors, Ragged>(block, row, prefetcher);
  }
  return row;
}

template <class Terms, int Vectors, bool Ragged>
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
  constexpr int kUnit = Terms::kRowsAtOnce;
  const int64_t units = (block.rows + kUnit - 1) / kUnit;
  const int64_t height = units / tiles * kUnit;
  const int64_t taller = units % tiles;
  const auto cover = [&](int64_t rows, int64_t row, int64_t count) {
    switch (count > 0 ? rows : 0) {
      case 6:
        return gemm_tiles<Terms, 6, Vectors, Ragged>(block, row, count, prefetcher);
      case 5:
        return gemm_tiles<Terms, 5, Vectors, Ragged>(block, row, count, prefetcher);
      case 4:
        return gemm_tiles<Terms, 4, Vectors, Ragged>(block, row, count, prefetcher);
      case 3:
        return gemm_tiles<Terms, 3, Vectors, Ragged>(block, row, count, prefetcher);
      case 2:
        return gemm_tiles<Terms, 2, Vectors, Ragged>(block, row, count, prefetcher);
      case 1:
        return gemm_tiles<Terms, 1, Vectors, Ragged>(block, row, count, prefetcher);
      default:
        return row;
    }
  };
  const int64_t missing = units * kUnit - block.rows;  // From the last tile.
  const int64_t row = cover(height, cover(height + kUnit, 0, taller), tiles - taller - missing);
  cover(height - 1, row, missing);
}

template <class Terms, int Vectors>
void gemm_by_width(const GemmBlock& block) {
  if (block.columns == Vectors * kLanes) {
    gemm_panel<Terms, Vectors, false>(block);
  } else if (block.columns > (Vectors - 1) * kLanes) {
    gemm_panel<Terms, Vectors, true>(block);
  } else if constexpr (Vectors > 1) {
    gemm_by_width<Terms, Vectors - 1>(block);
  }
}

inline void finish_activation(const GemmBlock& block) {
  if (Finish(block.activation).needs_pass) {
    activate_rows(block.activation, block.c, block.c, block.rows, block.columns, block.c_stride);
  }
}

template <class Terms>
void gemm(const GemmBlock& block) {
  if (block.rows > 0) {
    gemm_by_width<Terms, kTileVectors>(block);
    finish_activation(block);
  }
}

inline void gemm_narrow(const GemmBlock& block, StoredFormat format) {
  using enum StoredFormat;
  if (format == kFloat16) {
    gemm_panel<ByRows<WidenedFloats<kFloat16>>, kTileVectors, false>(block);
  } else {
    gemm_panel<ByRows<WidenedFloats<kBfloat16>>, kTileVectors, false>(block);
  }
  finish_activation(block);
}

template <class Lane, int Panels = kPanelsAtOnce>
void row_by_panels(const GemmBlock* blocks, int64_t count) {
  if constexpr (Panels > 1) {
    if (count < Panels) {
      return row_by_panels<Lane, Panels - 1>(blocks, count);
    }
  }
  Vec sums[Panels][kTileVectors] = {};
  const float* const a = blocks->a;
  for (int64_t k = 0; k < blocks->depth; ++k) {
    const Vec a_element = Lane::load_a(a + k);
    EPKIT_UNROLL
    for (int panel = 0; panel < Panels; ++panel) {
      auto* const b = static_cast<const typename Lane::Element*>(blocks[panel].b);
      EPKIT_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        Lane::add(sums[panel][v], a_element, Lane::load_b(b + (k * kTileVectors + v) * kLanes));
      }
    }
  }
  EPKIT_UNROLL
  for (int panel = 0; panel < Panels; ++panel) {
    store_tile<1, kTileVectors, false>(blocks[panel], 0, &sums[panel]);
  }
  for (int panel = 0; panel < Panels; ++panel) {
    finish_activation(blocks[panel]);
  }
}

inline void gemm_row(const GemmBlock* blocks, int64_t count, StoredFormat format) {
  using enum StoredFormat;
  const auto loop = format == kFloat32   ? row_by_panels<Floats>
                    : format == kFloat16 ? row_by_panels<WidenedFloats<kFloat16>>
                                         : row_by_panels<WidenedFloats<kBfloat16>>;
  loop(blocks, count);
}

}  // namespace
}  // namespace epkit::simd
