// The means and variances of groups of channels, in a dense tensor whose channels come last.
//
// A group is scattered over memory. So each channel's moments are first taken over short strips of
// pixels, which neighbouring threads read together. Needs ELEMENT and STRIP, a strip's length.

#include "common.cuh"

struct Images {
  i64 count, pixels, channels, strips;

  __device__ i32 length_of(i32 strip) const { return minimum<i32>(STRIP, pixels - strip * STRIP); }
};

struct alignas(8) Moments {
  f32 mean;
  f32 squares;  // The sum of the squared distances from the mean.
};

// Gives moments with the axes (image, strip, channel).
extern "C" __global__ void strip_moments(const ELEMENT* input, Images images, Moments* moments) {
  const u32 channels = images.channels;
  const u32 strips = images.strips;
  const u32 strip = global_thread() / channels % strips;
  const u32 image = global_thread() / channels / strips;
  if (image >= images.count) return;
  const i32 length = images.length_of(strip);
  input += (image * images.pixels + strip * STRIP) * channels + global_thread() % channels;

  f32 sum = 0;
  for (i32 pixel = 0; pixel < length; ++pixel) {
    sum += widen(input[pixel * channels]);
  }
  Moments own{sum / length, 0};
  for (i32 pixel = 0; pixel < length; ++pixel) {
    const f32 distance = widen(input[pixel * channels]) - own.mean;
    own.squares += distance * distance;
  }
  moments[global_thread()] = own;
}

// A block merges one group of one image, and gives the results to each of the group's channels.
extern "C" __global__ void group_moments(const Moments* moments, Images images, u32 group_size,
                                         f32 epsilon, f32* means, f32* inverse_deviations) {
  const u32 channels = images.channels;
  const u32 first = blockIdx.x * group_size;
  moments += first / channels * images.strips * channels + first % channels;

  const auto average = [&](auto term) {
    f32 sum = 0;
    for (u32 index = threadIdx.x; index < images.strips * group_size; index += blockDim.x) {
      const u32 strip = index / group_size;
      sum += term(moments[strip * channels + index % group_size], images.length_of(strip));
    }
    return sum_across_block(sum) / (images.pixels * group_size);
  };
  const f32 mean = average([](Moments each, i32 length) { return each.mean * length; });
  const f32 variance = average([&](Moments each, i32 length) {
    return each.squares + (each.mean - mean) * (each.mean - mean) * length;
  });
  for (u32 channel = threadIdx.x; channel < group_size; channel += blockDim.x) {
    means[first + channel] = mean;
    inverse_deviations[first + channel] = 1.0f / sqrtf(variance + epsilon);
  }
}
