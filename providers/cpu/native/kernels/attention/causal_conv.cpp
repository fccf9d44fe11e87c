// CausalConvWithState: a depthwise convolution over time, whose state is its last few inputs.
#include "kernels/attention/heads.h"
#include "simd/table.h"

namespace epkit {
namespace {

enum Input { kX, kWeights, kBias, kPast, kOffsets };
enum Output { kY, kPresent };

// Where time and channels lie in one sequence of a tensor.
struct Steps {
  int64_t time, channel;
};

// One sequence. The state holds its `history` earlier inputs, and is updated in place.
struct Convolution {
  const float* x;
  float* y;  // Laid out like x.
  float* state;
  Steps steps, state_steps;
  int64_t length, history, taps, dilation;
  const float* weights;
  const float* biases;  // May be null.

  void run(int64_t first_channel, int64_t end) const {
    // While decoding, a loop over so few taps would cost more than their arithmetic.
    if (length == 1 && dilation == 1 && state_steps.time == 1 && (taps == 3 || taps == 4)) {
      return taps == 3 ? run_one_token<3>(first_channel, end)
                       : run_one_token<4>(first_channel, end);
    }
    for (int64_t channel = first_channel; channel < end; ++channel) {
      run_channel(channel);
    }
  }

  template <int Taps>
  void run_one_token(int64_t first_channel, int64_t end) const {
    for (int64_t channel = first_channel; channel < end; ++channel) {
      float* const earlier = state + channel * state_steps.channel;
      float sum = biases ? biases[channel] : 0;
#pragma GCC unroll 4
      for (int tap = 0; tap < Taps; ++tap) {
        const float sample = tap < Taps - 1 ? earlier[tap] : x[channel];
        sum += weights[channel * Taps + tap] * sample;
        if (tap > 0) {
          earlier[tap - 1] = sample;
        }
      }
      y[channel] = sum;
    }
  }

  void run_channel(int64_t channel) const {
    const float* __restrict const input = x + channel * steps.channel;
    float* __restrict const output = y + channel * steps.channel;
    float* const earlier = state + channel * state_steps.channel;
    const float* const filter = weights + channel * taps;
    const float bias = biases ? biases[channel] : 0;
    // From the state, followed by the input.
    const auto sample = [&](int64_t index) {
      return index < history ? earlier[index * state_steps.time]
                             : input[(index - history) * steps.time];
    };
    const int64_t sampled = steps.time == 1 ? std::min(length, history) : length;
    for (int64_t time = 0; time < sampled; ++time) {
      float sum = bias;
      for (int64_t tap = 0; tap < taps; ++tap) {
        sum += filter[tap] * sample(time + tap * dilation);
      }
      output[time * steps.time] = sum;
    }
    // The rest reads only consecutive inputs, so it is vectorised.
    if (sampled < length) {
      std::fill(output + sampled, output + length, bias);
      for (int64_t tap = 0; tap < taps; ++tap) {
        std::transform(output + sampled, output + length, input + tap * dilation, output + sampled,
                       [weight = filter[tap]](float sum, float x) { return sum + weight * x; });
      }
    }
    for (int64_t index = 0; index < history; ++index) {
      earlier[index * state_steps.time] = sample(length + index);
    }
  }
};

// With offsets, the sequences have different lengths and follow each other in [token, channel].
class CausalConvWithState final : public Kernel {
  enum class Activation { kNone, kSilu, kSwish };

 public:
  explicit CausalConvWithState(const Setup& setup)
      : dilation_(setup.integer("dilation")),
        channels_last_(setup.flag("channels_last")),
        activation_(setup.choice<Activation>("activation", {"none", "silu", "swish"})) {
    require(dilation_ >= 1, "the dilation must be positive, not ", dilation_);
  }

  void run(Call& call) const override {
    const Tensor &x = call.input(kX), &weights = call.input(kWeights);
    const Tensor* bias = call.optional_input(kBias);
    const std::span<const int32_t> offsets = read_offsets(call);
    const bool packed = !offsets.empty();
    require(packed || x.rank() == 3 || (channels_last_ && x.rank() > 3),
            "expected an input with 3 axes, got ", x.shape());
    const int64_t batch = packed ? std::ssize(offsets) - 1 : x.dim(0);
    const int64_t channels = channels_last_ ? x.shape().count(2, x.rank()) : x.dim(1);
    require(weights.rank() == 3 && weights.dim(2) > 0 &&
                weights.shape() == Shape{channels, 1, weights.dim(2)},
            "weights of ", weights.shape(), " do not fit ", channels, " channels");
    require(!bias || bias->shape() == Shape{channels}, "the bias must have the shape ",
            Shape{channels});

    const int64_t history = checked_mul(weights.dim(2) - 1, dilation_);
    Shape state_shape = channels_last_ ? x.shape() : Shape{batch, channels, history};
    state_shape[channels_last_ ? 1 : 2] = history;
    const int64_t length = packed ? 0 : x.dim(channels_last_ ? 1 : 2);
    Convolution whole = {.x = x.data<float>(),
                         .y = call.output(kY, DType::kFloat, x.shape()).raw<float>(),
                         .state = nullptr,
                         .steps = packed || channels_last_ ? Steps{channels, 1} : Steps{1, length},
                         .state_steps = channels_last_ ? Steps{channels, 1} : Steps{1, history},
                         .length = length,
                         .history = history,
                         .taps = weights.dim(2),
                         .dilation = dilation_,
                         .weights = weights.data<float>(),
                         .biases = bias ? bias->data<float>() : nullptr};
    const Tensor state = carry_state(call, kPast, kPresent, state_shape);
    if (x.empty()) {
      return;
    }
    for (int64_t index = 0; index < batch; ++index) {
      const int64_t first = (packed ? offsets[index] : index * length) * channels;
      Convolution one = whole;
      one.x += first;
      one.y += first;
      one.state = state.raw<float>() + index * channels * history;
      one.length = packed ? offsets[index + 1] - offsets[index] : length;
      const double work = one.length * (one.taps / 2.0);
      call.run.parallel_ranges(channels, work,
                               [&](int64_t begin, int64_t end) { one.run(begin, end); });
    }
    if (activation_ != Activation::kNone) {
      call.run.parallel_ranges(x.count(), 1, [&](int64_t begin, int64_t end) {
        simd::table().activate({simd::Activation::Kind::kSwish, 1}, whole.y + begin,
                               whole.y + begin, end - begin);
      });
    }
  }

  InPlace in_place(int output) const override {
    return output == kPresent ? InPlace{kPast} : InPlace{};
  }

 private:
  static std::span<const int32_t> read_offsets(const Call& call) {
    const Tensor* given = call.optional_input(kOffsets);
    if (!given) {
      return {};
    }
    const Tensor& x = call.input(kX);
    require(x.rank() == 2, "expected an input of [token, channel], got ", x.shape());
    return sequence_offsets(*given, x.dim(0));
  }

  int64_t dilation_;
  bool channels_last_;
  Activation activation_;
};

EPKIT_KERNEL(CausalConvWithState, "CausalConvWithState");

}  // namespace
}  // namespace epkit
