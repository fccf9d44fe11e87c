// IntegerConv: behind ConvInteger, QLinearConv and quantized Conv groups. Channels come last.
#include "kernels/convolution/filter.h"
#include "kernels/quantized/bytes.h"
#include "kernels/quantized/integer_winograd.h"
#include "kernels/quantized/padded_image.h"

namespace epkit {
namespace {

// The weights as the model has them.
struct GivenWeights {
  GivenWeights(const Tensor& weights, const Tensor* zero_points, int64_t groups)
      : shape(weights.shape(), groups),
        data(weights.raw<uint8_t>()),
        flip(flip_of(weights)),
        zeros(zero_points ? zero_points->raw<uint8_t>() : nullptr),
        zero_step(zero_points ? channel_step(*zero_points, shape.outputs(), "weights' zero point")
                              : 0) {
    check_zero_point(weights, zero_points);
  }

  // An output's zero point, moved to uint8 as `flip` moves the weights.
  int zero(int64_t output) const { return (zeros ? zeros[output * zero_step] : 0) ^ flip; }

  FilterShape shape;
  const uint8_t* data;
  uint8_t flip;
  const uint8_t* zeros;
  int64_t zero_step;
};

// One output's weights, from [input][tap] to [tap][input].
void put_taps_first(const uint8_t* weights, int64_t inputs, int64_t taps, uint8_t* reordered) {
  for (int64_t tap = 0; tap < taps; ++tap) {
#pragma GCC unroll 4
    for (int64_t input = 0; input < inputs; ++input) {
      *reordered++ = weights[input * taps + tap];
    }
  }
}

// No sum of a convolution has a larger magnitude than this, whatever its input.
int64_t largest_sum(const GivenWeights& given) {
  const int64_t depth = given.shape.group_inputs * given.shape.kernel.count();
  int64_t largest = 0;
  for (int64_t output = 0; output < given.shape.outputs(); ++output) {
    const uint8_t* const weights = given.data + output * depth;
    const uint8_t zero = given.zero(output);
    int32_t sum = -zero * depth, magnitudes = 0;
    for (int64_t k = 0; k < depth; ++k) {
      const uint8_t weight = weights[k] ^ given.flip;
      sum += weight;
      magnitudes += std::abs(weight - zero);
    }
    // Either the positive weights meet the largest inputs, or the negative ones.
    largest = std::max(largest, (magnitudes + std::abs(int64_t{sum})) / 2);
  }
  return largest * UINT8_MAX;
}

class IntegerFilter {
 public:
  virtual ~IntegerFilter() = default;
  virtual void convolve(Run& run, const Tensor& x, uint8_t zero, const Window& window,
                        IntegerResult& result) const = 0;
};

class GemmFilter final : public IntegerFilter {
 public:
  // With `unit_steps`, no axis has a stride or a dilation.
  GemmFilter(const GivenWeights& given, bool undilated, bool unit_steps, bool reused)
      : group_inputs_(given.shape.group_inputs) {
    const FilterShape& shape = given.shape;
    const int64_t taps = shape.kernel.count();
    const int64_t depth = taps * group_inputs_;
    // With few channels each tap is a short segment, so read a whole line of taps as one segment.
    if (shape.groups == 1 && undilated && group_inputs_ < 256 && taps > 0) {
      merged_taps_ = shape.kernel.back();
    }
    packing::replaces(given.data);
    if (unit_steps && suits_winograd(shape)) {
      packing::pack_or_restore([&] { winograd_ = largest_sum(given) < simd::kMaxWinogradSum; },
                               winograd_);
    }
    const bool reorders = taps > 1 && depth > 0 && !packing::replaying();
    const HeapArray<uint8_t> reordered(reorders ? shape.group_outputs * depth : 0);
    for (int64_t group = 0; group < shape.groups; ++group) {
      const int64_t first = group * shape.group_outputs;
      const uint8_t* const weights = given.data + first * depth;
      for (int64_t output = 0; output < shape.group_outputs && reorders; ++output) {
        put_taps_first(weights + output * depth, group_inputs_, taps,
                       reordered.data() + output * depth);
      }
      const IntegerMatrix matrix = {
          .data = reorders ? reordered.data() : weights,
          .is_signed = given.flip != 0,
          .columns = shape.group_outputs,
          .segments = taps / merged_taps_,
          .segment_length = merged_taps_ * group_inputs_,
          .column_stride = depth,
          .depth_stride = 1,
          .zeros = given.zeros ? given.zeros + first * given.zero_step : nullptr,
          .zero_step = given.zero_step};
      // The groups read the same padded image, so they must use the same IntegerForm.
      // Winograd's method reads the general form.
      groups_.emplace_back(matrix, reused && shape.groups == 1 && !winograd_);
    }
  }

