// Products with at most ROWS rows, as in decoding. Each warp reads one column's weights, once.
//
// Needs ELEMENT and ROWS.

#include "epilogue.cuh"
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

// Weights of four bits, in blocks that share a scale and a zero point, as MatMulNBits has them.
extern "C" __global__ void gemv_4bit(Matrices<const T> left, const u32* codes, const T* scales,
                                     const u8* zero_points, i32 rows, i32 columns, i32 blocks,
                                     i32 block_size, Epilogue<T> epilogue) {
  constexpr int kCodesPerWord = 8;
  const i32 column = global_warp();
  if (column >= columns) return;

  const i32 words = blocks * block_size / kCodesPerWord;
  const int words_per_block_log2 = __ffs(block_size / kCodesPerWord) - 1;
  f32 sums[ROWS] = {};
  for (i32 word = threadIdx.x % kWarpSize; word < words; word += kWarpSize) {
    const i32 block = word >> words_per_block_log2;
    const f32 scale = widen(scales[column * blocks + block]);
    int zero = 8;
    if (zero_points) {
      zero = zero_points[column * ((blocks + 1) / 2) + block / 2] >> (block % 2 * 4) & 15;
    }
    const u32 packed = codes[column * words + word];
    f32 weights[kCodesPerWord];
#pragma unroll
    for (int i = 0; i < kCodesPerWord; ++i) {
      weights[i] = (static_cast<int>(packed >> (4 * i) & 15) - zero) * scale;
    }
    accumulate(sums, weights, left.data + word * kCodesPerWord, left.row_stride, rows);
  }
  finish(sums, 0, rows, column, columns, epilogue);
}
