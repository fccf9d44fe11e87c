// Winograd's method for dense 3 x 3 convolutions. Each tile of m x m outputs takes (m + 2)^2
// products per pair of channels where the direct method takes 9 m^2: a quarter for m = 4.
//
// The method mixes all pixels of a tile and relies on them to cancel again. The rounding error of a
// pixel far larger than its neighbours does not, so such a tile uses the direct method instead.
#include "kernels/convolution/winograd.h"
#include "kernels/primitives/scalar.h"

namespace epkit {
namespace {

using namespace winograd;

constexpr int kMaxPoints = 36;
// With more padding, some windows hold no pixel at all.
constexpr int64_t kMaxPadding = 2;

// The tiles of one convolution, numbered along the rows of each image.
struct Tiles {
  Tiles(Worker& worker, const Convolution& c, int size)
      : size(size),
        down(ceil_div(c.window.output[0], size)),
        across(ceil_div(c.window.output[1], size)),
        count(c.batch * down * across),
        uneven(worker.scratch<bool>(count)) {}

  int64_t image(int64_t tile) const { return tile / (down * across); }
  // Of a tile's first output pixel.
  int64_t top(int64_t tile) const { return tile / across % down * size; }
  int64_t left(int64_t tile) const { return tile % across * size; }

  int64_t size, down, across, count;
  Scratch<bool> uneven;  // Left to the direct method.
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
        zeros_(inputs_),
        direct_(make_gemm_filter(shape, weights, scale)) {
    const auto transform = [&] {
      weights_ = packing::Array<float>(points_ * matrix_size_);
      const int64_t width = simd::table().panel_width;
      for (int64_t column = 0; column < outputs_; column += width) {
        transform_panel(weights, scale, column, std::min(width, outputs_ - column));
      }
    };
    packing::pack_or_restore(transform, weights_, largest_weight_);
    packing::replaces(weights);
  }

  void convolve(Run& run, const Convolution& c) const override {
    const auto wide = [](int64_t padding) { return padding > kMaxPadding; };
    if (c.window.input.count() == 0 || std::ranges::any_of(c.window.pads_before, wide) ||
        std::ranges::any_of(c.window.pads_after, wide)) {
      return direct_->convolve(run, c);
    }
    const Tiles tiles(run, c, size_);
    const int threads = run.threads_for(tiles.count * points_ * (inputs_ * outputs_ / 8.0));
    if (threads > 1 && tiles.count < threads * kMinBlockTiles) {
      convolve_in_phases(run, c, tiles, threads);
    } else {
      convolve_in_blocks(run, c, tiles, threads);
    }
    if (std::ranges::any_of(tiles.uneven.span(), std::identity())) {
      run.parallel(tiles.count / tiles.across, threads, [&](int64_t row, Worker& worker) {
        convolve_uneven(worker, c, tiles, row * tiles.across);
      });
    }
  }

 private:
  void convolve_in_blocks(Run& run, const Convolution& c, const Tiles& tiles, int threads) const {
    const int64_t fitting =
        std::max(kBlockFloats / (points_ * (inputs_ + outputs_)), kMinBlockTiles);
    const int64_t blocks = threads * std::max<int64_t>(tiles.count / (threads * fitting), 1);
    run.parallel(blocks, threads, [&](int64_t block, Worker& worker) {
      const int64_t first = tiles.count * block / blocks;
      const int64_t count = tiles.count * (block + 1) / blocks - first;
      const Points x(worker, points_, count, inputs_);
      const Points y(worker, points_, count, outputs_);
      for (int64_t tile = 0; tile < count; ++tile) {
        transform_input(c, tiles, first + tile, x.at(0, tile), x.stride);
      }
      for (int64_t point = 0; point < points_; ++point) {
        multiply_point(worker, point, x, y, count);
      }
      for (int64_t tile = 0; tile < count; ++tile) {
        transform_output(c, tiles, first + tile, y.at(0, tile), y.stride);
      }
    });
  }

  // With few tiles, reading the weights takes most time, so the threads split the weights instead.
  void convolve_in_phases(Run& run, const Convolution& c, const Tiles& tiles, int threads) const {
    const Points x(run, points_, tiles.count, inputs_);
    const Points y(run, points_, tiles.count, outputs_);
    run.parallel(tiles.count, threads, [&](int64_t tile, Worker&) {
      transform_input(c, tiles, tile, x.at(0, tile), x.stride);
    });
    run.parallel(points_, threads, [&](int64_t point, Worker& worker) {
      multiply_point(worker, point, x, y, tiles.count);
    });
    run.parallel(tiles.count, threads, [&](int64_t tile, Worker&) {
      transform_output(c, tiles, tile, y.at(0, tile), y.stride);
    });
  }

