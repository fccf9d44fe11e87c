// Convolution as a product of patches and weights. Patches are gathered a cache block at a time.
#include "kernels/convolution/filter.h"

namespace epkit {
namespace {

// With fewer channels, reading a row's short segments in place is slower than copying them.
constexpr int64_t kMinChannelsInPlace = 16;
// A plane, and a group's weights, which every row of pixels reads again, must stay in the cache.
constexpr int64_t kMaxPlaneFloats = 256 << 10;
constexpr int64_t kMaxPlaneWeights = 16 << 10;

class PatchRows final : public RowSource {
 public:
  PatchRows(const Patches<float>& patches, int64_t first)
      : patches_(patches), first_(first), gathers_(!patches.window.is_pointwise()) {}

  Block fetch(Worker& worker, int64_t row, int64_t rows, int64_t k, int64_t depth) const override {
    row += first_;
    if (!gathers_) {
      return {patches_.x + row * patches_.pixel_stride + k, patches_.pixel_stride};
    }
    if (std::optional<Block> block = in_place(row, rows, k)) {
      return std::move(*block);
    }
    Block block = Block::allocate(worker, rows, depth);
    patches_.gather(row, rows, k, depth, block.copy.data(), block.stride);
    return block;
  }

  bool gathers() const override { return gathers_; }

 private:
  // Along a single axis and clear of the padding, patches are evenly spaced, and so are their taps.
  std::optional<Block> in_place(int64_t row, int64_t rows, int64_t k) const {
    const Window& window = patches_.window;
    const int64_t channels = patches_.channels;
    if (window.rank() != 1 || channels < kMinChannelsInPlace) {
      return std::nullopt;
    }
    const int64_t position = row % window.output[0];
    const int64_t first = position * window.strides[0] - window.pads_before[0];
    const int64_t last =
        first + (rows - 1) * window.strides[0] + (window.kernel[0] - 1) * window.dilations[0];
    if (first < 0 || last >= window.input[0] || position + rows > window.output[0]) {
      return std::nullopt;
    }
    const int64_t pixel = row / window.output[0] * window.input[0] + first;
    const int64_t tap_stride = window.dilations[0] * patches_.pixel_stride;
    return Block{
        patches_.x + pixel * patches_.pixel_stride + k / channels * tap_stride + k % channels,
        window.strides[0] * patches_.pixel_stride,
        {channels - k % channels, channels, tap_stride - channels}};
  }

  Patches<float> patches_;
  int64_t first_;
  bool gathers_;
};

// One group's channels of one image, copied into a dense, padded buffer. Each line of a patch is
// then contiguous, so the patches of a row of pixels can be read in place. For narrow groups,
// gathering the patches would take longer than the product.
class Plane final : public RowSource {
 public:
  static bool suits(const Window& window, int64_t channels) {
    return window.rank() == 2 && window.kernel[1] > 1 && window.dilations[1] == 1 &&
           1.0 * padded(window, 0) * padded(window, 1) * channels <= kMaxPlaneFloats;
  }

  Plane(Worker& worker, const Patches<float>& image)
      : window_(image.window),
        channels_(image.channels),
        line_(padded(window_, 1) * channels_),
        pixels_(worker.scratch<float>(padded(window_, 0) * line_)) {
    std::ranges::fill(pixels_.span(), 0.0f);
    float* const inside =
        pixels_.data() + window_.pads_before[0] * line_ + window_.pads_before[1] * channels_;
    const int64_t width = window_.input[1];
    for (int64_t row = 0; row < window_.input[0]; ++row) {
      simd::table().copy_rows(image.x + row * width * image.pixel_stride, image.pixel_stride,
                              inside + row * line_, channels_, width, channels_);
    }
  }

  void go_to_row(int64_t row) { top_ = row * window_.strides[0]; }

  Block fetch(Worker&, int64_t pixel, int64_t, int64_t k, int64_t) const override {
    const int64_t piece = window_.kernel[1] * channels_;
    const int64_t step = window_.strides[1] * channels_;
    const int64_t line = top_ + k / piece * window_.dilations[0];
    return {pixels_.data() + line * line_ + pixel * step + k % piece,
            step,
            {piece - k % piece, piece, window_.dilations[0] * line_ - piece}};
  }

  bool gathers() const override { return false; }

 private:
  static int64_t padded(const Window& window, int axis) {
    return window.pads_before[axis] + window.input[axis] + window.pads_after[axis];
  }

  const Window& window_;
  int64_t channels_, line_;
  Scratch<float> pixels_;
  int64_t top_ = 0;
};

// A batch of images, in floats or in words of bfloat16, and the product that takes such rows.
struct Image {
  const float* x;
  int64_t channels, pixel_stride;  // The channels of one group.
  decltype(&gemm) multiply;

