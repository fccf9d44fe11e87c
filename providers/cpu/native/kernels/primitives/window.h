// The geometry of sliding windows over channels-last tensors, in any number of dimensions.
#pragma once

#include <vector>

#include "runtime/function_ref.h"
#include "runtime/setup.h"

namespace epkit {

// A window laid over one input. Every member has one entry per spatial axis.
struct Window {
  Shape input, kernel, output;
  Shape strides, dilations;
  Shape pads_before, pads_after;

  int rank() const { return input.rank(); }
  // Whether each output pixel reads just the input pixel in the same place.
  bool is_pointwise() const;
  // [batch, output..., channels]
  Shape output_shape(int64_t batch, int64_t channels) const;
};

// An axis shorter than the window, even with its padding, is an error in a convolution. A pool
// gives one output if it is short by less than a stride, and none if by less than two strides.
enum class ShortAxis { kRefused, kAllowed };

// The attributes that convolutions and pools share.
class WindowOptions {
 public:
  explicit WindowOptions(const Setup& setup);

  // Empty if the node does not state it.
  const Shape& kernel_shape() const { return kernel_shape_; }

  // Both take the whole shape of a channels-last input.
  Window slide(const Shape& x, const Shape& kernel,
               ShortAxis short_axis = ShortAxis::kRefused) const;
  // For a transposed convolution: the window of the forward one, whose `output` is x's size.
  Window unslide(const Shape& x, const Shape& kernel, const Shape& output_padding,
                 const Shape& output_size) const;

 private:
  enum class AutoPad { kNotSet, kValid, kSameUpper, kSameLower };

  Window unplaced(const Shape& x, const Shape& kernel) const;
  void split_padding(Window& window, int axis, int64_t total) const;

  AutoPad auto_pad_;
  Shape kernel_shape_, strides_, dilations_;
  std::vector<int64_t> pads_;
  bool ceil_mode_;
};

// A tap that lands inside the input: its number in the kernel, and the pixel it reads.
struct Tap {
  int64_t index;
  int64_t pixel;
};

// Neighbours along the last axis whose windows have the same taps inside the input. From one to the
// next, each tap's pixel advances by the last stride. Pixels are numbered across the whole batch.
struct Stretch {
  int64_t first, count;
  Shape position;  // Of the first, within its image.
  std::vector<Tap> taps;
};

// Covers the output pixels [begin, end).
void for_each_stretch(const Window& window, int64_t begin, int64_t end,
                      FunctionRef<void(const Stretch&)> visit);

// The left-hand side of a convolution as a product: one row per output pixel, holding the
// `channels` of each tap in turn.
template <class T>
struct Patches {
  const Window& window;
  const T* x;        // The first of the channels, in the first pixel of the batch.
  int64_t channels;  // Fewer than `pixel_stride` for one group of several.
  int64_t pixel_stride;
  T padding;

  // Copies rows [row, row + rows) by columns [k, k + depth).
  void gather(int64_t row, int64_t rows, int64_t k, int64_t depth, T* target,
              int64_t target_stride) const;
};

}  // namespace epkit
