#include "kernels/quantized/padded_image.h"

#include "kernels/quantized/bytes.h"

namespace epkit {
namespace {

// The offset of every position in `shape`, in row-major order.
Scratch<int64_t> all_offsets(Run& run, const Shape& shape, const Shape& strides) {
  Scratch<int64_t> offsets = run.scratch<int64_t>(shape.count());
  offsets[0] = 0;
  int64_t done = 1;
  for (int axis = shape.rank() - 1; axis >= 0; done *= shape[axis--]) {
    for (int64_t index = 1; index < shape[axis]; ++index) {
      for (int64_t i = 0; i < done; ++i) {
        offsets[index * done + i] = offsets[i] + index * strides[axis];
      }
    }
  }
  return offsets;
}

// Which pixels of the padded input the image holds: along each axis, `extent` of them, `step`
// apart.
struct Sampling {
  explicit Sampling(const Window& window) : extent(window.output), step(window.strides) {
    for (int axis = 0; axis < window.rank(); ++axis) {
      if (window.kernel[axis] > 1) {
        step[axis] = 1;
        extent[axis] = (window.output[axis] - 1) * window.strides[axis] +
                       (window.kernel[axis] - 1) * window.dilations[axis] + 1;
      }
    }
  }

  Shape extent, step;
};

// The first pixel of the input's line that a line of the image comes from, or -1 in the padding.
int64_t source_of_line(const Window& window, const Sampling& sampling, int64_t line) {
  int64_t pixel = 0;
  int64_t stride = window.input.back();
  for (int axis = window.rank() - 2; axis >= 0; --axis) {
    const int64_t at =
        line % sampling.extent[axis] * sampling.step[axis] - window.pads_before[axis];
    if (at < 0 || at >= window.input[axis]) {
      return -1;
    }
    pixel += at * stride;
    stride *= window.input[axis];
    line /= sampling.extent[axis];
  }
  return pixel + line * stride;
}

}  // namespace

PaddedImage::PaddedImage(Run& run, const Tensor& x, uint8_t zero, const Window& window,
                         simd::IntegerForm form, bool dense)
    : element_bytes_(element_bytes(form)),
      pixels_(x.dim(0) * window.output.count()),
      taps_(window.kernel.count()) {
  const Sampling sampling(window);
  const int64_t channels = x.dim(-1);
  const int64_t pixel_bytes = channels * element_bytes_;
  const int64_t pitch = dense ? pixel_bytes : cache_friendly_pitch(pixel_bytes);
  Shape shape = sampling.extent;
  shape.insert(0, x.dim(0));
  shape.push_back(pitch);
  storage_ = run.scratch<uint8_t>(shape.count() + kOperandSlack);
  data_ = storage_.data();

  Shape pixel_strides = shape.strides();
  Shape tap_strides = pixel_strides.slice(1, window.rank() + 1);
  for (int axis = 0; axis < window.rank(); ++axis) {
    pixel_strides[axis + 1] *= window.strides[axis] / sampling.step[axis];
    tap_strides[axis] *= window.dilations[axis];
  }
  pixel_offsets_ = all_offsets(run, window.output_shape(x.dim(0), 1), pixel_strides);
  tap_offsets_ = all_offsets(run, window.kernel, tap_strides);

  const int64_t width = sampling.extent.back();
  const int64_t step = sampling.step.back();
  const int64_t before = window.pads_before.back();
  const int64_t first = std::min(ceil_div(before, step), width);
  const int64_t last = std::clamp(ceil_div(before + window.input.back(), step), first, width);
  const int64_t together = step == 1 && pitch == pixel_bytes ? last - first : 1;
  const uint8_t flip = flip_of(x);
  const auto pad = [&](uint8_t* target, int64_t pixels) {
    if (form == simd::IntegerForm::kWords) {
      std::fill_n(reinterpret_cast<int16_t*>(target), pixels * pitch / 2, zero);
    } else {
      std::fill_n(target, pixels * pitch, zero);
    }
  };
  const int64_t lines = shape.count(0, window.rank());
  run.parallel_ranges(lines, width * (channels / 4.0), [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      uint8_t* const target = storage_.data() + line * width * pitch;
      const int64_t source = source_of_line(window, sampling, line);
      if (source < 0) {
        pad(target, width);
        continue;
      }
      pad(target, first);
      for (int64_t at = first; at < last; at += together) {
        const uint8_t* const pixel = x.raw<uint8_t>() + (source + at * step - before) * channels;
        simd::quantized_table().integer_operand(form, pixel, flip, target + at * pitch,
                                                together * channels);
      }
      pad(target + last * pitch, width - last);
    }
  });
}

void PaddedImage::merge_taps(int64_t count) {
  taps_ /= count;
  for (int64_t tap = 0; tap < taps_; ++tap) {
    tap_offsets_[tap] = tap_offsets_[tap * count];
  }
}

}  // namespace epkit
