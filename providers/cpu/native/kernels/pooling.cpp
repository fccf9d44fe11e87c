// Pooling of channels-last tensors.
#include <cmath>

#include "kernels/primitives/column_sums.h"
#include "kernels/primitives/scalar.h"
#include "kernels/primitives/window.h"
#include "runtime/kernel.h"
#include "simd/table.h"

namespace epkit {
namespace {

// A global pool is one whose window is the whole input.
class Pool : public Kernel {
 protected:
  explicit Pool(const Setup& setup)
      : options_(setup), global_(setup.kernel().starts_with("Global")) {}

  bool is_global() const { return global_; }

  Window window_over(const Tensor& x) const {
    require(x.rank() >= 3, "pooling needs at least 3 axes, but the input has ", x.rank());
    return options_.slide(x.shape(),
                          global_ ? x.shape().slice(1, x.rank() - 1) : options_.kernel_shape(),
                          ShortAxis::kAllowed);
  }

  // Creates output 0 and visits its stretches.
  static void fill(Call& call, const Window& window,
                   FunctionRef<void(const Stretch&, const Tensor& y)> visit) {
    const Tensor& x = call.input(0);
    const Tensor& y = call.output(0, x.dtype(), window.output_shape(x.dim(0), x.dim(-1)));
    if (y.empty()) {
      return;
    }
    const double work = x.dim(-1) * (window.kernel.count() / 2.0);
    call.run.parallel_ranges(y.count() / x.dim(-1), work, [&](int64_t begin, int64_t end) {
      for_each_stretch(window, begin, end, [&](const Stretch& stretch) { visit(stretch, y); });
    });
  }

 private:
  WindowOptions options_;
  bool global_;
};

class MaxPool final : public Pool {
 public:
  explicit MaxPool(const Setup& setup) : Pool(setup), column_major_(setup.flag("storage_order")) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Window window = window_over(x);
    const int64_t channels = x.dim(-1);
    if (x.dtype() == DType::kFloat && !call.wants(1)) {
      return fill(call, window, [&](const Stretch& stretch, const Tensor& y) {
        thread_local std::vector<const float*> inputs;
        inputs.clear();
        for (const Tap& tap : stretch.taps) {
          inputs.push_back(x.raw<float>() + tap.pixel * channels);
        }
        simd::table().max_pool({.pixels = stretch.count,
                                .channels = channels,
                                .taps = std::ssize(inputs),
                                .inputs = inputs.data(),
                                .input_step = window.strides.back() * channels,
                                .output = y.raw<float>() + stretch.first * channels});
      });
    }
    int64_t* indices = nullptr;
    if (call.wants(1)) {
      const Shape shape = window.output_shape(x.dim(0), channels);
      indices = call.output(1, DType::kInt64, shape).data<int64_t>();
    }
    dispatch(Floats::With<int8_t, uint8_t>{}, x.dtype(), [&]<class T>() {
      fill(call, window, [&](const Stretch& stretch, const Tensor& y) {
        for (int64_t pixel = 0; pixel < stretch.count; ++pixel) {
          const int64_t at = (stretch.first + pixel) * channels;
          const int64_t shift = pixel * window.strides.back();
          find_largest(stretch, x.raw<T>() + shift * channels, channels, y.raw<T>() + at);
          for (int64_t channel = 0; indices && channel < channels; ++channel) {
            indices[at + channel] =
                locate(window, stretch, shift, x, channel, y.raw<T>()[at + channel]);
          }
        }
      });
    });
  }

 private:
  template <class T>
  static void find_largest(const Stretch& stretch, const T* x, int64_t channels, T* largest) {
    std::fill_n(largest, channels, bottom_value<T>());
    for (const Tap& tap : stretch.taps) {
      const T* candidates = x + tap.pixel * channels;
      for (int64_t channel = 0; channel < channels; ++channel) {
        largest[channel] = greater_of(largest[channel], candidates[channel]);
      }
    }
  }

  // The index of the first tap that holds `largest`, in the channels-first input.
  template <class T>
  int64_t locate(const Window& window, const Stretch& stretch, int64_t shift, const Tensor& x,
                 int64_t channel, T largest) const {
    const int64_t channels = x.shape().back();
    const int64_t area = window.input.count();
    for (const Tap& tap : stretch.taps) {
      const int64_t pixel = tap.pixel + shift;
      const T candidate = x.raw<T>()[pixel * channels + channel];
      if (candidate != largest && !std::isnan(candidate)) {
        continue;
      }
      int64_t place = pixel % area;
      if (column_major_) {
        Shape reversed = window.input;
        std::ranges::reverse(reversed);
        Shape strides = reversed.strides();
        std::ranges::reverse(strides);
        place = offset_of(place, window.input, strides);
      }
      return (pixel / area * channels + channel) * area + place;
    }
    return -1;
  }

