// What the attention kernels share. Neither stores the scores: each keeps a running maximum and a
// running total for the softmax, and rescales what it has summed whenever the maximum grows.

#pragma once

#include "common.cuh"

namespace epkit {

// Each token's vector is contiguous, and starts and ends on a boundary of 16 bytes.
template <typename T>
struct Heads {
  T* data;
  i64 batch_stride;
  i64 head_stride;
  i64 token_stride;

  __device__ T* token(i32 batch, i32 head, i32 index) const {
    return data + batch * batch_stride + head * head_stride + index * token_stride;
  }
};

// Numbered as EmptyRows in _lowering/attend.py.
enum class EmptyRows : i64 { kNan, kZero, kZeroEvenIfNan };

template <typename T>
struct Attention {
  Heads<const T> query, key, value;
  Heads<T> output;
  const void* mask;  // Null, or of T and added to the scores, or of bool and true where visible.
  i64 mask_strides[4];
  i64 mask_is_boolean;
  // Null, or each batch's number of valid keys. The queries are the last of those.
  const i64* lengths;
  i64 heads, heads_per_key_head, queries, keys, depth, value_depth;
  i64 first_position;  // The first query's position among the keys, if `lengths` is null.
  i64 left, right;     // How far from its position a query can see.
  Real scale, softcap;
  EmptyRows empty_rows;
};

// The queries of one block, and what they can see.
template <typename T, int kQueries>
struct QueryBlock {
  const Attention<T>& problem;
  i32 batch, head, key_head, first, count;
  i32 keys;
  i64 position;

  __device__ explicit QueryBlock(const Attention<T>& problem) : problem(problem) {
    const u32 blocks = (problem.queries + kQueries - 1) / kQueries;
    const u32 heads = problem.heads;
    // Later queries have more to do under a causal mask, so they start first.
    first = (blocks - 1 - blockIdx.x % blocks) * kQueries;
    count = min(kQueries, static_cast<i32>(problem.queries) - first);
    head = blockIdx.x / blocks % heads;
    batch = blockIdx.x / blocks / heads;
    key_head = head / static_cast<i32>(problem.heads_per_key_head);
    keys = problem.keys;
    position = problem.first_position + first;
    if (problem.lengths) {
      const i64 length = clamp(problem.lengths[batch], 0, 0x7fffffff);
      keys = minimum<i64>(keys, length);
      position = length - problem.queries + first;
    }
  }

  __device__ static i64 clamp(i64 x, i64 low, i64 high) { return minimum(maximum(x, low), high); }

  // The range of keys that query `row` of the block can see.
  __device__ i32 begin(i32 row) const { return clamp(position + row - problem.left, 0, keys); }
  __device__ i32 end(i32 row) const { return clamp(position + row + problem.right + 1, 0, keys); }

  __device__ i32 mask_row(i32 row) const {
    const i64* strides = problem.mask_strides;
    return batch * strides[0] + head * strides[1] + (first + min(row, count - 1)) * strides[2];
  }

  __device__ f32 capped(f32 score) const {
    return problem.softcap * tanhf(score / problem.softcap);
  }

  __device__ f32 masked(f32 score, i32 mask_row, i32 key) const {
    const i32 offset = mask_row + key * static_cast<i32>(problem.mask_strides[3]);
    if (problem.mask_is_boolean) {
      return static_cast<const bool*>(problem.mask)[offset] ? score : -infinity();
    }
    const f32 bias = widen(static_cast<const T*>(problem.mask)[offset]);
    return bias == -infinity() ? bias : score + bias;
  }

  __device__ T normalized(f32 sum, f32 total) const {
    const bool is_zero = (total == 0.0f && problem.empty_rows != EmptyRows::kNan) ||
                         (total != total && problem.empty_rows == EmptyRows::kZeroEvenIfNan);
    return narrow<T>(is_zero ? 0.0f : sum * (1.0f / total));
  }
};

// What to subtract from scores before exp(). While all are masked, any finite number will do.
__device__ inline f32 softmax_origin(f32 largest) {
  return largest == -infinity() ? 0.0f : largest;
}

}  // namespace epkit
