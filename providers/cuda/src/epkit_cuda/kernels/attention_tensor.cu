// Attention in float16 or bfloat16 on tensor cores, built from CUTLASS's warp-level operations.
//
// A block takes 64 queries, 16 to a warp, and goes through the keys 64 at a time. Scores, weights
// and sums stay in registers. Values are loaded while the keys are in use, and keys while the
// values are. Needs ELEMENT and DEPTH, a multiple of 16.

#include <cutlass/arch/memory_sm75.h>
#include <cutlass/arch/memory_sm80.h>
#include <cutlass/arch/mma.h>
#include <cutlass/layout/matrix.h>
#include <cutlass/numeric_types.h>

#include "attention.cuh"

using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

using T = ELEMENT;
using Half = cutlass::platform::conditional_t<kSame<T, f16>, cutlass::half_t, cutlass::bfloat16_t>;

constexpr int kTokens = 64;
constexpr int kThreads = 128;
using Block = QueryBlock<T, kTokens>;

// The padding avoids bank conflicts in shared memory.
using Tile = T[kTokens][DEPTH + 8];

using Mma = cutlass::arch::Mma<cutlass::gemm::GemmShape<16, 8, 16>, kWarpSize, Half, RowMajor, Half,
                               ColumnMajor, float, RowMajor, cutlass::arch::OpMultiplyAdd>;

// A lane's share of 16 x 16 halves.
using Halves = cutlass::Array<unsigned, 4>;

// A lane's share of 16 x 8 sums. Element i is in row lane / 4 + 8 * (i / 2), and in column
// 2 * (lane % 4) + i % 2.
using Sums = Mma::FragmentC;

// Adds a product of 16 x 16 matrices to two neighbouring blocks of sums.
__device__ void multiply(const Halves& left, const Halves& right, Sums* sums) {
  const auto& rows = reinterpret_cast<const Mma::FragmentA&>(left);
  const auto* columns = reinterpret_cast<const Mma::FragmentB*>(&right);
  Mma()(sums[0], rows, columns[0], sums[0]);
  Mma()(sums[1], rows, columns[1], sums[1]);
}

template <typename Layout>
__device__ Halves load_halves(const T* own_row) {
  Halves halves;
  cutlass::arch::ldsm<Layout, 4>(halves, own_row);
  return halves;
}

__device__ unsigned pair(f32 low, f32 high) {
  unsigned both;
  if constexpr (kSame<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  }
  return both;
}

// Starts to copy tokens into a tile, and to fill the rest of it with zeros.
__device__ void fetch(Tile& tile, const T* first, i32 token_stride, i32 tokens, i32 depth) {
  constexpr int kPacksPerRow = DEPTH / kFullPack<T>;
  const int d = threadIdx.x % kPacksPerRow * kFullPack<T>;
#pragma unroll
  for (int pass = 0; pass < kTokens * kPacksPerRow / kThreads; ++pass) {
    const int row = pass * (kThreads / kPacksPerRow) + threadIdx.x / kPacksPerRow;
    cutlass::arch::cp_async_zfill<16, cutlass::arch::CacheOperation::Global>(
        &tile[row][d], first + row * token_stride + d, row < tokens && d < depth);
  }
  cutlass::arch::cp_async_fence();
}

__device__ void await_tile() {
  cutlass::arch::cp_async_wait<0>();
  __syncthreads();
}

// One of the two queries of which a lane has a share: the upper one, or the lower.
struct Query {
  int lower;
  i32 row, begin, end, mask_row;
  f32 largest = -infinity();
  f32 total = 0;

  __device__ Query(const Block& block, int lower) : lower(lower) {
    row = threadIdx.x / kWarpSize * 16 + threadIdx.x % kWarpSize / 4 + 8 * lower;
    begin = block.begin(row);
    end = block.end(row);
    mask_row = block.mask_row(row);
  }

