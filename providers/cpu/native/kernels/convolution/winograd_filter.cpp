// Winograd's method for dense 3 x 3 convolutions. Each tile of m x m outputs takes (m + 2)^2
// products per pair of channels where the direct method takes 9 m^2: a quarter for m = 4.
#include "kernels/convolution/filter.h"

namespace epkit {
namespace {

constexpr int kMaxPoints = 36;
// Enough rows for a product to hide the reading of its weights.
constexpr int64_t kMinBlockTiles = 24;
// A block's transformed inputs and outputs should stay in the second-level cache.
constexpr int64_t kBlockFloats = 96 << 10;
// Keeps the points of a tile from competing for one cache set.
constexpr int64_t kSkew = 16;

// The transformed tiles of a block: for each point, a matrix with a row per tile.
struct Points {
  static int64_t stride_for(int64_t tiles, int64_t channels) {
    return round_up(tiles * channels, 2 * kSkew) + kSkew;
  }

  Points(float* data, int64_t tiles, int64_t channels)
      : data(data), channels(channels), stride(stride_for(tiles, channels)) {}

  float* at(int64_t point, int64_t tile) const { return data + point * stride + tile * channels; }

  float* data;
  int64_t channels, stride;
};

class WinogradFilter final : public Filter {
 public:
  WinogradFilter(const FilterShape& shape, const float* weights, const float* scale, int size)
      : size_(size),
        points_((size + 2) * (size + 2)),
        inputs_(shape.inputs()),
        outputs_(shape.outputs()),
        transforms_(size == 2 ? simd::table().winograd2 : simd::table().winograd4),
        matrix_size_(PackedMatrix::size(inputs_, outputs_)),
        zeros_(inputs_) {
    const auto transform = [&] {
      weights_ = packing::Array<float>(points_ * matrix_size_);
      const int64_t width = simd::table().panel_width;
      for (int64_t column = 0; column < outputs_; column += width) {
        transform_panel(weights, scale, column, std::min(width, outputs_ - column));
      }
    };
    packing::pack_or_restore(transform, weights_);
    packing::replaces(weights);
  }

  void convolve(Run& run, const Convolution& c) const override {
    const Shape grid{c.batch, ceil_div(c.window.output[0], size_),
                     ceil_div(c.window.output[1], size_)};
    const int64_t tiles = grid.count();
    const int threads = run.threads_for(tiles * points_ * (inputs_ * outputs_ / 8.0));
    if (threads > 1 && tiles < threads * kMinBlockTiles) {
      return convolve_in_phases(run, c, grid, threads);
    }
    const int64_t fitting =
        std::max(kBlockFloats / (points_ * (inputs_ + outputs_)), kMinBlockTiles);
    const int64_t blocks = threads * std::max<int64_t>(tiles / (threads * fitting), 1);
    const int64_t most = ceil_div(tiles, blocks);
    const int64_t input_floats = points_ * Points::stride_for(most, inputs_);
    const int64_t output_floats = points_ * Points::stride_for(most, outputs_);
    const auto scratch = run.per_thread<float>(threads, input_floats + output_floats);
    run.parallel(blocks, threads, [&](int64_t block, int thread) {
      const int64_t first = tiles * block / blocks;
      const int64_t count = tiles * (block + 1) / blocks - first;
      const Points x(scratch[thread], count, inputs_);
      const Points y(scratch[thread] + input_floats, count, outputs_);
      for (int64_t tile = 0; tile < count; ++tile) {
        transform_input(c, grid, first + tile, x.at(0, tile), x.stride);
      }
      for (int64_t point = 0; point < points_; ++point) {
        multiply_point(point, x, y, count);
      }
      for (int64_t tile = 0; tile < count; ++tile) {
        transform_output(c, grid, first + tile, y.at(0, tile), y.stride);
      }
    });
  }

 private:
  // With few tiles the time goes into reading weights, so the threads share those out instead.
  void convolve_in_phases(Run& run, const Convolution& c, const Shape& grid, int threads) const {
    const int64_t tiles = grid.count();
    const auto input_floats = run.scratch<float>(points_ * Points::stride_for(tiles, inputs_));
    const auto output_floats = run.scratch<float>(points_ * Points::stride_for(tiles, outputs_));
    const Points x(input_floats.data(), tiles, inputs_);
    const Points y(output_floats.data(), tiles, outputs_);
    run.parallel(tiles, threads, [&](int64_t tile, int) {
      transform_input(c, grid, tile, x.at(0, tile), x.stride);
    });
    run.parallel(points_, threads, [&](int64_t point, int) { multiply_point(point, x, y, tiles); });
    run.parallel(tiles, threads, [&](int64_t tile, int) {
      transform_output(c, grid, tile, y.at(0, tile), y.stride);
    });
  }

