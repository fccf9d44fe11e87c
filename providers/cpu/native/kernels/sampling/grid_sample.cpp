// GridSample, over any number of spatial axes.
#include <array>
#include <numeric>

#include "kernels/sampling/filters.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

enum class Padding { kZeros, kBorder, kReflection };

// Points are located once, this many at a time, and then sampled in every channel.
constexpr int64_t kPointsPerTask = 256;
constexpr int kMaxSpatialRank = 6;
constexpr double kCubicSlope = -0.75;

double reflected(double x, double low, double high) {
  if (x >= low && x <= high) {
    return x;
  }
  const double period = 2 * (high - low);
  const double phase = period > 0 ? std::fmod(std::abs(x - low), period) : 0;
  return low + std::min(phase, period - phase);
}

// The inputs that one point reads. Those in the zero padding are left out.
struct Footprint {
  int64_t count = 0;
  int64_t* offsets;
  double* weights;
};

// Two neighbours on an axis and their weights, and four in a plane.
struct Pair {
  int64_t first;
  float low, high;
};

using Quad = float __attribute__((vector_size(4 * sizeof(float))));

struct Square {
  Quad weights;
  int64_t offset;
};

class GridSample final : public Kernel {
 public:
  explicit GridSample(const Setup& setup)
      : interpolation_(setup.choice<Interpolation>("mode", {"nearest", "linear", "cubic"})),
        padding_(setup.choice<Padding>("padding_mode", {"zeros", "border", "reflection"})),
        align_corners_(setup.flag("align_corners")) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Tensor& grid = call.input(1);
    const int rank = x.rank() - 2;
    require(rank >= 1 && grid.rank() == x.rank() && grid.dim(0) == x.dim(0) && grid.dim(-1) == rank,
            "the grid ", grid.shape(), " does not fit the input ", x.shape());
    require(rank <= kMaxSpatialRank, "at most ", kMaxSpatialRank, " axes can be sampled");
    require(grid.dtype() == DType::kFloat || grid.dtype() == DType::kDouble,
            "the grid cannot be of type ", grid.dtype());
    Shape shape = x.shape().slice(0, 2);
    shape.extend(grid.shape().slice(1, rank + 1));
    require(!x.empty() || shape.count() == 0, "cannot sample the empty ", x.shape());
    const Tensor& y = call.output(0, x.dtype(), shape);
    if (y.empty()) {
      return;
    }
    if (interpolation_ == Interpolation::kNearest) {
      dispatch_by_size(x.dtype(), [&]<class T>() { sample(call.run, x, grid, y, pick<T>); });
    } else if (interpolation_ == Interpolation::kLinear && rank == 2 &&
               x.dtype() == DType::kFloat && grid.dtype() == DType::kFloat && x.dim(2) > 1 &&
               x.dim(3) > 1) {
      sample_bilinear(call.run, x, grid, y);
    } else {
      dispatch(Floats{}, x.dtype(), [&]<class T>() { sample(call.run, x, grid, y, blend<T>); });
    }
  }

 private:
  using Reader = void (*)(const std::byte* plane, std::span<const Footprint> points, std::byte* y);

  template <class T>
  static void pick(const std::byte* plane, std::span<const Footprint> points, std::byte* y) {
    T* target = reinterpret_cast<T*>(y);
    for (const Footprint& point : points) {
      *target++ = point.count ? reinterpret_cast<const T*>(plane)[point.offsets[0]] : T{};
    }
  }

  template <class T>
  static void blend(const std::byte* plane, std::span<const Footprint> points, std::byte* y) {
    T* target = reinterpret_cast<T*>(y);
    for (const Footprint& point : points) {
      const auto term = [&](int64_t tap) {
        return point.weights[tap] * reinterpret_cast<const T*>(plane)[point.offsets[tap]];
      };
      double sum = 0;
      if (point.count == 4) {  // Bilinear, away from the edges.
        sum = (term(0) + term(1)) + (term(2) + term(3));
      } else {
        for (int64_t tap = 0; tap < point.count; ++tap) {
          sum += term(tap);
        }
      }
      *target++ = static_cast<T>(sum);
    }
  }

  int taps_per_axis() const { return 1 << static_cast<int>(interpolation_); }

  void sample(Run& run, const Tensor& x, const Tensor& grid, const Tensor& y, Reader read) const {
    const Shape space = x.shape().slice(2, x.rank());
    const int64_t channels = x.dim(1), points = y.shape().count(2, y.rank());
    const int64_t plane = space.count(), size = size_of(x.dtype());
    const int64_t taps = Shape::filled(space.rank(), taps_per_axis()).count();
    const int64_t blocks = ceil_div(points, kPointsPerTask);
    const int threads = run.threads_for(1.0 * x.dim(0) * points * taps * (channels + 8));
    run.parallel(x.dim(0) * blocks, threads, [&](int64_t task, Worker& worker) {
      const int64_t image = task / blocks, first = task % blocks * kPointsPerTask;
      const int64_t count = std::min(kPointsPerTask, points - first);
      const Scratch<int64_t> offsets = worker.scratch<int64_t>(count * taps);
      const Scratch<double> weights = worker.scratch<double>(count * taps);
      std::array<Footprint, kPointsPerTask> footprints;
      for (int64_t i = 0; i < count; ++i) {
        footprints[i] = {0, &offsets[i * taps], &weights[i * taps]};
        locate(grid, image * points + first + i, space, footprints[i]);
      }
      for (int64_t channel = image * channels; channel < (image + 1) * channels; ++channel) {
        read(x.raw() + channel * plane * size, std::span(footprints).first(count),
             y.raw() + (channel * points + first) * size);
      }
    });
  }

  // The usual case. Each point reads a square of pixels, which is pushed inside the image.
  void sample_bilinear(Run& run, const Tensor& x, const Tensor& grid, const Tensor& y) const {
    const int64_t channels = x.dim(1), height = x.dim(2), width = x.dim(3);
    const int64_t points = y.dim(2) * y.dim(3), blocks = ceil_div(points, kPointsPerTask);
    const int threads = run.threads_for(2.0 * x.dim(0) * points * (channels + 8));
    run.parallel(x.dim(0) * blocks, threads, [&](int64_t task, Worker&) {
      const int64_t image = task / blocks, first = task % blocks * kPointsPerTask;
      const int64_t count = std::min(kPointsPerTask, points - first);
      const float* units = grid.raw<float>() + 2 * (image * points + first);
      Square squares[kPointsPerTask];
      for (int64_t i = 0; i < count; ++i) {
        const Pair across = pair_at(units[2 * i], width), down = pair_at(units[2 * i + 1], height);
        squares[i] = {Quad{across.low, across.high, across.low, across.high} *
                          Quad{down.low, down.low, down.high, down.high},
                      down.first * width + across.first};
      }
      for (int64_t channel = image * channels; channel < (image + 1) * channels; ++channel) {
        const float* plane = x.raw<float>() + channel * height * width;
        float* target = y.raw<float>() + channel * points + first;
        for (int64_t i = 0; i < count; ++i) {
          const float* corner = plane + squares[i].offset;
          const Quad weights = squares[i].weights;
          const Quad pixels{corner[0], corner[1], corner[width], corner[width + 1]};
          // A pixel with zero weight may be NaN, which must not reach the result.
          const Quad terms = weights != 0 ? weights * pixels : Quad{};
          target[i] = (terms[0] + terms[2]) + (terms[1] + terms[3]);
        }
      }
    });
  }

  Pair pair_at(float unit, int64_t length) const {
    double x = within_reach(to_pixels(unit, length), length);
    if (padding_ != Padding::kZeros) {
      x = std::clamp<double>(x, 0, length - 1);
    }
    const int64_t first = std::clamp<int64_t>(static_cast<int64_t>(x), 0, length - 2);
    return {first, static_cast<float>(linear_weight(x - first)),
            static_cast<float>(linear_weight(x - first - 1))};
  }

  // The footprint is the product of the taps along each axis.
  void locate(const Tensor& grid, int64_t point, const Shape& space, Footprint& all) const {
    all.count = 1;
    all.offsets[0] = 0;
    all.weights[0] = 1;
    for (int axis = 0; axis < space.rank(); ++axis) {
      const int64_t at = (point + 1) * space.rank() - 1 - axis;
      int64_t positions[4];
      double weights[4];
      Footprint along{0, positions, weights};
      locate_on_axis(grid.dtype() == DType::kFloat ? to_pixels(grid.raw<float>()[at], space[axis])
                                                   : to_pixels(grid.raw<double>()[at], space[axis]),
                     space[axis], along);
      for (int64_t old = all.count - 1; old >= 0; --old) {
        for (int64_t tap = along.count - 1; tap >= 0; --tap) {
          all.offsets[old * along.count + tap] = all.offsets[old] * space[axis] + positions[tap];
          all.weights[old * along.count + tap] = all.weights[old] * weights[tap];
        }
      }
      all.count *= along.count;
    }
  }

  // In the grid's own precision, which decides the ties between nearest pixels.
  template <class T>
  double to_pixels(T unit, int64_t length) const {
    return align_corners_ ? (unit + 1) / 2 * (length - 1) : ((unit + 1) * length - 1) / 2;
  }

  double mirrored(double x, int64_t length) const {
    const double margin = align_corners_ ? 0 : 0.5;
    return padding_ == Padding::kReflection ? reflected(x, -margin, length - 1 + margin) : x;
  }

  // Clamps a coordinate to where every tap is padding already. NaN is sent there too.
  double within_reach(double x, int64_t length) const {
    return std::min(std::max(-4.0, mirrored(x, length)), length + 3.0);
  }

  void locate_on_axis(double x, int64_t length, Footprint& along) const {
    x = within_reach(x, length);
    const int count = taps_per_axis();
    const int64_t first = count == 1 ? std::llrint(x) : static_cast<int64_t>(x + 4) - 3 - count / 2;
    for (int64_t tap = first; tap < first + count; ++tap) {
      int64_t position = tap;
      if (position < 0 || position >= length) {
        if (padding_ == Padding::kZeros) {
          continue;
        }
        position = std::clamp<int64_t>(static_cast<int64_t>(mirrored(tap, length)), 0, length - 1);
      }
      along.offsets[along.count] = position;
      along.weights[along.count++] =
          count == 4 ? cubic_weight(tap - x, kCubicSlope) : linear_weight(tap - x);
    }
  }

  Interpolation interpolation_;
  Padding padding_;
  bool align_corners_;
};

