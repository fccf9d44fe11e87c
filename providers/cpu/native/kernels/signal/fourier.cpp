// DFT and STFT.
#include "kernels/signal/fft.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

// Where the signals lie in a tensor whose last axis is the real part and perhaps the imaginary.
// They come in groups; all distances count real numbers.
struct Signals {
  const Tensor& tensor;
  int64_t length, step;
  int64_t per_group, signal_stride, group_stride;

  bool is_complex() const { return tensor.shape().back() == 2; }
  template <class T>
  T* start(int64_t signal) const {
    return tensor.raw<T>() + signal / per_group * group_stride + signal % per_group * signal_stride;
  }
};

Signals along_axis(const Tensor& tensor, int axis) {
  const int64_t parts = tensor.shape().back(), step = tensor.shape().count(axis + 1, tensor.rank());
  return {tensor, tensor.dim(axis), step, step / parts, parts, tensor.dim(axis) * step};
}

struct Transform {
  Signals from, to;
  int64_t length;
  bool inverse = false;
  bool mirrored = false;  // The input is one side of a symmetric spectrum.
  const Tensor* window = nullptr;

  void run(Run& run) const {
    if (to.tensor.empty()) {
      return;
    }
    const int64_t signals = to.tensor.count() / to.tensor.shape().back() / to.length;
    const int64_t tasks = ceil_div(signals, Fft::kSignals);
    const int threads = run.threads_for(32.0 * tasks * length);
    const Fft fft(run, length);
    dispatch(Floats{}, from.tensor.dtype(), [&]<class T>() {
      run.parallel(tasks, threads, [&](int64_t task, Worker& worker) {
        const Scratch<Fft::Point> space = fft.allocate_space(worker);
        const int64_t first = task * Fft::kSignals;
        const int64_t lanes = std::min<int64_t>(Fft::kSignals, signals - first);
        std::fill_n(space.data(), length, Fft::Point{});
        for (int lane = 0; lane < lanes; ++lane) {
          read(from.start<T>(first + lane), lane, space.data());
        }
        const Fft::Point* points = fft.transform(worker, space.span());
        for (int lane = 0; lane < lanes; ++lane) {
          write(points, lane, to.start<T>(first + lane));
        }
      });
    });
  }

  // The inverse transform is the forward one, between two conjugations.
  template <class T>
  void read(const T* x, int lane, Fft::Point* points) const {
    const int64_t count = std::min(from.length, mirrored ? length / 2 + 1 : length);
    const T* weights = window ? window->raw<T>() : nullptr;
    const bool complex = from.is_complex();
    for (int64_t i = 0; i < count; ++i) {
      const double weight = weights ? weights[i] : 1;
      points[i].re[lane] = weight * x[i * from.step];
      points[i].im[lane] = complex ? (inverse ? -weight : weight) * x[i * from.step + 1] : 0;
    }
    for (int64_t i = 1; mirrored && 2 * i < length; ++i) {
      points[length - i].re[lane] = points[i].re[lane];
      points[length - i].im[lane] = -points[i].im[lane];
    }
  }

  template <class T>
  void write(const Fft::Point* points, int lane, T* y) const {
    const double scale = inverse ? 1.0 / length : 1;
    const bool complex = to.is_complex();
    for (int64_t i = 0; i < to.length; ++i) {
      y[i * to.step] = static_cast<T>(points[i].re[lane] * scale);
      if (complex) {
        // Adding zero drops the sign of a zero, on which the phase would depend.
        y[i * to.step + 1] = static_cast<T>(points[i].im[lane] * (inverse ? -scale : scale) + 0.0);
      }
    }
  }
};

void check_parts(const Tensor& x) {
  require(x.rank() >= 2 && (x.dim(-1) == 1 || x.dim(-1) == 2),
          "the last axis must hold a real or a complex number, but the shape is ", x.shape());
}

class Dft final : public Kernel {
 public:
  explicit Dft(const Setup& setup)
      : inverse_(setup.flag("inverse")), onesided_(setup.flag("onesided")) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    check_parts(x);
    const int axis =
        normalize_axis(call.optional_input(2) ? call.input(2).to_integer() : -2, x.rank());
    require(axis < x.rank() - 1, "the last axis holds the parts of a number, not a signal");
    require(!onesided_ || x.dim(-1) == (inverse_ ? 2 : 1), "a one-sided transform needs ",
            inverse_ ? "complex" : "real", " input");
    const bool mirrored = inverse_ && onesided_;
    const int64_t length = call.optional_input(1) ? call.input(1).to_integer()
                           : mirrored             ? 2 * (x.dim(axis) - 1)
                                                  : x.dim(axis);
    require(length > 0, "the length of the transform must be positive, got ", length);
    Shape shape = x.shape();
    shape[axis] = onesided_ && !inverse_ ? length / 2 + 1 : length;
    shape.back() = mirrored ? 1 : 2;
    const Tensor& y = call.output(0, x.dtype(), shape);
    Transform{along_axis(x, axis), along_axis(y, axis), length, inverse_, mirrored}.run(call.run);
  }

 private:
  bool inverse_, onesided_;
};

EPKIT_KERNEL(Dft, "DFT");

class Stft final : public Kernel {
 public:
  explicit Stft(const Setup& setup) : onesided_(setup.flag("onesided")) {}

  void run(Call& call) const override {
    // Exporters leave out the last axis of a real signal.
    const Tensor& given = call.input(0);
    const Tensor x = given.rank() == 2 ? given.reshaped({given.dim(0), given.dim(1), 1}) : given;
    require(x.rank() == 3, "expected a signal of rank 3, got ", x.shape());
    check_parts(x);
    require(!onesided_ || x.dim(2) == 1, "a one-sided transform needs real input");
    const int64_t samples = x.dim(1), parts = x.dim(2), hop = call.input(1).to_integer();
    require(hop > 0, "the frame step must be positive, got ", hop);
    const Tensor* window = call.optional_input(2);
    const int64_t length = call.optional_input(3) ? call.input(3).to_integer()
                           : window               ? window->count()
                                                  : samples;
    require(length > 0 && length <= samples, "frames of length ", length,
            " do not fit in a signal of length ", samples);
    require(!window || (window->shape() == Shape{length} && window->dtype() == x.dtype()),
            "the window is not ", x.dtype(), Shape{length});
    const int64_t frames = (samples - length) / hop + 1;
    const Tensor& y =
        call.output(0, x.dtype(), {x.dim(0), frames, onesided_ ? length / 2 + 1 : length, 2});
    const Signals framed{x, length, parts, frames, std::min(hop, samples) * parts, samples * parts};
    Transform{.from = framed, .to = along_axis(y, 2), .length = length, .window = window}.run(
        call.run);
  }

 private:
  bool onesided_;
};

EPKIT_KERNEL(Stft, "STFT");

}  // namespace
}  // namespace epkit
