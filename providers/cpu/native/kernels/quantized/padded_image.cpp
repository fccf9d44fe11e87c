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
    const int64_t size = shape[axis], stride = strides[axis];
    for (int64_t index = 1; index < size; ++index) {
      std::transform(&offsets[0], &offsets[done], &offsets[index * done],
                     [=](int64_t offset) { return offset + index * stride; });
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

FormChoice choose_form(const IntegerWeights& weights, const Tensor& x, uint8_t zero) {
  using enum simd::IntegerForm;
  constexpr int64_t kChunk = simd::kInputChunk;
  constexpr int64_t kSamples = 128;
  // kDots is twice as fast as words. It counts as a little faster, so that it wins near a tie.
  const simd::IntegerForm packed = weights.form();
  const FormChoice own = {packed, packed == kDots ? 0.45 : packed == kSmallWeights ? 0.72 : 1};
  if (!weights.suits_small_inputs() || zero != 0 || x.empty() || x.dim(-1) % kChunk != 0) {
    return own;
  }
  uint8_t sample[kSamples * kChunk], low_bits[sizeof sample], high_bits[sizeof sample];
  uint8_t flags[sizeof sample / simd::kInputsPerFlag];
  const int64_t chunks = x.count() / kChunk;
  const int64_t stride = chunks / kSamples | 1;  // Odd, so that every channel is sampled.
  for (int64_t i = 0; i < kSamples; ++i) {
    std::copy_n(x.raw<uint8_t>() + i * stride % chunks * kChunk, kChunk, sample + i * kChunk);
  }
  // An outlier costs about as much as two ordinary steps.
  const auto estimate = [&](simd::IntegerForm form, double without_outliers, int step_depth) {
    const int64_t found = simd::quantized_table().split_outliers(form, sample, flip_of(x), low_bits,
                                                                 {flags, high_bits}, sizeof sample);
    return FormChoice{form, without_outliers * (1 + 2.0 * found * step_depth / sizeof sample)};
  };
  return std::ranges::min({own, estimate(kTinyInputs, 0.62, 16), estimate(kSmallInputs, 0.72, 8)},
                          {}, &FormChoice::cost);
}

PaddedImage::PaddedImage(Run& run, const Tensor& x, uint8_t zero, const Window& window,
                         simd::IntegerForm form, Reading reading)
    : form_(form), pixels_(x.dim(0) * window.output.count()), taps_(window.kernel.count()) {
  const Shape ones = Shape::filled(window.rank(), 1), zeros = Shape::filled(window.rank(), 0);
  if (reading == Reading::kPixels && readable_in_place(x.dim(-1), flip_of(x), form) &&
      window.pads_before == zeros && window.pads_after == zeros) {
    data_ = x.raw<uint8_t>();
    set_offsets(run, window, x.shape(), ones);
    return;
  }
  const Sampling sampling(window);
  const int64_t pixel_bytes = x.dim(-1) * element_bytes(form);
  const int64_t pitch =
      reading == Reading::kLines ? pixel_bytes : cache_friendly_pitch(pixel_bytes);
  Shape shape = sampling.extent;
  shape.insert(0, x.dim(0));
  shape.push_back(pitch);
  storage_ = run.scratch<uint8_t>(shape.count() + kOperandSlack);
  data_ = storage_.data();
  if (form == simd::IntegerForm::kSmallInputs || form == simd::IntegerForm::kTinyInputs) {
    flags_ = run.scratch<uint8_t>(shape.count() / simd::kInputsPerFlag + kOperandSlack);
    high_bits_ = run.scratch<uint8_t>(shape.count());
    outliers_ = {flags_.data(), high_bits_.data()};
  }
  set_offsets(run, window, shape, sampling.step);
  fill(run, x, zero, window, pitch);
}

// For an image of `shape`, in bytes, whose pixels are `step` apart in the padded input.
void PaddedImage::set_offsets(Run& run, const Window& window, const Shape& shape,
                              const Shape& step) {
  Shape pixel_strides = shape.strides();
  Shape tap_strides = pixel_strides.slice(1, window.rank() + 1);
  for (int axis = 0; axis < window.rank(); ++axis) {
    pixel_strides[axis + 1] *= window.strides[axis] / step[axis];
    tap_strides[axis] *= window.dilations[axis];
  }
  pixel_offsets_ = all_offsets(run, window.output_shape(shape[0], 1), pixel_strides);
  tap_offsets_ = all_offsets(run, window.kernel, tap_strides);
}

void PaddedImage::fill(Run& run, const Tensor& x, uint8_t zero, const Window& window,
                       int64_t pitch) {
  const Sampling sampling(window);
  const int64_t channels = x.dim(-1);
  const int64_t width = sampling.extent.back();
  const int64_t step = sampling.step.back();
  const int64_t before = window.pads_before.back();
  const int64_t first = std::min(ceil_div(before, step), width);
  const int64_t last = std::clamp(ceil_div(before + window.input.back(), step), first, width);
  const int64_t together = step == 1 && pitch == channels * element_bytes(form_) ? last - first : 1;
  const uint8_t flip = flip_of(x);
  const int64_t lines = x.dim(0) * sampling.extent.count(0, window.rank() - 1);
  run.parallel_ranges(lines, width * (channels / 2.0), [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      const int64_t target = line * width * pitch;
      const int64_t source = source_of_line(window, sampling, line);
      if (source < 0) {
        write_padding(zero, target, width * pitch);
        continue;
      }
      write_padding(zero, target, first * pitch);
      for (int64_t at = first; at < last; at += together) {
        write_pixels(x.raw<uint8_t>() + (source + at * step - before) * channels, flip,
                     target + at * pitch, together * channels);
      }
      write_padding(zero, target + last * pitch, (width - last) * pitch);
    }
  });
}

void PaddedImage::write_pixels(const uint8_t* source, uint8_t flip, int64_t at, int64_t count) {
  const simd::QuantizedTable& table = simd::quantized_table();
  if (!outliers_.flags) {
    return table.integer_operand(form_, source, flip, &storage_[at], count);
  }
  const simd::Outliers here = {&flags_[at / simd::kInputsPerFlag], &high_bits_[at]};
  if (table.split_outliers(form_, source, flip, &storage_[at], here, count) && !has_outliers_) {
    has_outliers_ = true;
  }
}

void PaddedImage::write_padding(uint8_t zero, int64_t at, int64_t bytes) {
  if (form_ == simd::IntegerForm::kWords) {
    std::fill_n(reinterpret_cast<int16_t*>(&storage_[at]), bytes / 2, zero);
  } else {
    std::fill_n(&storage_[at], bytes, zero);
  }
  if (outliers_.flags) {
    std::fill_n(&flags_[at / simd::kInputsPerFlag], bytes / simd::kInputsPerFlag, 0);
  }
}

void PaddedImage::merge_taps(int64_t count) {
  taps_ /= count;
  for (int64_t tap = 0; tap < taps_; ++tap) {
    tap_offsets_[tap] = tap_offsets_[tap * count];
  }
}

}  // namespace epkit