  void convolve(Run& run, const Tensor& x, uint8_t zero, const Window& window,
                IntegerResult& result) const override {
    using enum PaddedImage::Reading;
    const bool grouped = groups_.size() > 1;
    const auto [form, cost] =
        grouped ? FormChoice{groups_[0].form(), 1} : choose_form(groups_[0], x, zero);
    if (winograd_ && winograd_cost(run, x.dim(0), window, groups_[0]) < cost) {
      return winograd_convolve(run, x, zero, window, groups_[0], result);
    }
    const auto reading = grouped ? kGroups : merged_taps_ > 1 ? kLines : kPixels;
    PaddedImage image(run, x, zero, window, form, reading);
    image.merge_taps(merged_taps_);
    for (int64_t group = 0; group < std::ssize(groups_); ++group) {
      const IntegerWeights& weights = groups_[group];
      const int64_t column = group * weights.columns();
      result.set_zero_point(zero, weights.column_sums(), column, weights.columns());
      integer_gemm(run, image.rows(group * group_inputs_), weights, result, 0, column);
    }
  }

 private:
  int64_t group_inputs_;
  int64_t merged_taps_ = 1;
  bool winograd_ = false;
  std::vector<IntegerWeights> groups_;
};

class DepthwiseFilter final : public IntegerFilter {
 public:
  explicit DepthwiseFilter(const GivenWeights& given)
      : channels_(given.shape.groups),
        taps_(given.shape.kernel.count()),
        pairs_(ceil_div(taps_, 2)),
        stride_(round_up(channels_, band_)),
        weights_(2 * pairs_ * stride_),
        sums_(channels_) {
    std::ranges::fill(weights_.span(), 0);
    for (int64_t channel = 0; channel < channels_; ++channel) {
      const int64_t within = channel % band_;
      const int64_t lane = within % 16 / 4 * (band_ / 4) + within / 16 * 4 + within % 4;
      int16_t* const first = weights_.data() + 2 * ((channel - within) * pairs_ + lane);
      for (int64_t tap = 0; tap < taps_; ++tap) {
        const int weight = (given.data[channel * taps_ + tap] ^ given.flip) - given.zero(channel);
        first[tap / 2 * 2 * band_ + tap % 2] = weight;
        sums_[channel] += weight;
      }
    }
  }

