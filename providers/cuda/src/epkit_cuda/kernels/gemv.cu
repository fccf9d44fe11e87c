// Products with at most ROWS rows, as in decoding. Each warp reads one column's weights, once.
//
// Needs ELEMENT and ROWS.

#include "epilogue.cuh"
#include "low_bit.cuh"
#include "matrices.cuh"

using T = ELEMENT;

template <int kCount>
__device__ void accumulate(f32 (&sums)[ROWS], const f32 (&weights)[kCount], const T* first_row,
                           i32 row_stride, i32 rows) {
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    if (row >= rows) break;
    const auto inputs = load_pack<kCount>(first_row + row * row_stride);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums[row] += widen(inputs[i]) * weights[i];
    }
  }
}

// Lane r stores row r.
__device__ void finish(const f32 (&sums)[ROWS], i32 first_row, i32 rows, i32 column, i32 columns,
                       const Epilogue<T>& epilogue) {
  const int lane = threadIdx.x % kWarpSize;
  f32 own = 0;
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    const f32 total = sum_lanes(sums[row]);
    if (row == lane) own = total;
  }
  if (lane < rows) epilogue.finish<1>(&own, (first_row + lane) * columns + column, column);
}

__device__ u32 global_warp() {
  return blockIdx.x * (blockDim.x / kWarpSize) + threadIdx.x / kWarpSize;
}

extern "C" __global__ void gemv(Matrices<const T> left, Matrices<const T> right, i32 batches,
                                i32 rows, i32 columns, i32 depth, Epilogue<T> epilogue) {
  constexpr int kCount = kFullPack<T>;
  const i32 batch = global_warp() / columns;
  const i32 column = global_warp() % columns;
  if (batch >= batches) return;

  f32 sums[ROWS] = {};
  for (i32 k = threadIdx.x % kWarpSize * kCount; k < depth; k += kWarpSize * kCount) {
    const auto stored = load_pack<kCount>(right.row(batch, column) + k);
    f32 weights[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      weights[i] = widen(stored[i]);
    }
    accumulate(sums, weights, left.row(batch, 0) + k, left.row_stride, rows);
  }
  finish(sums, batch * rows, rows, column, columns, epilogue);
}

template <int kBits>
__device__ void multiply_codes(Matrices<const T> left, const LowBitWeights<T>& weights, i32 rows,
                               i32 column, i32 depth, f32 (&sums)[ROWS]) {
  constexpr int kCount = 8;
  const u32 lane = threadIdx.x % kWarpSize;
  for (u32 group = lane; group < depth / kCount; group += kWarpSize) {
    const auto codes = weights.load<kCount>(column, group * kCount, kBits);
    f32 decoded[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      decoded[i] = codes.weight(i, kBits);
    }
    accumulate(sums, decoded, left.data + group * kCount, left.row_stride, rows);
  }
}

// `depth` is a multiple of 8.
extern "C" __global__ void gemv_low_bit(Matrices<const T> left, LowBitWeights<T> weights, i32 bits,
                                        i32 rows, i32 columns, i32 depth, Epilogue<T> epilogue) {
  const i32 column = global_warp();
  if (column >= columns) return;
  f32 sums[ROWS] = {};
  if (bits == 2) multiply_codes<2>(left, weights, rows, column, depth, sums);
  if (bits == 4) multiply_codes<4>(left, weights, rows, column, depth, sums);
  if (bits == 8) multiply_codes<8>(left, weights, rows, column, depth, sums);
  finish(sums, 0, rows, column, columns, epilogue);
}