  // Calls `visit` with each element that the lane has of this query's row, and with its column.
  template <int kBlocks, typename Visit>
  __device__ void each(Sums (&blocks)[kBlocks], Visit visit) const {
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      visit(blocks[i / 2][2 * lower + i % 2], i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2);
    }
  }

  // Turns products into weights.
  __device__ void weigh(const Block& block, i32 first_key, Sums (&scores)[kTokens / 8],
                        Sums (&sums)[DEPTH / 8]) {
    each(scores, [&](f32& x, int) { x *= block.problem.scale; });
    if (block.problem.softcap > 0.0f) each(scores, [&](f32& x, int) { x = block.capped(x); });
    if (block.problem.mask) {
      each(scores, [&](f32& x, int column) {
        x = block.masked(x, mask_row, min(first_key + column, block.end_key - 1));
      });
    }
    if (first_key < begin || first_key + kTokens > end) {
      each(scores, [&](f32& x, int column) {
        if (first_key + column < begin || first_key + column >= end) x = -infinity();
      });
    }

    f32 grown = largest;
    each(scores, [&](f32& x, int) { grown = fmaxf(grown, x); });
    grown = max_lanes<4>(grown);
    const f32 origin = softmax_origin(grown);
    const f32 factor = __expf(largest - origin);
    largest = grown;
    total *= factor;
    each(sums, [&](f32& sum, int) { sum *= factor; });
    // Add up the weights after rounding them for the tensor cores, so that they sum to one.
    each(scores, [&](f32& x, int) {
      x = widen(narrow<T>(__expf(x - origin)));
      total += x;
    });
  }

  __device__ void store(const Block& block, const Sums (&sums)[DEPTH / 8]) const {
    const f32 whole = sum_lanes<4>(total);
#pragma unroll
    for (int i = 0; i < DEPTH / 8; ++i) {
      if (row >= block.count || i * 8 >= block.problem.value_depth) break;
      const Pack<f32, 2> own{sums[i][2 * lower], sums[i][2 * lower + 1]};
      block.store(row, i * 8 + threadIdx.x % 4 * 2, own, largest, whole);
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_tensor(const __grid_constant__ Attention<T> problem) {
  __shared__ __align__(16) Tile keys;
  __shared__ __align__(16) Tile values;
  const Block block(problem);
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const i32 end = block.end(block.count - 1);

  const auto fetch_keys = [&](i32 first) {
    fetch(keys, problem.key.token(block.batch, block.key_head, first), problem.key.token_stride,
          end - first, problem.depth);
  };

  // The queries pass through the values' tile, which is not needed yet.
  fetch(values, problem.query.token(block.batch, block.head, block.first),
        problem.query.token_stride, block.count, problem.depth);
  fetch_keys(block.begin(0));
  await_tile();
  Halves queries[DEPTH / 16];
#pragma unroll
  for (int d = 0; d < DEPTH / 16; ++d) {
    queries[d] = load_halves<RowMajor>(&values[warp * 16 + lane % 16][d * 16 + lane / 16 * 8]);
  }

  Query upper(block, 0);
  Query lower(block, 1);
  Sums sums[DEPTH / 8] = {};
  for (i32 first = block.begin(0); first < end; first += kTokens) {
    await_tile();
    fetch(values, problem.value.token(block.batch, block.key_head, first),
          problem.value.token_stride, end - first, problem.value_depth);
    Sums scores[kTokens / 8] = {};
#pragma unroll
    for (int d = 0; d < DEPTH / 16; ++d) {
#pragma unroll
      for (int k = 0; k < kTokens / 16; ++k) {
        const T* own_row = &keys[k * 16 + lane / 16 * 8 + lane % 8][d * 16 + lane / 8 % 2 * 8];
        multiply(queries[d], load_halves<RowMajor>(own_row), &scores[2 * k]);
      }
    }

    await_tile();
    if (first + kTokens < end) fetch_keys(first + kTokens);
    upper.weigh(block, first, scores, sums);
    lower.weigh(block, first, scores, sums);
#pragma unroll
    for (int k = 0; k < kTokens / 16; ++k) {
      Halves weights;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Sums& source = scores[2 * k + i / 2];
        weights[i] = pair(source[i % 2 * 2], source[i % 2 * 2 + 1]);
      }
#pragma unroll
      for (int d = 0; d < DEPTH / 16; ++d) {
        const T* own_row = &values[k * 16 + lane % 16][d * 16 + lane / 16 * 8];
        multiply(weights, load_halves<ColumnMajor>(own_row), &sums[2 * d]);
      }
    }
  }
  upper.store(block, sums);
  lower.store(block, sums);
}