  void convolve(Run& run, const Tensor& x, uint8_t zero, const Window& window,
                IntegerResult& result) const override {
    constexpr int64_t kSumsAtOnce = 2 << 10;
    const PaddedImage image(run, x, zero, window, simd::IntegerForm::kSmallWeights,
                            PaddedImage::Reading::kLines);
    const IntegerRows rows = image.rows();
    // A tap without a partner is paired with the first tap again, under weights of zero.
    const Scratch<int64_t> tap_offsets = run.scratch<int64_t>(2 * pairs_);
    std::fill(std::copy_n(rows.segment_offsets, taps_, tap_offsets.data()),
              tap_offsets.data() + 2 * pairs_, 0);
    result.set_zero_point(zero, sums_.data(), 0, channels_);
    const int64_t block = ceil_div(kSumsAtOnce, stride_);
    const int64_t tasks = ceil_div(rows.count, kBlocksPerTask * block);
    const int threads = run.threads_for(rows.count * channels_ * (taps_ / 4.0));
    run.parallel(tasks, threads, [&](int64_t task, Worker& worker) {
      const Scratch<int32_t> sums = worker.scratch<int32_t>(block * stride_);
      const int64_t end = rows.count * (task + 1) / tasks;
      for (int64_t first = rows.count * task / tasks; first < end; first += block) {
        const int64_t pixels = std::min(block, end - first);
        simd::quantized_table().integer_depthwise({.pixels = pixels,
                                                   .channels = channels_,
                                                   .pairs = pairs_,
                                                   .x = rows.data,
                                                   .pixel_offsets = rows.row_offsets + first,
                                                   .tap_offsets = tap_offsets.data(),
                                                   .weights = weights_.data(),
                                                   .sums = sums.data(),
                                                   .sums_stride = stride_});
        result.write(sums.data(), stride_, first, pixels, 0, channels_);
      }
    });
  }

 private:
  static constexpr int64_t kBlocksPerTask = 4;

  const int64_t band_ = 4 * simd::table().lanes;
  int64_t channels_, taps_, pairs_, stride_;
  packing::Array<int16_t> weights_;
  std::vector<int32_t> sums_;
};

// Constant weights are packed once, unless `variable_zeros` says that their zero point is only
// known at run time.
class IntegerConv final : public Kernel {
 public:
  explicit IntegerConv(Setup& setup)
      : options_(setup), groups_(setup.integer("group")), epilogue_(setup) {
    const Shape dilations = setup.shape("dilations");
    undilated_ = dilations.rank() == 0 || dilations.back() == 1;
    const auto is_one = [](int64_t step) { return step == 1; };
    unit_steps_ = std::ranges::all_of(dilations, is_one) &&
                  std::ranges::all_of(setup.shape("strides"), is_one);
    const Tensor* weights = setup.constant(kB);
    if (!setup.flag("variable_zeros") && weights && !weights->empty()) {
      const GivenWeights given(*weights, setup.constant(kBZero), groups_);
      shape_ = given.shape;
      filter_ = prepare(given, true);
      setup.consume(kB);
    }
  }

  void run(Call& call) const override {
    const Tensor& x = call.input(kA);
    const FilterShape shape = shape_ ? *shape_ : FilterShape(call.input(kB).shape(), groups_);
    const Window window = options_.slide(x.shape(), shape.kernel);
    require(x.dim(-1) == shape.inputs(), "the input has ", x.dim(-1),
            " channels, but the weights are for ", shape.inputs());
    const uint8_t zero = unsigned_zero(x, call.optional_input(kAZero));
    const Shape y_shape = window.output_shape(x.dim(0), shape.outputs());
    epilogue_.produce(call, y_shape, shape.outputs(), [&](IntegerResult& result) {
      const auto fresh =
          filter_ ? nullptr
                  : prepare({call.input(kB), call.optional_input(kBZero), groups_}, false);
      (fresh ? fresh : filter_)->convolve(call.run, x, zero, window, result);
    });
  }

 private:
  std::unique_ptr<IntegerFilter> prepare(const GivenWeights& given, bool reused) const {
    if (given.shape.group_inputs == 1 && given.shape.group_outputs == 1) {
      return std::make_unique<DepthwiseFilter>(given);
    }
    return std::make_unique<GemmFilter>(given, undilated_, unit_steps_, reused);
  }

  WindowOptions options_;
  int64_t groups_;
  IntegerEpilogue epilogue_;
  bool undilated_, unit_steps_;
  std::optional<FilterShape> shape_;
  std::unique_ptr<IntegerFilter> filter_;
};

EPKIT_KERNEL(IntegerConv, "IntegerConv");

}  // namespace
}  // namespace epkit
