// Softmax and normalisation of contiguous rows.
//
// The threads along x share a row. They are one warp, or else the whole block.
// Needs ELEMENT and WIDTH, the number of elements that a thread loads at once.

#include "common.cuh"

using T = ELEMENT;

struct Row {
  const T* input;
  T* output;
  i32 length;

  template <typename Visit>
  __device__ void each(Visit visit) const {
    for (i32 at = threadIdx.x * WIDTH; at < length; at += blockDim.x * WIDTH) {
      const auto values = load_pack<WIDTH>(input + at);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        visit(widen(values[i]));
      }
    }
  }

  template <typename Term>
  __device__ f32 sum(Term term) const {
    f32 total = 0;
    each([&](f32 x) { total += term(x); });
    return sum_across_block(total);
  }

  __device__ f32 largest() const {
    f32 best = -infinity();
    each([&](f32 x) { best = fmaxf(best, x); });
    return across_block(best, -infinity(), [](f32 x) { return max_lanes(x); });
  }

  // Stores `function(x) * scale + bias`. Either row may be null.
  template <typename Function>
  __device__ void map(Function function, const T* scale = nullptr, const T* bias = nullptr) const {
    for (i32 at = threadIdx.x * WIDTH; at < length; at += blockDim.x * WIDTH) {
      auto values = load_pack<WIDTH>(input + at);
      const auto scales = scale ? load_pack<WIDTH>(scale + at) : Pack<T, WIDTH>{};
      const auto biases = bias ? load_pack<WIDTH>(bias + at) : Pack<T, WIDTH>{};
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        const f32 factor = scale ? widen(scales[i]) : 1.0f;
        values[i] = narrow<T>(function(widen(values[i])) * factor + widen(biases[i]));
      }
      store_pack(output + at, values);
    }
  }
};

extern "C" __global__ void softmax(const T* input, T* output, u32 rows, i32 length,
                                   i32 logarithmic) {
  const u32 index = blockIdx.x * blockDim.y + threadIdx.y;
  if (index >= rows) return;
  const Row row{input + index * length, output + index * length, length};

  const f32 largest = row.largest();
  if (logarithmic) {
    // Count the largest elements, whose terms are 1, separately: adding tiny terms to 1 would lose
    // them.
    const f32 ones = row.sum([&](f32 x) { return x - largest == 0.0f; });
    const f32 rest = row.sum([&](f32 x) { return x - largest == 0.0f ? 0.0f : expf(x - largest); });
    const f32 logarithm = log1pf(ones - 1.0f + rest);
    row.map([&](f32 x) { return x - largest - logarithm; });
  } else {
    const f32 inverse = 1.0f / row.sum([&](f32 x) { return expf(x - largest); });
    row.map([&](f32 x) { return expf(x - largest) * inverse; });
  }
}

// Layer normalisation if `centered`, else by the root mean square. The last four may be null.
extern "C" __global__ void normalize(const T* input, T* output, u32 rows, i32 length, f32 epsilon,
                                     i32 centered, const T* scale, const T* bias, f32* means,
                                     f32* inverse_deviations) {
  const u32 index = blockIdx.x * blockDim.y + threadIdx.y;
  if (index >= rows) return;
  const Row row{input + index * length, output + index * length, length};

  const f32 mean = centered ? row.sum([](f32 x) { return x; }) / length : 0.0f;
  const f32 variance = row.sum([&](f32 x) { return (x - mean) * (x - mean); }) / length;
  const f32 inverse = 1.0f / sqrtf(variance + epsilon);
  row.map([&](f32 x) { return (x - mean) * inverse; }, scale, bias);
  if (means && threadIdx.x == 0) {
    means[index] = mean;
    inverse_deviations[index] = inverse;
  }
}
