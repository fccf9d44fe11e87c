// Operators that go between an image and the columns of its patches: Col2Im and DeformConv.
#include <cmath>

#include "kernels/primitives/gemm.h"
#include "kernels/primitives/window.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

// Windows are laid over channels-last shapes, and these images have their channels first.
Window slide_over(const WindowOptions& options, const Shape& image, const Shape& kernel) {
  Shape shape = image;
  shape.insert(0, 1);
  shape.push_back(1);
  shape.count();
  return options.slide(shape, kernel);
}

// The position that comes `index`-th in `shape`, times `steps`.
Shape scaled_position(int64_t index, const Shape& shape, Shape steps) {
  for (int axis = shape.rank() - 1; axis >= 0; index /= shape[axis--]) {
    steps[axis] *= index % shape[axis];
  }
  return steps;
}

Shape origin_of(const Window& window, int64_t patch) {
  return scaled_position(patch, window.output, window.strides);
}

// From the origin of a patch to one of its taps, in the image without its padding.
Shape reach_of(const Window& window, int64_t tap) {
  Shape reach = scaled_position(tap, window.kernel, window.dilations);
  for (int axis = 0; axis < window.rank(); ++axis) {
    reach[axis] -= window.pads_before[axis];
  }
  return reach;
}

class Col2Im final : public Kernel {
 public:
  explicit Col2Im(const Setup& setup) : options_(setup) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Window window = slide_over(options_, call.input(1).to_shape(), call.input(2).to_shape());
    const int64_t taps = window.kernel.count(), count = window.output.count();
    require(x.rank() == 3 && x.dim(1) % taps == 0 && x.dim(2) == count, "the input ", x.shape(),
            " does not hold ", window.output, " blocks of ", window.kernel);
    Shape shape{x.dim(0), x.dim(1) / taps};
    shape.extend(window.input);
    const Tensor& y = call.output(0, x.dtype(), shape);
    if (y.empty()) {
      return;
    }
    y.fill_zero();
    const Scratch<int64_t> targets = call.run.scratch<int64_t>(count);
    const int64_t plane = window.input.count();
    for (int64_t tap = 0; tap < taps && count > 0; ++tap) {
      call.run.poll();
      locate(window, reach_of(window, tap), targets.data());
      dispatch(Numbers::With<bool>{}, x.dtype(), [&]<class T>() {
        call.run.parallel_ranges(y.count() / plane, count, [&](int64_t begin, int64_t end) {
          for (int64_t channel = begin; channel < end; ++channel) {
            const T* source = x.raw<T>() + (channel * taps + tap) * count;
            for (int64_t patch = 0; patch < count; ++patch) {
              if (targets[patch] >= 0) {
                y.raw<T>()[channel * plane + targets[patch]] += source[patch];
              }
            }
          }
        });
      });
    }
  }

 private:
  // The pixel under one tap of every patch, or -1 in the padding.
  static void locate(const Window& window, const Shape& reach, int64_t* targets) {
    int64_t known = 1;
    targets[0] = 0;
    for (int axis = 0; axis < reach.rank(); known *= window.output[axis++]) {
      for (int64_t outer = known - 1; outer >= 0; --outer) {
        const int64_t base = targets[outer];
        for (int64_t i = 0; i < window.output[axis]; ++i) {
          const int64_t x = i * window.strides[axis] + reach[axis];
          const bool inside = base >= 0 && x >= 0 && x < window.input[axis];
          targets[outer * window.output[axis] + i] = inside ? base * window.input[axis] + x : -1;
        }
      }
    }
  }

  WindowOptions options_;
};

EPKIT_KERNEL(Col2Im, "Col2Im");

