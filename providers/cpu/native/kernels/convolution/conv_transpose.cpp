// Transposed convolution of a channels-last input: one product gives each input pixel's
// contribution through every tap, and each output pixel then sums those that land on it.
#include "kernels/convolution/filter.h"
#include "kernels/primitives/epilogue.h"
#include "kernels/primitives/float_kernel.h"

namespace epkit {
namespace {

enum Input { kX, kWeights, kBias };

// A piece of a line stays in the first-level cache while every tap is added to it.
constexpr int64_t kPieceElements = 2048;

// A line runs along the last axis. Finds the output lines of the equivalent forward convolution
// that read its input line at `position`, each with its tap on the other axes.
void collect_sources(const Window& window, const Shape& position, int axis, Tap outer,
                     std::vector<Tap>& sources) {
  if (axis + 1 == window.rank()) {
    sources.push_back(outer);
    return;
  }
  const int64_t stride = window.strides[axis];
  const int64_t dilation = window.dilations[axis];
  const int64_t padded = position[axis] + window.pads_before[axis];
  const int64_t reach = (window.kernel[axis] - 1) * dilation;
  int64_t pixel = std::min(padded / stride, window.output[axis] - 1);
  for (int64_t gap = padded - pixel * stride; pixel >= 0 && gap <= reach; --pixel, gap += stride) {
    if (gap % dilation != 0) {
      continue;
    }
    const Tap tap{outer.index * window.kernel[axis] + gap / dilation,
                  outer.pixel * window.output[axis] + pixel};
    collect_sources(window, position, axis + 1, tap, sources);
  }
}

// The weights are [inputs, outputs per group, kernel...], so FilterShape has the roles swapped.
struct Sizes {
  explicit Sizes(const FilterShape& swapped)
      : groups(swapped.groups),
        group_inputs(swapped.group_outputs),
        group_outputs(swapped.group_inputs),
        kernel(swapped.kernel),
        taps(kernel.count()) {}

  int64_t inputs() const { return groups * group_inputs; }
  int64_t outputs() const { return groups * group_outputs; }
  int64_t group_columns() const { return taps * group_outputs; }

  int64_t groups, group_inputs, group_outputs;
  Shape kernel;
  int64_t taps;
};

// From [input, output, tap] to [input, tap, output].
template <class T>
HeapArray<T> taps_before_outputs(const Sizes& sizes, const Tensor& weights) {
  HeapArray<T> reordered(weights.count());
  const T* source = weights.data<T>();
  for (int64_t row = 0; row < weights.count(); row += sizes.group_columns()) {
    for (int64_t output = 0; output < sizes.group_outputs; ++output) {
      for (int64_t tap = 0; tap < sizes.taps; ++tap) {
        reordered.data()[row + tap * sizes.group_outputs + output] = *source++;
      }
    }
  }
  return reordered;
}

template <class T>
Matrix<T> group_weights(const Sizes& sizes, const HeapArray<T>& reordered, int64_t group) {
  const int64_t columns = sizes.group_columns();
  return {reordered.data() + group * sizes.group_inputs * columns, sizes.group_inputs, columns,
          columns};
}

template <class T>
void add_rows(const T* terms, int64_t terms_stride, T* __restrict sums, int64_t sums_stride,
              int64_t rows, int64_t columns) {
  if (columns == 1) {  // Common for masks and waveforms. A loop per row would be slow.
    for (int64_t row = 0; row < rows; ++row) {
      sums[row * sums_stride] += terms[row * terms_stride];
    }
    return;
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      sums[row * sums_stride + column] += terms[row * terms_stride + column];
    }
  }
}

// Sums the contributions into the result, a piece of a line at a time.
template <class T>
struct Summation {
  const Window& window;
  const Sizes& sizes;
  const T* contributions;
  const T* bias;
  T* y;

  void sum_pixels(int64_t begin, int64_t end) const {
    const int64_t width = window.input.back();
    const int64_t most = ceil_div(kPieceElements, sizes.outputs());
    std::vector<Tap> sources;
    while (begin < end) {
      const int64_t first = begin % width;
      const int64_t count = std::min({end - begin, width - first, most});
      T* const piece = y + begin * sizes.outputs();
      std::fill_n(piece, count * sizes.outputs(), T{});
      find_sources(begin / width, sources);
      for (const Tap& source : sources) {
        for (int64_t tap = 0; tap < window.kernel.back(); ++tap) {
          add_tap(source, tap, first, count, piece);
        }
      }
      if (bias) {
        add_rows(bias, 0, piece, sizes.outputs(), count, sizes.outputs());
      }
      begin += count;
    }
  }

 private:
  void find_sources(int64_t line, std::vector<Tap>& sources) const {
    Shape position = window.input;
    for (int axis = window.rank() - 2; axis >= 0; --axis) {
      position[axis] = line % window.input[axis];
      line /= window.input[axis];
    }
    sources.clear();
    collect_sources(window, position, 0, {0, line}, sources);
  }