  Patches<float> patches(const Window& window, int64_t group, int64_t first_pixel = 0) const {
    return {window, x + first_pixel * pixel_stride + group * channels, channels, pixel_stride, 0};
  }
};

class GemmFilter final : public Filter {
 public:
  GemmFilter(const FilterShape& shape, const float* weights, const float* scale,
             Precision precision)
      : shape_(shape) {
    const int64_t taps = shape.kernel.count();
    const int64_t depth = taps * shape.group_inputs;
    packing::replaces(weights);
    // Each output's weights go from [input, tap] to the order of a patch, [tap, input].
    const HeapArray<float> reordered(taps > 1 ? shape.group_outputs * depth : 0);
    for (int64_t group = 0; group < shape.groups; ++group) {
      const int64_t first = group * shape.group_outputs;
      const float* source = weights + first * depth;
      if (taps > 1 && !packing::replaying()) {
        for (int64_t at = 0; at < shape.group_outputs * depth; at += depth) {
          simd::table().transpose(source + at, taps, reordered.data() + at, shape.group_inputs,
                                  shape.group_inputs, taps);
        }
        source = reordered.data();
      }
      groups_.emplace_back(Matrix<float>{source, depth, shape.group_outputs, 1, depth},
                           scale ? scale + first : nullptr, precision);
    }
  }

  void convolve(Run& run, const Convolution& c) const override {
    // Patches overlap, so an image is rounded before they are gathered, if its words allow that.
    const simd::Bfloat16Table* const loops = groups_[0].bfloat16();
    if (!loops || shape_.kernel.count() == 1 || shape_.group_inputs % loops->group != 0) {
      return convolve_image(run, c, image_of(c));
    }
    const int64_t pixels = c.batch * c.window.input.count(), channels = shape_.inputs();
    const Scratch<float> words = run.scratch<float>(pixels * channels / 2);
    run.parallel_ranges(pixels, channels / 2.0, [&](int64_t begin, int64_t end) {
      loops->round_rows(c.x + begin * channels, 0, &words[begin * channels / 2], 0, 1,
                        (end - begin) * channels);
    });
    convolve_image(run, c, {words.data(), shape_.group_inputs / 2, channels / 2, gemm_of_words});
  }

  void convolve_part(Worker& worker, const Convolution& c, int64_t first,
                     int64_t count) const override {
    for (int64_t group = 0; group < shape_.groups; ++group) {
      const PatchRows rows(image_of(c).patches(c.window, group), first);
      gemm(worker, rows, count, groups_[group], output_of(c, group));
    }
  }

 private:
  Image image_of(const Convolution& c) const {
    return {c.x, shape_.group_inputs, shape_.inputs(), gemm};
  }

  void convolve_image(Run& run, const Convolution& c, const Image& image) const {
    const auto convolve_group = [&](int64_t group, Worker& worker) {
      const PatchRows rows(image.patches(c.window, group), 0);
      image.multiply(worker, rows, c.pixels(), groups_[group], output_of(c, group));
    };
    if (shape_.groups < 2 * run.threads()) {
      for (int64_t group = 0; group < shape_.groups; ++group) {
        convolve_group(group, run);
      }
      return;
    }
    const int threads = run.threads_for(1.0 * c.pixels() * shape_.inputs() * shape_.kernel.count());
    const int64_t weights = groups_[0].words() * groups_[0].columns();
    if (0 < weights && weights <= kMaxPlaneWeights && Plane::suits(c.window, image.channels)) {
      return convolve_planes(run, threads, c, image);
    }
    run.parallel(shape_.groups, threads, convolve_group);
  }

  void convolve_planes(Run& run, int threads, const Convolution& c, const Image& image) const {
    const int64_t height = c.window.output[0];
    const int64_t width = c.window.output[1];
    run.parallel(c.batch * shape_.groups, threads, [&](int64_t task, Worker& worker) {
      const int64_t item = task / shape_.groups;
      const int64_t group = task % shape_.groups;
      Plane plane(worker, image.patches(c.window, group, item * c.window.input.count()));
      for (int64_t row = 0; row < height; ++row) {
        plane.go_to_row(row);
        const GemmOutput out = output_of(c, group).at((item * height + row) * width, 0);
        image.multiply(worker, plane, width, groups_[group], out);
      }
    });
  }

  GemmOutput output_of(const Convolution& c, int64_t group) const {
    return c.out.at(0, group * shape_.group_outputs);
  }

  FilterShape shape_;
  std::vector<PackedWeights> groups_;
};

}  // namespace

std::unique_ptr<Filter> make_gemm_filter(const FilterShape& shape, const float* weights,
                                         const float* scale, Precision precision) {
  return std::make_unique<GemmFilter>(shape, weights, scale, precision);
}

}  // namespace epkit