// Samples the displaced patches of a block of pixels into columns, and multiplies by the weights.
class DeformConv final : public Kernel {
 public:
  explicit DeformConv(const Setup& setup)
      : options_(setup),
        groups_(setup.integer("group")),
        offset_groups_(setup.integer("offset_group")) {
    require(groups_ > 0 && offset_groups_ > 0, "the numbers of groups must be positive");
  }

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Tensor& w = call.input(1);
    require(x.rank() >= 3 && x.rank() <= 2 + kMaxAxes && w.rank() == x.rank() &&
                x.dim(1) == checked_mul(w.dim(1), groups_) && w.dim(0) % groups_ == 0,
            "the weights ", w.shape(), " in ", groups_, " groups do not fit the input ", x.shape());
    require(x.dim(1) % offset_groups_ == 0, x.dim(1), " channels do not make ", offset_groups_,
            " offset groups");
    const Window window =
        slide_over(options_, x.shape().slice(2, x.rank()), w.shape().slice(2, w.rank()));
    const auto per_pixel = [&](int64_t channels) {
      Shape shape{x.dim(0), channels};
      shape.extend(window.output);
      return shape;
    };
    const int64_t points = checked_mul(offset_groups_, window.kernel.count());
    expect(&call.input(2), "offsets", per_pixel(checked_mul(points, x.rank() - 2)), x.dtype());
    expect(call.optional_input(3), "bias", {w.dim(0)}, x.dtype());
    expect(call.optional_input(4), "mask", per_pixel(points), x.dtype());
    const Tensor& y = call.output(0, x.dtype(), per_pixel(w.dim(0)));
    if (!y.empty()) {
      dispatch(Floats{}, x.dtype(), [&]<class T>() { convolve<T>(call, window, y); });
    }
  }

 private:
  static constexpr int kMaxAxes = 3;
  static constexpr int64_t kBlock = 256;

  template <class T>
  struct Corners {
    int count;
    int64_t offsets[1 << kMaxAxes];
    T weights[1 << kMaxAxes];
  };

  static void expect(const Tensor* tensor, const char* name, const Shape& shape, DType dtype) {
    if (tensor) {
      require(tensor->shape() == shape && tensor->dtype() == dtype, "expected the ", name,
              " to be ", dtype, shape, ", got ", tensor->dtype(), tensor->shape());
    }
  }

  // The pixels around a displaced tap that lie in the image.
  template <class T>
  static Corners<T> surround(const Shape& image, const Shape& origin, const Shape& reach,
                             const T* displacement, int64_t displacement_step, T weight) {
    Corners<T> corners{1, {0}, {weight}};
    for (int axis = 0; axis < image.rank(); ++axis) {
      const double x = origin[axis] + reach[axis] + double{displacement[axis * displacement_step]};
      if (!(x > -1 && x < image[axis])) {
        return {};
      }
      const int64_t low = static_cast<int64_t>(x + 1) - 1;
      const Corners<T> outer = std::exchange(corners, {});
      for (int64_t at = std::max<int64_t>(low, 0); at < std::min(low + 2, image[axis]); ++at) {
        for (int i = 0; i < outer.count; ++i, ++corners.count) {
          corners.offsets[corners.count] = outer.offsets[i] * image[axis] + at;
          corners.weights[corners.count] = outer.weights[i] * static_cast<T>(1 - std::abs(at - x));
        }
      }
    }
    return corners;
  }

  // Fills `columns`, which is [channels, taps, count], for the pixels from `first` on.
  template <class T>
  void sample(Call& call, const Window& window, int64_t image, int64_t first, int64_t count,
              T* columns) const {
    const Tensor& x = call.input(0);
    const T* displacements = call.input(2).raw<T>();
    const T* mask = call.optional_input(4) ? call.input(4).raw<T>() : nullptr;
    const int64_t taps = window.kernel.count(), pixels = window.output.count();
    const int64_t plane = window.input.count(), channels = x.dim(1) / offset_groups_;
    const Scratch<Shape> origins = call.run.scratch<Shape>(count);
    for (int64_t i = 0; i < count; ++i) {
      origins[i] = origin_of(window, first + i);
    }
    const auto sample_point = [&](int64_t point) {
      const Shape reach = reach_of(window, point % taps);
      const int64_t row = image * offset_groups_ * taps + point;
      Corners<T> corners[kBlock];
      for (int64_t i = 0; i < count; ++i) {
        corners[i] = surround(window.input, origins[i], reach,
                              displacements + row * reach.rank() * pixels + first + i, pixels,
                              mask ? mask[row * pixels + first + i] : 1);
      }
      for (int64_t c = point / taps * channels; c < (point / taps + 1) * channels; ++c) {
        const T* source = x.raw<T>() + (image * x.dim(1) + c) * plane;
        T* target = columns + (c * taps + point % taps) * count;
        for (int64_t i = 0; i < count; ++i) {
          const Corners<T>& around = corners[i];
          const auto term = [&](int at) { return around.weights[at] * source[around.offsets[at]]; };
          T sum = 0;
          if (around.count == 4) {  // In a plane, away from the edges.
            sum = (term(0) + term(1)) + (term(2) + term(3));
          } else {
            for (int corner = 0; corner < around.count; ++corner) {
              sum += term(corner);
            }
          }
          target[i] = sum;
        }
      }
    };
    call.run.parallel(offset_groups_ * taps, call.run.threads_for(4.0 * x.dim(1) * taps * count),
                      [&](int64_t point, Worker&) { sample_point(point); });
  }

  template <class T>
  void convolve(Call& call, const Window& window, const Tensor& y) const {
    const Tensor& w = call.input(1);
    const Tensor* bias = call.optional_input(3);
    const int64_t pixels = window.output.count(), filters = w.dim(0);
    const int64_t depth = w.count() / filters, rows = filters / groups_;
    for (int64_t plane = 0; plane < y.count() / pixels; ++plane) {
      std::fill_n(y.raw<T>() + plane * pixels, pixels, bias ? bias->raw<T>()[plane % filters] : 0);
    }
    const Scratch<T> columns = call.run.scratch<T>(checked_mul(groups_ * depth, kBlock));
    for (int64_t image = 0; image < y.dim(0) && depth > 0; ++image) {
      for (int64_t first = 0; first < pixels; first += kBlock) {
        const int64_t count = std::min(kBlock, pixels - first);
        sample(call, window, image, first, count, columns.data());
        for (int64_t group = 0; group < groups_; ++group) {
          multiply<T>(call.run, {w.data<T>() + group * rows * depth, rows, depth, depth},
                      {columns.data() + group * depth * count, depth, count, count},
                      y.raw<T>() + (image * filters + group * rows) * pixels + first, pixels, true);
        }
      }
    }
  }

  WindowOptions options_;
  int64_t groups_, offset_groups_;
};

EPKIT_KERNEL(DeformConv, "DeformConv");

}  // namespace
}  // namespace epkit
