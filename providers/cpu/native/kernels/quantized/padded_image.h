// The input of an integer convolution, laid out so that every window can be read where it lies.
#pragma once

#include "kernels/primitives/window.h"
#include "kernels/quantized/integer_gemm.h"

namespace epkit {

// A channels-last input as uint8 in the elements of `form`, with its padding filled in.
class PaddedImage {
 public:
  // With `dense`, neighbours along the last axis follow each other without a gap.
  PaddedImage(Run& run, const Tensor& x, uint8_t zero, const Window& window, simd::IntegerForm form,
              bool dense);

  // A row for each output pixel and a segment for each tap, from `channel` on.
  IntegerRows rows(int64_t channel = 0) const {
    return {data_ + channel * element_bytes_, pixels_, pixel_offsets_.data(), tap_offsets_.data()};
  }

  // Leaves only every `count`-th segment, which then runs on through those that follow it.
  void merge_taps(int64_t count);

 private:
  const uint8_t* data_;
  int64_t element_bytes_, pixels_, taps_;
  Scratch<uint8_t> storage_;
  Scratch<int64_t> pixel_offsets_, tap_offsets_;
};

}  // namespace epkit