EPKIT_KERNEL(GridSample, "GridSample");

// The grid of an affine map, for any number of axes.
class AffineGrid final : public Kernel {
 public:
  explicit AffineGrid(const Setup& setup) : align_corners_(setup.flag("align_corners")) {}

  void run(Call& call) const override {
    const Tensor& theta = call.input(0);
    const Shape size = call.input(1).to_shape();
    const int rank = size.rank() - 2;
    require(rank >= 1 && theta.shape() == Shape{size[0], rank, rank + 1}, "theta of shape ",
            theta.shape(), " does not fit the size ", size);
    Shape shape = size;
    shape.erase(1);
    shape.push_back(rank);
    const Tensor& grid = call.output(0, theta.dtype(), shape);
    if (!grid.empty()) {
      dispatch(Floats{}, theta.dtype(), [&]<class T>() { fill(call.run, theta.raw<T>(), grid); });
    }
  }

 private:
  template <class T>
  void fill(Run& run, const T* theta, const Tensor& grid) const {
    const int rank = grid.rank() - 2;
    const int64_t width = grid.shape()[rank];
    const auto unit = [&](int64_t index, int64_t length) {
      return align_corners_ ? 2.0 * index / std::max<int64_t>(length - 1, 1) - 1
                            : (2.0 * index + 1) / length - 1;
    };
    const Scratch<double> across = run.scratch<double>(width);
    for (int64_t column = 0; column < width; ++column) {
      across[column] = unit(column, width);
    }
    run.parallel_ranges(
        grid.count() / rank / width, 1.0 * width * rank, [&](int64_t begin, int64_t end) {
          for (int64_t row = begin; row < end; ++row) {
            double position[kMaxRank];  // The innermost axis first.
            int64_t rest = row;
            for (int axis = 1; axis < rank; ++axis) {
              const int64_t length = grid.shape()[rank - axis];
              position[axis] = unit(rest % length, length);
              rest /= length;
            }
            for (int i = 0; i < rank; ++i) {
              const T* map = theta + (rest * rank + i) * (rank + 1);
              const double slope = map[0];
              const double base =
                  std::inner_product(map + 1, map + rank, position + 1, double{map[rank]});
              T* y = grid.raw<T>() + row * width * rank + i;
              for (int64_t column = 0; column < width; ++column) {
                y[column * rank] = static_cast<T>(base + slope * across[column]);
              }
            }
          }
        });
  }

  bool align_corners_;
};

EPKIT_KERNEL(AffineGrid, "AffineGrid");

}  // namespace
}  // namespace epkit
