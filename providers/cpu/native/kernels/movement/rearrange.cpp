// Operators on the last two axes: moving blocks between space and depth, and keeping a triangle.
#include <cstring>

#include "kernels/movement/outputs.h"
#include "kernels/primitives/strided_copy.h"

namespace epkit {
namespace {

// Both directions copy between the same two views, of [batch, channel, row, row in block, column,
// column in block].
class MoveBlocks final : public Kernel {
 public:
  explicit MoveBlocks(const Setup& setup)
      : to_space_(setup.kernel() == "DepthToSpace"),
        channel_major_(setup.choice<bool>("mode", {"DCR", "CRD"})),
        block_(setup.integer("blocksize")) {
    require(block_ > 0, "the block size must be positive, not ", block_);
  }

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Shape& in = x.shape();
    require(x.rank() == 4, "expected four axes, got the shape ", in);
    const int64_t area = checked_mul(block_, block_);
    require(to_space_ ? in[1] % area == 0 : in[2] % block_ == 0 && in[3] % block_ == 0,
            "the shape ", in, " does not divide into blocks of size ", block_);
    const int64_t channels = to_space_ ? in[1] / area : in[1];
    const int64_t rows = to_space_ ? in[2] : in[2] / block_;
    const int64_t columns = to_space_ ? in[3] : in[3] / block_;
    const Shape blocks = {in[0], channels, rows, block_, columns, block_};
    blocks.count();  // So that no product below overflows.
    const Shape space_strides = blocks.strides();
    const Shape depth_strides =
        channel_major_ ? permuted(Shape{in[0], channels, block_, block_, rows, columns}.strides(),
                                  {0, 1, 4, 2, 5, 3})
                       : permuted(Shape{in[0], block_, block_, channels, rows, columns}.strides(),
                                  {0, 3, 4, 1, 5, 2});
    if (to_space_) {
      const Shape shape = {in[0], channels, rows * block_, columns * block_};
      copy(call.run, blocks, {x, depth_strides}, {call.output(0, x.dtype(), shape), space_strides});
    } else {
      const Shape shape = {in[0], channels * area, rows, columns};
      copy(call.run, blocks, {x, space_strides}, {call.output(0, x.dtype(), shape), depth_strides});
    }
  }

 private:
  // With whole rows innermost, since blocks are short.
  static void copy(Run& run, const Shape& blocks, const Strided& source, const Strided& target) {
    const Shape order = {0, 1, 2, 3, 5, 4};
    strided_copy(run, permuted(blocks, order), {source.tensor, permuted(source.strides, order)},
                 {target.tensor, permuted(target.strides, order)});
  }

  bool to_space_, channel_major_;
  int64_t block_;
};

class Trilu final : public Kernel {
 public:
  explicit Trilu(const Setup& setup) : upper_(setup.flag("upper")) {}

  void run(Call& call) const override {
    const int64_t rows = call.input(0).dim(-2);
    const int64_t columns = call.input(0).dim(-1);
    const int64_t asked = call.optional_input(1) ? call.input(1).to_integer() : 0;
    const int64_t diagonal = std::clamp(asked, -rows, columns);
    const Tensor& y = output_to_edit(call);
    if (y.empty()) {
      return;
    }
    const int64_t size = size_of(y.dtype());
    call.run.parallel_ranges(y.count() / columns, columns / 8.0, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t split = std::clamp<int64_t>(row % rows + diagonal + !upper_, 0, columns);
        const int64_t first = upper_ ? 0 : split;
        const int64_t count = upper_ ? split : columns - split;
        std::memset(y.raw() + (row * columns + first) * size, 0, count * size);
      }
    });
  }

 private:
  bool upper_;
};

EPKIT_KERNEL(MoveBlocks, "DepthToSpace", "SpaceToDepth");
EPKIT_KERNEL(Trilu, "Trilu");

}  // namespace
}  // namespace epkit
