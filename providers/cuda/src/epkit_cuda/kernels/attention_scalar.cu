// Attention without tensor cores: for full float32, and for decoding, where there is one query.
//
// A block takes QUERIES queries, and its warps share out the keys. A lane scores one key, and then
// sums a few components of the values. Needs ELEMENT, QUERIES, WARPS and DEPTH, a multiple of 32.

#include "attention.cuh"

using T = ELEMENT;
using Block = QueryBlock<T, QUERIES>;
constexpr int kPack = kFullPack<T>;
constexpr int kComponents = DEPTH / kWarpSize;

struct Shared {
  alignas(kMaxAlignment) f32 queries[QUERIES][DEPTH];
  f32 weights[WARPS][kWarpSize][QUERIES];
  f32 sums[WARPS][QUERIES][DEPTH];
  f32 largest[WARPS][QUERIES];
  f32 totals[WARPS][QUERIES];
};

__device__ void score(const Block& block, const Shared& shared, i32 key, f32 (&scores)[QUERIES]) {
  const Attention<T>& problem = block.problem;
  const T* vector = problem.key.token(block.batch, block.key_head, key);
  for (i32 d = 0; d < problem.depth; d += kPack) {
    const auto components = load_pack<kPack>(vector + d);
#pragma unroll
    for (int row = 0; row < QUERIES; ++row) {
      const auto query = load_pack<kPack>(&shared.queries[row][d]);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        scores[row] += query[i] * widen(components[i]);
      }
    }
  }
#pragma unroll
  for (int row = 0; row < QUERIES; ++row) {
    f32 x = scores[row] * problem.scale;
    if (problem.softcap > 0.0f) x = block.capped(x);
    if (problem.mask) x = block.masked(x, block.mask_row(row), key);
    scores[row] = key >= block.begin(row) && key < block.end(row) ? x : -infinity();
  }
}

__device__ void merge_warps(const Block& block, const Shared& shared) {
  const i32 depth = block.problem.value_depth;
  for (i32 index = threadIdx.x; index < block.count * depth; index += blockDim.x) {
    const i32 row = index / depth;
    const i32 d = index % depth;
    const Softmax whole = merged(WARPS, [&](int warp) {
      return Softmax{shared.sums[warp][row][d], shared.largest[warp][row],
                     shared.totals[warp][row]};
    });
    block.store<1>(row, d, {whole.sum}, whole.largest, whole.total);
  }
}

extern "C" __global__ void __launch_bounds__(WARPS* kWarpSize)
    attention_scalar(const __grid_constant__ Attention<T> problem) {
  __shared__ Shared shared;
  const Block block(problem);
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;

  for (int index = threadIdx.x; index < QUERIES * DEPTH; index += blockDim.x) {
    const int row = index / DEPTH;
    const int d = index % DEPTH;
    const T* query = problem.query.token(block.batch, block.head, block.first + row);
    shared.queries[row][d] = row < block.count && d < problem.depth ? widen(query[d]) : 0.0f;
  }
  __syncthreads();

  f32 sums[QUERIES][kComponents] = {};
  f32 totals[QUERIES] = {};
  f32 largest[QUERIES];
#pragma unroll
  for (int row = 0; row < QUERIES; ++row) {
    largest[row] = -infinity();
  }

  const i32 end = block.end(block.count - 1);
  for (i32 first = block.begin(0) + warp * kWarpSize; first < end; first += WARPS * kWarpSize) {
    const int count = min(kWarpSize, end - first);
    f32 scores[QUERIES] = {};
    if (lane < count) score(block, shared, first + lane, scores);
#pragma unroll
    for (int row = 0; row < QUERIES; ++row) {
      const f32 x = lane < count ? scores[row] : -infinity();
      const f32 grown = fmaxf(largest[row], max_lanes(x));
      const f32 factor = expf(largest[row] - softmax_origin(grown));
      const f32 weight = expf(x - softmax_origin(grown));
      largest[row] = grown;
      totals[row] = totals[row] * factor + weight;
      shared.weights[warp][lane][row] = weight;
#pragma unroll
      for (int i = 0; i < kComponents; ++i) {
        sums[row][i] *= factor;
      }
    }
    __syncwarp();

    for (int key = 0; key < count; ++key) {
      const T* vector = problem.value.token(block.batch, block.key_head, first + key);
#pragma unroll
      for (int i = 0; i < kComponents; ++i) {
        const int d = i * kWarpSize + lane;
        const f32 component = d < problem.value_depth ? widen(vector[d]) : 0.0f;
#pragma unroll
        for (int row = 0; row < QUERIES; ++row) {
          sums[row][i] += shared.weights[warp][key][row] * component;
        }
      }
    }
    __syncwarp();
  }

#pragma unroll
  for (int row = 0; row < QUERIES; ++row) {
    const f32 total = sum_lanes(totals[row]);
    if (lane == 0) {
      shared.largest[warp][row] = largest[row];
      shared.totals[warp][row] = total;
    }
#pragma unroll
    for (int i = 0; i < kComponents; ++i) {
      shared.sums[warp][row][i * kWarpSize + lane] = sums[row][i];
    }
  }
  __syncthreads();
  merge_warps(block, shared);
}
