#include "kernels/convolution/conv.h"

namespace epkit {

FilterShape::FilterShape(const Shape& weights, int64_t group_count) : groups(group_count) {
  require(weights.rank() >= 3, "the weights need at least 3 axes, but have the shape ", weights);
  require(groups >= 1 && weights[0] % groups == 0 && groups <= std::max<int64_t>(weights[0], 1),
          "weights of shape ", weights, " cannot form ", groups, " groups");
  group_outputs = weights[0] / groups;
  group_inputs = weights[1];
  kernel = weights.slice(2, weights.rank());
}

namespace {

enum Input { kX, kWeights, kBias, kResidual };

// Plain loops: double is for checking results, not for speed.
void convolve_doubles(Run& run, const Window& window, const FilterShape& shape, const double* x,
                      const double* weights, const double* bias, const Tensor& y) {
  const int64_t taps = shape.kernel.count();
  const auto convolve_pixel = [&](const Stretch& stretch, int64_t pixel) {
    double* result = y.raw<double>() + (stretch.first + pixel) * shape.outputs();
    for (int64_t output = 0; output < shape.outputs(); ++output) {
      const double* group = x + output / shape.group_outputs * shape.group_inputs;
      double sum = bias ? bias[output] : 0;
      for (const Tap& tap : stretch.taps) {
        const double* inputs = group + (tap.pixel + pixel * window.strides.back()) * shape.inputs();
        for (int64_t input = 0; input < shape.group_inputs; ++input) {
          sum += inputs[input] * weights[(output * shape.group_inputs + input) * taps + tap.index];
        }
      }
      result[output] = sum;
    }
  };
  const double work = 1.0 * shape.outputs() * shape.group_inputs * taps;
  run.parallel_ranges(y.count() / shape.outputs(), work, [&](int64_t begin, int64_t end) {
    for_each_stretch(window, begin, end, [&](const Stretch& stretch) {
      for (int64_t pixel = 0; pixel < stretch.count; ++pixel) {
        convolve_pixel(stretch, pixel);
      }
    });
  });
}

std::unique_ptr<Filter> make_filter(const FilterShape& shape, const Tensor& weights,
                                    Precision precision, const float* scale = nullptr,
                                    int64_t winograd = 0) {
  if (winograd != 0) {
    return make_winograd_filter(shape, weights.data<float>(), scale, static_cast<int>(winograd));
  }
  if (shape.group_inputs == 1 && shape.group_outputs == 1) {
    return make_depthwise_filter(shape, weights.data<float>(), scale);
  }
  return make_gemm_filter(shape, weights.data<float>(), scale, precision);
}

}  // namespace

Conv::Conv(Setup& setup)
    : options_(setup),
      groups_(setup.integer("group")),
      epilogue_(setup, kResidual),
      precision_(precision_of(setup)) {
  const int64_t winograd = setup.integer("winograd");
  const Tensor* weights = setup.constant(kWeights);
  if (!weights || weights->dtype() != DType::kFloat) {
    return;
  }
  const int64_t outputs = shape_.emplace(weights->shape(), groups_).outputs();
  filter_ = make_filter(*shape_, *weights, precision_, weight_scale(setup, outputs), winograd);
  setup.consume(kWeights);
  if (const float* bias = per_channel<float>(setup.constant(kBias), outputs, "bias")) {
    bias_.assign(bias, bias + outputs);
    setup.consume(kBias);
  }
}

Window Conv::window(const Shape& x, const FilterShape& shape) const {
  const Window window = options_.slide(x, shape.kernel);
  require(x.back() == shape.inputs(), "the input has ", x.back(),
          " channels, but the weights are for ", shape.inputs());
  window.output_shape(x[0], shape.outputs()).count();
  return window;
}

void Conv::run(Call& call) const {
  const Tensor& x = call.input(kX);
  const FilterShape shape = shape_ ? *shape_ : FilterShape(call.input(kWeights).shape(), groups_);
  const Window placed = window(x.shape(), shape);
  const Shape y_shape = placed.output_shape(x.dim(0), shape.outputs());
  const Tensor* fed_bias = call.optional_input(kBias);
  if (x.dtype() == DType::kDouble) {
    if (const Tensor& y = call.output(0, x.dtype(), y_shape); !y.empty()) {
      convolve_doubles(call.run, placed, shape, x.data<double>(),
                       call.input(kWeights).data<double>(),
                       per_channel<double>(fed_bias, shape.outputs(), "bias"), y);
    }
    return;
  }
  const float* addend = fed_bias ? per_channel<float>(fed_bias, shape.outputs(), "bias") : bias();
  epilogue_.produce(call, y_shape, [&](float* y, const float* residual, const auto& activation) {
    const auto fresh = filter_ ? nullptr : make_filter(shape, call.input(kWeights), precision_);
    const GemmOutput out{y, shape.outputs(), addend, residual, activation};
    (fresh ? fresh : filter_)->convolve(call.run, {placed, x.dim(0), x.data<float>(), out});
  });
}

EPKIT_KERNEL(Conv, "Conv");

}  // namespace epkit
