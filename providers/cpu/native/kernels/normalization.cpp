// Normalisations that kernels compute whole. The others are lowered onto these.
#include <cmath>

#include "kernels/primitives/epilogue.h"
#include "kernels/primitives/float_kernel.h"
#include "kernels/primitives/strided_copy.h"
#include "kernels/primitives/walk.h"

namespace epkit {
namespace {

template <class T>
struct Moments {
  T mean, variance;
};

Moments<float> moments_of(const float* x, int64_t count, bool centered) {
  Moments<float> result;
  simd::table().moments(x, count, centered, &result.mean, &result.variance);
  return result;
}

Moments<double> moments_of(const double* x, int64_t count, bool centered) {
  double mean = 0;
  for (int64_t i = 0; centered && i < count; ++i) {
    mean += x[i];
  }
  mean = centered ? mean / count : 0;
  double squares = 0;
  for (int64_t i = 0; i < count; ++i) {
    squares += (x[i] - mean) * (x[i] - mean);
  }
  return {mean, squares / count};
}

void normalize(const float* x, float mean, float factor, const float* scale, const float* bias,
               float* y, int64_t count) {
  simd::table().normalize(x, mean, factor, scale, bias, y, count);
}

void normalize(const double* x, double mean, double factor, const double* scale, const double* bias,
               double* y, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    y[i] = (x[i] - mean) * factor * (scale ? scale[i] : 1) + (bias ? bias[i] : 0);
  }
}

// A scale or a bias, as one row that all rows share, or else expanded to the whole input.
template <class T>
class RowOperand {
 public:
  RowOperand(Run& run, const Tensor* given, const Shape& x, int axis) {
    if (!given) {
      return;
    }
    const Shape strides = broadcast_strides(given->shape(), x);
    const bool shared = strides.slice(0, axis) == Shape::filled(axis, 0);
    const int first = shared ? axis : 0;
    const Shape shape = x.slice(first, x.rank());
    row_stride_ = shared ? 0 : x.count(axis, x.rank());
    if (given->count() != shape.count()) {
      expanded_ = run.temporary(given->dtype(), shape);
      strided_copy(run, shape, {*given, strides.slice(first, x.rank())},
                   {expanded_, shape.strides()});
      given = &expanded_;
    }
    data_ = given->data<T>();
  }

  const T* row(int64_t index) const { return data_ ? data_ + index * row_stride_ : nullptr; }

 private:
  Tensor expanded_;
  const T* data_ = nullptr;
  int64_t row_stride_ = 0;
};

// Over all axes from `axis` on. Outputs 1 and 2 are the mean and the inverse standard deviation.
class LayerNormalization final : public FloatKernel<LayerNormalization> {
 public:
  explicit LayerNormalization(const Setup& setup)
      : centered_(setup.kernel() == "LayerNormalization"),
        axis_(setup.integer("axis")),
        epsilon_(setup.real("epsilon")) {}

  template <class T>
  void run_as(Call& call) const {
    const Shape shape = call.input(0).shape();
    const int axis = normalize_axis(axis_, shape.rank());
    const int64_t length = shape.count(axis, shape.rank());
    const RowOperand<T> scale(call.run, call.optional_input(1), shape, axis);
    const RowOperand<T> bias(call.run, call.optional_input(2), shape, axis);
    Shape reduced = shape;
    std::fill(reduced.begin() + axis, reduced.end(), 1);
    const auto statistic = [&](int index) {
      return call.wants(index) ? call.output(index, dtype_of<T>, reduced).template data<T>()
                               : nullptr;
    };
    T* const means = statistic(1);
    T* const factors = statistic(2);
    const T* x = call.input(0).data<T>();
    T* y = call.output_reusing(0, dtype_of<T>, shape, {0}).template data<T>();
    const int64_t rows = length > 0 || means || factors ? reduced.count() : 0;
    call.run.parallel_ranges(rows, 2.0 * length, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const auto [mean, variance] = moments_of(x + row * length, length, centered_);
        const T factor = 1 / std::sqrt(variance + static_cast<T>(epsilon_));
        normalize(x + row * length, mean, factor, scale.row(row), bias.row(row), y + row * length,
                  length);
        if (means) {
          means[row] = mean;
        }
        if (factors) {
          factors[row] = factor;
        }
      }
    });
  }

 private:
  bool centered_;
  int64_t axis_;
  double epsilon_;
};

// y = x * scale + bias, with one scale and bias per entry of `axis`.
class ChannelAffine final : public FloatKernel<ChannelAffine> {
 public:
  explicit ChannelAffine(const Setup& setup) : axis_(setup.integer("axis")) {}