  PackedMatrix matrix(int64_t point) const {
    return {weights_.data() + point * matrix_size_, inputs_, outputs_};
  }

  void transform_panel(const float* weights, const float* scale, int64_t column, int64_t columns) {
    const int64_t width = round_up(columns, simd::table().lanes);
    std::vector<float> taps(inputs_ * 9 * width);  // [input, tap, output]
    simd::table().transpose(weights + column * inputs_ * 9, inputs_ * 9, taps.data(), width,
                            columns, inputs_ * 9);
    const PackedMatrix first = matrix(0);
    for (int64_t input = 0; input < inputs_; ++input) {
      const float* places[9];
      for (int tap = 0; tap < 9; ++tap) {
        float* row = taps.data() + (input * 9 + tap) * width;
        if (scale) {
          std::transform(row, row + columns, scale + column, row, std::multiplies());
        }
        places[tap] = row;
      }
      const int64_t within_block = input % first.block_depth();
      float* target = first.panel(input - within_block, column) + within_block * width;
      transforms_.weights(places, width, target, matrix_size_);
    }
  }

  // Visits the square of `side` pixels at a tile's corner, less `before`, in an image of `size`.
  // Gives each place its pixel in the batch, or -1 outside the image.
  template <class Visit>
  void for_each_place(const Shape& grid, int64_t tile, int side, const Shape& before,
                      const Shape& size, Visit visit) const {
    const int64_t image = tile / (grid[1] * grid[2]);
    const int64_t top = tile / grid[2] % grid[1] * size_ - before[0];
    const int64_t left = tile % grid[2] * size_ - before[1];
    int place = 0;
    for (int64_t row = top; row < top + side; ++row) {
      for (int64_t column = left; column < left + side; ++column) {
        const bool inside = row >= 0 && row < size[0] && column >= 0 && column < size[1];
        visit(place++, inside ? (image * size[0] + row) * size[1] + column : -1);
      }
    }
  }

  void transform_input(const Convolution& c, const Shape& grid, int64_t tile, float* points,
                       int64_t stride) const {
    const float* places[kMaxPoints];
    for_each_place(grid, tile, size_ + 2, c.window.pads_before, c.window.input,
                   [&](int place, int64_t pixel) {
                     places[place] = pixel < 0 ? zeros_.data() : c.x + pixel * inputs_;
                   });
    transforms_.input(places, inputs_, points, stride);
  }

  void multiply_point(int64_t point, const Points& x, const Points& y, int64_t tiles) const {
    gemm_serial(MatrixRows({x.at(point, 0), tiles, inputs_, inputs_}), tiles, matrix(point),
                {y.at(point, 0), outputs_});
  }

  void transform_output(const Convolution& c, const Shape& grid, int64_t tile, const float* points,
                        int64_t stride) const {
    int64_t offsets[kMaxPoints];
    for_each_place(grid, tile, size_, {0, 0}, c.window.output,
                   [&](int place, int64_t pixel) { offsets[place] = pixel * outputs_; });
    transforms_.output({.points = points,
                        .stride = stride,
                        .channels = outputs_,
                        .offsets = offsets,
                        .y = c.out.c,
                        .bias = c.out.bias,
                        .residual = c.out.residual,
                        .activation = c.out.activation});
  }

  int size_;
  int64_t points_, inputs_, outputs_;
  simd::WinogradTransforms transforms_;
  int64_t matrix_size_;
  packing::Array<float> weights_;  // A packed matrix per point.
  std::vector<float> zeros_;
};

}  // namespace

std::unique_ptr<Filter> make_winograd_filter(const FilterShape& shape, const float* weights,
                                             const float* scale, int size) {
  if (shape.groups != 1 || shape.kernel != Shape{3, 3} || (size != 2 && size != 4)) {
    throw std::logic_error("Winograd's method was chosen for a filter that it does not fit");
  }
  return std::make_unique<WinogradFilter>(shape, weights, scale, size);
}

}  // namespace epkit