  // Through one tap of the last axis, the source's pixels land a stride apart.
  void add_tap(const Tap& source, int64_t tap, int64_t first, int64_t count, T* piece) const {
    const int64_t stride = window.strides.back();
    const int64_t origin = tap * window.dilations.back() - window.pads_before.back() - first;
    const auto pixels_before = [&](int64_t place) {
      return std::min(ceil_div(std::max<int64_t>(place - origin, 0), stride), window.output.back());
    };
    const int64_t pixel = pixels_before(0);
    const int64_t pixels = pixels_before(count) - pixel;
    if (pixels == 0) {
      return;
    }
    const int64_t terms_stride = sizes.groups * sizes.group_columns();
    const T* terms = contributions + (source.pixel * window.output.back() + pixel) * terms_stride +
                     (source.index * window.kernel.back() + tap) * sizes.group_outputs;
    T* sums = piece + (origin + pixel * stride) * sizes.outputs();
    for (int64_t group = 0; group < sizes.groups; ++group) {
      add_rows(terms + group * sizes.group_columns(), terms_stride,
               sums + group * sizes.group_outputs, std::min(stride, count) * sizes.outputs(),
               pixels, sizes.group_outputs);
    }
  }
};

class ConvTranspose final : public FloatKernel<ConvTranspose> {
 public:
  explicit ConvTranspose(Setup& setup)
      : options_(setup),
        groups_(setup.integer("group")),
        output_padding_(setup.shape("output_padding")),
        output_size_(setup.shape("output_shape")),
        precision_(precision_of(setup)) {
    const Tensor* weights = setup.constant(kWeights);
    if (weights && weights->dtype() == DType::kFloat) {
      sizes_.emplace(FilterShape(weights->shape(), groups_));
      packing::replaces(weights->raw());
      const HeapArray<float> reordered = packing::replaying()
                                             ? HeapArray<float>(weights->count())
                                             : taps_before_outputs<float>(*sizes_, *weights);
      for (int64_t group = 0; group < groups_; ++group) {
        packed_.emplace_back(group_weights(*sizes_, reordered, group), nullptr, precision_);
      }
      setup.consume(kWeights);
    }
  }

  template <class T>
  void run_as(Call& call) const {
    const Tensor& x = call.input(kX);
    const Sizes sizes =
        sizes_ ? *sizes_ : Sizes(FilterShape(call.input(kWeights).shape(), groups_));
    // Some exporters put the batch and the channels into output_shape too.
    const Shape wanted = output_size_.rank() == x.rank() && x.rank() > 2
                             ? output_size_.slice(2, x.rank())
                             : output_size_;
    const Window window = options_.unslide(x.shape(), sizes.kernel, output_padding_, wanted);
    require(x.dim(-1) == sizes.inputs(), "the input has ", x.dim(-1),
            " channels, but the weights are for ", sizes.inputs());
    Shape y_shape = window.input;
    y_shape.insert(0, x.dim(0));
    y_shape.push_back(sizes.outputs());
    const T* bias = per_channel<T>(call.optional_input(kBias), sizes.outputs(), "bias");
    const Tensor& y = call.output(0, x.dtype(), y_shape);
    if (y.empty()) {
      return;
    }
    const Shape contributions_shape{x.shape().count(0, x.rank() - 1), sizes.groups,
                                    sizes.group_columns()};
    const Tensor contributions = call.run.temporary(x.dtype(), contributions_shape);
    contribute<T>(call, sizes, contributions);
    const Summation<T> summation{window, sizes, contributions.data<T>(), bias, y.raw<T>()};
    call.run.parallel_ranges(y.count() / sizes.outputs(), sizes.outputs() + 2,
                             [&](int64_t begin, int64_t end) { summation.sum_pixels(begin, end); });
  }

 private:
  template <class T>
  void contribute(Call& call, const Sizes& sizes, const Tensor& contributions) const {
    const int64_t pixels = contributions.dim(0);
    const int64_t stride = sizes.groups * sizes.group_columns();
    const bool packed = std::is_same_v<T, float> && sizes_;
    const auto reordered =
        packed ? HeapArray<T>() : taps_before_outputs<T>(sizes, call.input(kWeights));
    for (int64_t group = 0; group < sizes.groups; ++group) {
      const Matrix<T> x{call.input(kX).data<T>() + group * sizes.group_inputs, pixels,
                        sizes.group_inputs, sizes.inputs()};
      T* target = contributions.data<T>() + group * sizes.group_columns();
      if (!packed) {
        multiply(call.run, x, group_weights(sizes, reordered, group), target, stride, false,
                 precision_);
      } else if constexpr (std::is_same_v<T, float>) {
        gemm(call.run, MatrixRows(x), pixels, packed_[group], {target, stride});
      }
    }
  }

  WindowOptions options_;
  int64_t groups_;
  Shape output_padding_, output_size_;
  Precision precision_;
  std::optional<Sizes> sizes_;
  std::vector<PackedWeights> packed_;
};

EPKIT_KERNEL(ConvTranspose, "ConvTranspose");

}  // namespace
}  // namespace epkit
