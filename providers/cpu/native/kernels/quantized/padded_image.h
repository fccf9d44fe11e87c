// The input of an integer convolution, laid out so that every window can be read where it lies.
#pragma once

#include <atomic>

#include "kernels/primitives/window.h"
#include "kernels/quantized/integer_gemm.h"

namespace epkit {

struct FormChoice {
  simd::IntegerForm form;
  double cost;  // The time of its products, relative to kWords.
};

// The fastest form for these weights, judging by a sample of `x`. It does not affect the result.
FormChoice choose_form(const IntegerWeights& weights, const Tensor& x, uint8_t zero);

// A channels-last input as uint8 in the elements of `form`, with its padding filled in.
class PaddedImage {
 public:
  enum class Reading {
    kPixels,  // Each segment is all the channels of a pixel, so the input itself may serve.
    kGroups,  // Each is some of them.
    kLines,   // Reads run on into the next pixels, which must follow without a gap.
  };

  PaddedImage(Run& run, const Tensor& x, uint8_t zero, const Window& window, simd::IntegerForm form,
              Reading reading);

  // A row for each output pixel and a segment for each tap, from `channel` on.
  IntegerRows rows(int64_t channel = 0) const {
    return {.data = data_ + channel * element_bytes(form_),
            .count = pixels_,
            .row_offsets = pixel_offsets_.data(),
            .segment_offsets = tap_offsets_.data(),
            .form = form_,
            .outliers = has_outliers_ ? &outliers_ : nullptr};
  }

  // Leaves only every `count`-th segment, which then runs on through those that follow it.
  void merge_taps(int64_t count);

 private:
  void set_offsets(Run& run, const Window& window, const Shape& shape, const Shape& step);
  void fill(Run& run, const Tensor& x, uint8_t zero, const Window& window, int64_t pitch);
  void write_pixels(const uint8_t* source, uint8_t flip, int64_t at, int64_t count);
  void write_padding(uint8_t zero, int64_t at, int64_t bytes);

  simd::IntegerForm form_;
  int64_t pixels_, taps_;
  const uint8_t* data_;
  Scratch<uint8_t> storage_, flags_, high_bits_;
  simd::Outliers outliers_ = {};
  std::atomic<bool> has_outliers_ = false;
  Scratch<int64_t> pixel_offsets_, tap_offsets_;
};

}  // namespace epkit
