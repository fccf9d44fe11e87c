// The rows of an image that a window covers, for filters that work along whole rows.
#pragma once

#include "kernels/primitives/window.h"

namespace epkit {

// For a window of one or two axes. With one, each image is a single row.
class WindowLines {
 public:
  // Where the windows of one row of the output lie.
  struct Place {
    int64_t image, top;
  };

  explicit WindowLines(const Window& window) : width_(window.input.back()) {
    if (window.rank() == 2) {
      count = window.kernel[0];
      height_ = window.input[0];
      output_height_ = window.output[0];
      stride_ = window.strides[0];
      dilation_ = window.dilations[0];
      padding_ = window.pads_before[0];
    }
  }

  // The output's rows are numbered across the batch.
  Place place(int64_t row) const {
    return {row / output_height_, row % output_height_ * stride_ - padding_};
  }

  // The pixel of the batch with which a line's row begins, or -1 if the line is padding.
  int64_t first_pixel(const Place& place, int64_t line) const {
    const int64_t row = place.top + line * dilation_;
    return 0 <= row && row < height_ ? (place.image * height_ + row) * width_ : -1;
  }

  int64_t count = 1;

 private:
  int64_t width_, height_ = 1, output_height_ = 1;
  int64_t stride_ = 1, dilation_ = 1, padding_ = 0;
};

}  // namespace epkit