  template <class T>
  void run_as(Call& call) const {
    const Shape given = call.input(0).shape();
    const Shape shape = given.rank() == 1 ? Shape{given[0], 1} : given;  // A vector is one channel.
    const int axis = normalize_axis(axis_, shape.rank());
    const T* scale = per_channel<T>(&call.input(1), shape[axis], "scale");
    const T* bias = per_channel<T>(&call.input(2), shape[axis], "bias");
    const T* x = call.input(0).data<T>();
    T* y = call.output_reusing(0, dtype_of<T>, given, {0}).template data<T>();
    Shape channel_strides = Shape::filled(shape.rank(), 0);
    channel_strides[axis] = 1;
    const Walk<2> walk(shape, {shape.strides(), channel_strides});
    walk.visit(call.run, 1, [&](const auto& offsets, int64_t length) {
      const auto [at, channel] = offsets;
      if (walk.step(1) == 1) {
        return normalize(x + at, 0, 1, scale + channel, bias + channel, y + at, length);
      }
      const T factor = scale[channel];
      const T shift = bias[channel];
      for (int64_t i = at; i < at + length; ++i) {
        y[i] = x[i] * factor + shift;
      }
    });
  }

 private:
  int64_t axis_;
};

// Scale and bias have one entry per channel, or before opset 21 one per group. Without `num_groups`
// each channel is a group, which is instance normalisation.
class GroupNormalization final : public FloatKernel<GroupNormalization> {
 public:
  explicit GroupNormalization(const Setup& setup)
      : per_instance_(setup.kernel() == "InstanceNormalization"),
        per_group_(!per_instance_ && setup.integer("version") < 21),
        groups_(per_instance_ ? 0 : setup.integer("num_groups")),
        epsilon_(setup.real("epsilon")) {}

  template <class T>
  void run_as(Call& call) const {
    const Shape shape = call.input(0).shape();
    const int64_t channels = call.input(0).dim(1);
    const int64_t groups = per_instance_ ? channels : groups_;
    require(per_instance_ || (groups > 0 && channels % groups == 0), channels,
            " channels cannot form ", groups, " groups");
    const T* scale = per_channel<T>(&call.input(1), per_group_ ? groups : channels, "scale");
    const T* bias = per_channel<T>(&call.input(2), per_group_ ? groups : channels, "bias");
    const T* x = call.input(0).data<T>();
    T* y = call.output_reusing(0, dtype_of<T>, shape, {0}).template data<T>();
    if (shape.count() == 0) {
      return;
    }
    const int64_t area = shape.count(2, shape.rank());
    const int64_t group_channels = channels / groups;
    const int64_t length = group_channels * area;
    call.run.parallel_ranges(shape[0] * groups, 2.0 * length, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const Moments<T> moments = moments_of(x + row * length, length, true);
        const T inverse = 1 / std::sqrt(moments.variance + static_cast<T>(epsilon_));
        for (int64_t member = 0; member < group_channels; ++member) {
          const int64_t entry = per_group_ ? row % groups : row % groups * group_channels + member;
          const T factor = inverse * scale[entry];
          const T shift = bias[entry];
          const int64_t first = row * length + member * area;
          for (int64_t i = first; i < first + area; ++i) {
            y[i] = (x[i] - moments.mean) * factor + shift;
          }
        }
      }
    });
  }

 private:
  bool per_instance_, per_group_;
  int64_t groups_;
  double epsilon_;
};

// Local response normalisation of a channels-last input.
class LRN final : public Kernel {
 public:
  explicit LRN(const Setup& setup)
      : size_(setup.integer("size")),
        alpha_(setup.real("alpha")),
        beta_(setup.real("beta")),
        bias_(setup.real("bias")) {
    require(size_ > 0, "size must be positive, but is ", size_);
  }

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const int64_t channels = x.dim(-1);
    const Tensor& y = call.output(0, x.dtype(), x.shape());
    dispatch(Floats{}, x.dtype(), [&]<class T>() {
      const T* values = x.raw<T>();
      const double work = 20 + std::min(size_, channels);
      call.run.parallel_ranges(x.count(), work, [&](int64_t begin, int64_t end) {
        for (int64_t at = begin; at < end; ++at) {
          const int64_t channel = at % channels;
          const int64_t last = at + std::min(size_ / 2, channels - 1 - channel);
          T squares = 0;
          for (int64_t i = at - std::min((size_ - 1) / 2, channel); i <= last; ++i) {
            squares += values[i] * values[i];
          }
          const T base = static_cast<T>(bias_ + alpha_ / size_ * squares);
          y.raw<T>()[at] = values[at] / std::pow(base, static_cast<T>(beta_));
        }
      });
    });
  }

 private:
  int64_t size_;
  double alpha_, beta_, bias_;
};

EPKIT_KERNEL(LayerNormalization, "LayerNormalization", "RMSNormalization");
EPKIT_KERNEL(ChannelAffine, "ChannelAffine");
EPKIT_KERNEL(GroupNormalization, "GroupNormalization", "InstanceNormalization");
EPKIT_KERNEL(LRN, "LRN");

}  // namespace
}  // namespace epkit
