// What the attention kernels share. Neither stores the scores: each keeps a running maximum and a
// running total for the softmax, and rescales what it has summed whenever the maximum grows.
//
// When there are too few queries to fill the GPU, blocks also take slices of the keys, and
// attention_merge.cu finishes their work.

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

// All that attention_merge.cu needs, none of which changes as the keys grow in number.
template <typename T>
struct Results {
  Heads<T> output;
  i64 heads, queries, value_depth;
  EmptyRows empty_rows;
  i64 slices;
  f32* partials;  // Null if there is one slice.

  // A slice's sums for one of all the queries. After them come its largest score and its total.
  __device__ f32* partial(i32 query, i32 slice) const {
    return partials + (query * slices + slice) * (value_depth + 2);
  }

  __device__ T normalized(f32 sum, f32 total) const {
    const bool is_zero = (total == 0.0f && empty_rows != EmptyRows::kNan) ||
                         (total != total && empty_rows == EmptyRows::kZeroEvenIfNan);
    return narrow<T>(is_zero ? 0.0f : sum * (1.0f / total));
  }
};

template <typename T>
struct Attention : Results<T> {
  Heads<const T> query, key, value;
  const void* mask;  // Null, or of T and added to the scores, or of bool and true where visible.
  i64 mask_strides[4];
  i64 mask_is_boolean;
  // Null, or each batch's number of valid keys. The queries are the last of those.
  const i64* lengths;
  i64 heads_per_key_head, keys, depth;
  i64 first_position;  // The first query's position among the keys, if `lengths` is null.
  i64 left, right;     // How far from its position a query can see.
  Real scale, softcap;
};

// The queries of one block, and what they can see.
template <typename T, int kQueries>
struct QueryBlock {
  const Attention<T>& problem;
  i32 batch, head, key_head, first, count, slice;
  i32 first_key, end_key;
  i64 position;

  __device__ explicit QueryBlock(const Attention<T>& problem) : problem(problem) {
    const u32 blocks = (problem.queries + kQueries - 1) / kQueries;
    const u32 heads = problem.heads;
    const u32 slices = problem.slices;
    const u32 index = blockIdx.x / slices;
    slice = blockIdx.x % slices;
    // Later queries have more to do under a causal mask, so they start first.
    first = (blocks - 1 - index % blocks) * kQueries;
    count = min(kQueries, static_cast<i32>(problem.queries) - first);
    head = index / blocks % heads;
    batch = index / blocks / heads;
    key_head = head / static_cast<i32>(problem.heads_per_key_head);
    first_key = 0;
    end_key = problem.keys;
    position = problem.first_position + first;
    if (problem.lengths) {
      const i64 length = clamp(problem.lengths[batch], 0, 0x7fffffff);
      end_key = minimum<i64>(end_key, length);
      position = length - problem.queries + first;
    }
    // Only the keys in sight are shared out, so a cache that is mostly empty leaves no slice idle.
    const Span own = share_of(end(count - 1) - begin(0), slice, slices);
    first_key = begin(0) + own.first;
    end_key = first_key + own.count;
  }

  __device__ static i64 clamp(i64 x, i64 low, i64 high) { return minimum(maximum(x, low), high); }

  // The range of keys that query `row` of the block can see.
  __device__ i32 begin(i32 row) const {
    return clamp(position + row - problem.left, first_key, end_key);
  }
  __device__ i32 end(i32 row) const {
    return clamp(position + row + problem.right + 1, first_key, end_key);
  }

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

  // Stores a query's sums for kCount components from `d` on.
  template <int kCount>
  __device__ void store(i32 row, i32 d, Pack<f32, kCount> sums, f32 largest, f32 total) const {
    if (problem.partials) {
      f32* partial =
          problem.partial((batch * problem.heads + head) * problem.queries + first + row, slice);
      store_pack(partial + d, sums);
      if (d == 0) store_pack(partial + problem.value_depth, Pack<f32, 2>{largest, total});
      return;
    }
    Pack<T, kCount> results;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      results[i] = problem.normalized(sums[i], total);
    }
    store_pack(problem.output.token(batch, head, first + row) + d, results);
  }
};

// What to subtract from scores before exp(). While all are masked, any finite number will do.
__device__ inline f32 softmax_origin(f32 largest) {
  return largest == -infinity() ? 0.0f : largest;
}

// One component of a query's result, over some of the keys. The weights are exp(score - largest).
struct Softmax {
  f32 sum, largest, total;
};

template <typename Part>
__device__ Softmax merged(int count, Part part) {
  Softmax whole{0, -infinity(), 0};
  for (int index = 0; index < count; ++index) {
    whole.largest = fmaxf(whole.largest, part(index).largest);
  }
  for (int index = 0; index < count; ++index) {
    const Softmax each = part(index);
    const f32 factor = expf(each.largest - softmax_origin(whole.largest));
    whole.sum += factor * each.sum;
    whole.total += factor * each.total;
  }
  return whole;
}

}  // namespace epkit