  bool column_major_;
};

// Average and Lp pools, which both sum over the window.
class SumPool final : public Pool {
 public:
  explicit SumPool(const Setup& setup)
      : Pool(setup),
        averages_(setup.kernel().ends_with("AveragePool")),
        counts_padding_(setup.flag("count_include_pad")),
        counts_overhang_(setup.flag("count_overhang")),
        p_(setup.real("p")) {
    require(p_ > 0, "p must be positive, but is ", p_);
  }

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Window window = window_over(x);
    const int64_t channels = x.dim(-1);
    if (averages_ && is_global() && x.dtype() == DType::kFloat && !x.empty()) {
      const Tensor& y = call.output(0, x.dtype(), window.output_shape(x.dim(0), channels));
      const int64_t area = window.input.count();
      return sum_columns(call.run, x.data<float>(), {x.dim(0), area, channels}, area,
                         y.data<float>());
    }
    dispatch(Floats{}, x.dtype(), [&]<class T>() {
      fill(call, window, [&](const Stretch& stretch, const Tensor& y) {
        const T divisor = counted_taps(window, stretch);
        for (int64_t pixel = 0; pixel < stretch.count; ++pixel) {
          const T* inputs = x.raw<T>() + pixel * window.strides.back() * channels;
          T* sums = y.raw<T>() + (stretch.first + pixel) * channels;
          if (averages_) {
            sum_taps(std::span(stretch.taps), inputs, channels, sums,
                     [](T value) { return value; });
            std::for_each(sums, sums + channels, [&](T& sum) { sum /= divisor; });
          } else {
            sum_taps(std::span(stretch.taps), inputs, channels, sums,
                     [&](T value) { return static_cast<T>(std::pow(std::abs(value), p_)); });
            std::for_each(sums, sums + channels, [&](T& sum) { sum = std::pow(sum, 1 / p_); });
          }
        }
      });
    });
  }

 private:
  // Pairwise above a few hundred taps, so that a global pool of a large image does not drift.
  template <class T, class Term>
  static void sum_taps(std::span<const Tap> taps, const T* x, int64_t channels, T* sums,
                       Term term) {
    constexpr size_t kMaxChain = 256;
    if (taps.size() > kMaxChain) {
      std::vector<T> rest(channels);
      sum_taps(taps.first(taps.size() / 2), x, channels, sums, term);
      sum_taps(taps.subspan(taps.size() / 2), x, channels, rest.data(), term);
      std::transform(sums, sums + channels, rest.begin(), sums, std::plus());
      return;
    }
    std::fill_n(sums, channels, T{});
    for (const Tap& tap : taps) {
      const T* values = x + tap.pixel * channels;
      for (int64_t channel = 0; channel < channels; ++channel) {
        sums[channel] += term(values[channel]);
      }
    }
  }

  // With ceil_mode, or on a short axis, a window can overhang even the padding.
  int64_t counted_taps(const Window& window, const Stretch& stretch) const {
    if (!counts_padding_) {
      return std::ssize(stretch.taps);
    }
    if (counts_overhang_) {
      return window.kernel.count();
    }
    int64_t count = 1;
    for (int axis = 0; axis < window.rank(); ++axis) {
      const int64_t room = window.pads_before[axis] + window.input[axis] + window.pads_after[axis] -
                           stretch.position[axis] * window.strides[axis];
      count *= std::min(window.kernel[axis], ceil_div(room, window.dilations[axis]));
    }
    return count;
  }

  bool averages_, counts_padding_, counts_overhang_;
  double p_;
};

// Unlike the others it is channels-first, as its indices are.
class MaxUnpool final : public Kernel {
 public:
  explicit MaxUnpool(const Setup& setup) : options_(setup) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Tensor& indices = call.input(1);
    require(x.rank() >= 3 && indices.shape() == x.shape(), "indices of shape ", indices.shape(),
            " do not fit an input of shape ", x.shape());
    Shape channels_last = x.shape();
    std::rotate(channels_last.begin() + 1, channels_last.begin() + 2, channels_last.end());
    Shape natural = x.shape().slice(0, 2);
    natural.extend(options_.unslide(channels_last, options_.kernel_shape(), {}, {}).input);
    const Tensor* requested = call.optional_input(2);
    const Shape shape = requested ? requested->to_shape() : natural;
    require(shape.rank() == x.rank(), "output_shape ", shape, " does not fit rank ", x.rank());
    const Tensor& y = call.output(0, x.dtype(), shape);
    y.fill_zero();
    dispatch_by_size(x.dtype(), [&]<class T>() {
      const T* value = x.raw<T>();
      for (int64_t index : indices.span<int64_t>()) {
        require(index >= 0 && index < y.count(), "index ", index, " is outside ", shape);
        y.raw<T>()[index] = *value++;
      }
    });
  }

 private:
  WindowOptions options_;
};

EPKIT_KERNEL(MaxPool, "MaxPool", "GlobalMaxPool");
EPKIT_KERNEL(SumPool, "AveragePool", "GlobalAveragePool", "LpPool", "GlobalLpPool");
EPKIT_KERNEL(MaxUnpool, "MaxUnpool");

}  // namespace
}  // namespace epkit
