// IntegerConv: behind ConvInteger, QLinearConv and quantized Conv groups. Channels come last.
#include "kernels/convolution/filter.h"
#include "kernels/quantized/bytes.h"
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

class IntegerFilter {
 public:
  virtual ~IntegerFilter() = default;
  virtual void convolve(Run& run, const Tensor& x, uint8_t zero, const Window& window,
                        IntegerResult& result) const = 0;
};

class GemmFilter final : public IntegerFilter {
 public:
  GemmFilter(const GivenWeights& given, bool undilated, bool reused)
      : group_inputs_(given.shape.group_inputs) {
    const FilterShape& shape = given.shape;
    const int64_t taps = shape.kernel.count();
    const int64_t depth = taps * group_inputs_;
    // With few channels each tap is a short segment, so read a whole line of taps as one segment.
    if (shape.groups == 1 && undilated && group_inputs_ < 256 && taps > 0) {
      merged_taps_ = shape.kernel.back();
    }
    packing::replaces(given.data);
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
      groups_.emplace_back(matrix, reused && shape.groups == 1);
    }
  }

  void convolve(Run& run, const Tensor& x, uint8_t zero, const Window& window,
                IntegerResult& result) const override {
    const bool may_be_small = groups_.size() == 1 && groups_[0].suits_small_inputs() && zero == 0;
    const simd::IntegerForm form = may_be_small ? form_for_inputs(x) : operand_form(groups_[0]);
    PaddedImage image(run, x, zero, window, form, merged_taps_ > 1);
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
  std::vector<IntegerWeights> groups_;
};

class DepthwiseFilter final : public IntegerFilter {
 public:
  explicit DepthwiseFilter(const GivenWeights& given)
      : channels_(given.shape.groups),
        taps_(given.shape.kernel.count()),
        stride_(round_up(channels_, simd::table().lanes)),
        weights_(taps_ * stride_),
        sums_(channels_) {
    for (int64_t channel = 0; channel < channels_; ++channel) {
      const int zero = (given.zeros ? given.zeros[channel * given.zero_step] : 0) ^ given.flip;
      for (int64_t tap = 0; tap < taps_; ++tap) {
        const int weight = (given.data[channel * taps_ + tap] ^ given.flip) - zero;
        weights_[tap * stride_ + channel] = weight;
        sums_[channel] += weight;
      }
    }
  }

  void convolve(Run& run, const Tensor& x, uint8_t zero, const Window& window,
                IntegerResult& result) const override {
    constexpr int64_t kSumsPerTask = 4 << 10;
    const PaddedImage image(run, x, zero, window, simd::IntegerForm::kSmallWeights, true);
    const IntegerRows rows = image.rows();
    result.set_zero_point(zero, sums_.data(), 0, channels_);
    const int64_t block = ceil_div(kSumsPerTask, stride_);
    const int threads = run.threads_for(rows.count * channels_ * (taps_ / 4.0));
    run.parallel(ceil_div(rows.count, block), threads, [&](int64_t task, Worker& worker) {
      const int64_t pixels = std::min(block, rows.count - task * block);
      const Scratch<int32_t> sums = worker.scratch<int32_t>(pixels * stride_);
      simd::quantized_table().integer_depthwise({.pixels = pixels,
                                                 .channels = channels_,
                                                 .taps = taps_,
                                                 .x = rows.data,
                                                 .pixel_offsets = rows.row_offsets + task * block,
                                                 .tap_offsets = rows.segment_offsets,
                                                 .weights = weights_.data(),
                                                 .weight_stride = stride_,
                                                 .sums = sums.data(),
                                                 .sums_stride = stride_});
      result.write(sums.data(), stride_, task * block, pixels, 0, channels_);
    });
  }

 private:
  int64_t channels_, taps_, stride_;
  std::vector<int32_t> weights_, sums_;
};

// Constant weights are packed once, unless `variable_zeros` says that their zero point is only
// known at run time.
class IntegerConv final : public Kernel {
 public:
  explicit IntegerConv(Setup& setup)
      : options_(setup), groups_(setup.integer("group")), epilogue_(setup) {
    const Shape dilations = setup.shape("dilations");
    undilated_ = dilations.rank() == 0 || dilations.back() == 1;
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
    return std::make_unique<GemmFilter>(given, undilated_, reused);
  }

  WindowOptions options_;
  int64_t groups_;
  IntegerEpilogue epilogue_;
  bool undilated_;
  std::optional<FilterShape> shape_;
  std::unique_ptr<IntegerFilter> filter_;
};

EPKIT_KERNEL(IntegerConv, "IntegerConv");

}  // namespace
}  // namespace epkit