  // For the row of tiles that starts at `first`. Neighbours go together, to share their weights.
  void convolve_uneven(Worker& worker, const Convolution& c, const Tiles& tiles,
                       int64_t first) const {
    const int64_t height = c.window.output[0], width = c.window.output[1];
    const int64_t top = tiles.top(first), bottom = std::min(top + size_, height);
    const bool* const begin = &tiles.uneven[first];
    const bool* const end = begin + tiles.across;
    const bool* stretch = std::find(begin, end, true);
    while (stretch != end) {
      const bool* const stretch_end = std::find(stretch, end, false);
      const int64_t left = (stretch - begin) * size_;
      const int64_t right = std::min((stretch_end - begin) * size_, width);
      for (int64_t row = top; row < bottom; ++row) {
        const int64_t pixel = (tiles.image(first) * height + row) * width + left;
        direct_->convolve_part(worker, {c.window, c.batch, c.x, c.out.at(pixel, 0)}, pixel,
                               right - left);
      }
      stretch = std::find(stretch_end, end, true);
    }
  }

  PackedMatrix matrix(int64_t point) const {
    return {weights_.span().subspan(point * matrix_size_, matrix_size_), inputs_, outputs_};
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
      float* target = first.panel_to_fill(input - within_block, column) + within_block * width;
      const float largest = transforms_.weights(places, width, target, matrix_size_);
      largest_weight_ = greater_of(largest_weight_, largest);
    }
  }

  // Visits the square of `side` pixels at a tile's corner, less `before`, in an image of `size`.
  // Gives each place its pixel in the batch, or -1 outside the image.
  template <class Visit>
  void for_each_place(const Tiles& tiles, int64_t tile, int side, const Shape& before,
                      const Shape& size, Visit visit) const {
    const int64_t image = tiles.image(tile);
    const int64_t top = tiles.top(tile) - before[0];
    const int64_t left = tiles.left(tile) - before[1];
    int place = 0;
    for (int64_t row = top; row < top + side; ++row) {
      for (int64_t column = left; column < left + side; ++column) {
        const bool inside = row >= 0 && row < size[0] && column >= 0 && column < size[1];
        visit(place++, inside ? (image * size[0] + row) * size[1] + column : -1);
      }
    }
  }

  void transform_input(const Convolution& c, const Tiles& tiles, int64_t tile, float* points,
                       int64_t stride) const {
    const float* places[kMaxPoints];
    for_each_place(tiles, tile, size_ + 2, c.window.pads_before, c.window.input,
                   [&](int place, int64_t pixel) {
                     places[place] = pixel < 0 ? zeros_.data() : c.x + pixel * inputs_;
                   });
    const float largest = transforms_.input(places, inputs_, points, stride);
    tiles.uneven[tile] =
        is_uneven(largest, least_of_centre(c, tiles, tile), largest_weight_ * inputs_);
  }

  // A lower bound on the largest magnitude in each window of a tile. Every window holds one of the
  // four pixels at the tile's centre, or the nearest pixel to it that is not padding.
  float least_of_centre(const Convolution& c, const Tiles& tiles, int64_t tile) const {
    const int64_t height = c.window.input[0], width = c.window.input[1];
    const int64_t top = tiles.top(tile) - c.window.pads_before[0] + size_ / 2;
    const int64_t left = tiles.left(tile) - c.window.pads_before[1] + size_ / 2;
    const float* image = c.x + tiles.image(tile) * height * width * inputs_;
    float least = INFINITY;
    for (const int64_t row : {top, top + 1}) {
      for (const int64_t column : {left, left + 1}) {
        const int64_t pixel = std::clamp<int64_t>(row, 0, height - 1) * width +
                              std::clamp<int64_t>(column, 0, width - 1);
        least = std::min(least, simd::table().largest_magnitude(image + pixel * inputs_, inputs_));
      }
    }
    return least;
  }

  void multiply_point(Worker& worker, int64_t point, const Points& x, const Points& y,
                      int64_t tiles) const {
    gemm(worker, MatrixRows({x.at(point, 0), tiles, inputs_, inputs_}), tiles, matrix(point),
         {y.at(point, 0), outputs_});
  }

  void transform_output(const Convolution& c, const Tiles& tiles, int64_t tile, const float* points,
                        int64_t stride) const {
    // Skip a tile that is left to the direct method: writing it could overwrite its residual.
    if (tiles.uneven[tile]) {
      return;
    }
    int64_t offsets[kMaxPoints];
    for_each_place(tiles, tile, size_, {0, 0}, c.window.output,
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
  float largest_weight_ = 0;
  std::vector<float> zeros_;
  std::unique_ptr<Filter> direct_;
};

}  // namespace

std::unique_ptr<Filter> make_winograd_filter(const FilterShape& shape, const float* weights,
                                             const float* scale, int size) {
  if (shape.kernel != Shape{3, 3} && size == 4) {
    return make_line_winograd_filter(shape, weights, scale);
  }
  if (shape.groups != 1 || shape.kernel != Shape{3, 3} || (size != 2 && size != 4)) {
    throw std::logic_error("Winograd's method was chosen for a filter that it does not fit");
  }
  return std::make_unique<WinogradFilter>(shape, weights, scale, size);
}

}  // namespace epkit
