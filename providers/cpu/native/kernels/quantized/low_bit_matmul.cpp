// MatMulNBits: floats times weights of 2, 4 or 8 bits, which stay that small in memory.
#include <cstring>

#include "kernels/primitives/epilogue.h"
#include "kernels/primitives/gemm.h"
#include "simd/quantized_table.h"

namespace epkit {
namespace {

enum Input { kA, kB, kBias, kResidual, kScales, kZeros };

// With more rows than this, turning a panel into floats once beats unpacking it for each row.
constexpr int64_t kMaxRowsUnexpanded = 2;
constexpr int64_t kExpandedDepth = 256;
constexpr int64_t kBlockRows = 192;

int64_t panel_width() {
  return simd::quantized_table().low_bit_panel_width;
}

struct Layout {
  explicit Layout(const Setup& setup)
      : depth(setup.integer("K")),
        columns(setup.integer("N")),
        bits(setup.integer("bits", 4)),
        block_size(setup.integer("block_size")) {
    require(bits == 2 || bits == 4 || bits == 8, "weights have 2, 4 or 8 bits, not ", bits);
    require(block_size >= 16 && (block_size & (block_size - 1)) == 0,
            "the block size must be a power of two from 16 up, not ", block_size);
    require(depth >= 0 && columns >= 0, "K and N cannot be negative");
    blocks = ceil_div(depth, block_size);
    Shape{columns, blocks, block_size}.count();
  }

  int64_t padded_depth() const { return blocks * block_size; }
  int64_t words() const { return padded_depth() / (32 / bits); }

  int64_t depth, columns, bits, block_size, blocks;
};

class LowBitWeights {
 public:
  LowBitWeights(const Layout& layout, const Tensor& b, const Tensor& scales, const Tensor* zeros)
      : layout_(layout) {
    const int64_t columns = layout.columns, blocks = layout.blocks, words = layout.words();
    const bool packed_zeros = zeros && zeros->dtype() == DType::kUint8;
    const int64_t zeros_each = packed_zeros ? ceil_div(blocks * layout.bits, 8) : blocks;
    const auto check = [&](const Tensor& tensor, int64_t each, const char* name) {
      require(tensor.count() == columns * each, "the ", name, " have the shape ", tensor.shape(),
              ", but K, N, bits and block_size call for ", each, " elements in each of ", columns,
              " columns");
    };
    check(b, 4 * words, "weights");
    check(scales, blocks, "scales");
    const int64_t width = panel_width();
    const int64_t padded_columns = round_up(columns, width);
    words_ = zeroed<uint32_t>(padded_columns * words + 1);
    scales_ = zeroed<float>(padded_columns * blocks);
    if (zeros) {
      check(*zeros, zeros_each, "zero points");
      zeros_ = zeroed<float>(padded_columns * blocks);
    }
    for (int64_t column = 0; column < columns && blocks > 0; ++column) {
      const int64_t first = column / width * width, lane = column % width;
      const uint8_t* const source = b.data<uint8_t>() + 4 * column * words;
      for (int64_t word = 0; word < words; ++word) {
        std::memcpy(words_.data() + first * words + word * width + lane, source + 4 * word, 4);
      }
      for (int64_t block = 0; block < blocks; ++block) {
        const int64_t at = first * blocks + block * width + lane;
        scales_.data()[at] = scales.data<float>()[column * blocks + block];
        if (packed_zeros) {
          const int64_t bit = block * layout.bits;
          const uint8_t byte = zeros->raw<uint8_t>()[column * zeros_each + bit / 8];
          zeros_.data()[at] = (byte >> bit % 8) & ((1 << layout.bits) - 1);
        } else if (zeros) {
          zeros_.data()[at] = zeros->data<float>()[column * blocks + block];
        }
      }
    }
  }

  // The depths [k, k + depth) of a panel. They are whole blocks, or lie within one.
  simd::LowBitPanel part(int64_t panel, int64_t k, int64_t depth) const {
    const int64_t at = (panel * layout_.blocks + k / layout_.block_size) * panel_width();
    const int64_t word = panel * layout_.words() + k / (32 / layout_.bits);
    return {.bits = layout_.bits,
            .block_size = std::min(layout_.block_size, depth),
            .blocks = ceil_div(depth, layout_.block_size),
            .words = words_.data() + word * panel_width(),
            .scales = scales_.data() + at,
            .zeros = zeros_.data() ? zeros_.data() + at : nullptr};
  }

 private:
  template <class T>
  static HeapArray<T> zeroed(int64_t count) {
    HeapArray<T> items(count);
    std::fill_n(items.data(), count, T{});
    return items;
  }

  Layout layout_;
  HeapArray<uint32_t> words_;
  HeapArray<float> scales_, zeros_;
};

// Inputs as for MatMul, then the weights' scales and zero points.
class LowBitMatMul final : public Kernel {
 public:
  explicit LowBitMatMul(Setup& setup) : layout_(setup), epilogue_(setup, kResidual) {
    const Tensor* b = setup.constant(kB);
    const Tensor* scales = setup.constant(kScales);
    if (b && !b->empty() && scales && !setup.flag("variable_zeros")) {
      weights_.emplace(layout_, *b, *scales, setup.constant(kZeros));
      for (const int input : {kB, kScales, kZeros}) {
        if (setup.constant(input)) {
          setup.consume(input);
        }
      }
    }
  }

  void run(Call& call) const override {
    const Tensor& a = call.input(kA);
    require(a.rank() > 0 && a.dim(-1) == layout_.depth, "cannot multiply ", a.shape(), " by ",
            Shape{layout_.depth, layout_.columns});
    const int64_t rows = a.shape().count(0, a.rank() - 1);
    Shape shape = a.shape();
    shape.back() = layout_.columns;
    const float* bias = per_channel<float>(call.optional_input(kBias), layout_.columns, "bias");
    epilogue_.produce(call, shape, [&](float* y, const float* residual, const auto& activation) {
      const GemmOutput out{y, layout_.columns, bias, residual, activation};
      // Empty weights stand for a projection that is left out.
      if (!weights_ && call.input(kB).empty()) {
        return gemm(call.run, MatrixRows({y, rows, 0, 0}), rows, {y, 0, layout_.columns}, out);
      }
      std::optional<LowBitWeights> fresh;
      if (!weights_) {
        fresh.emplace(layout_, call.input(kB), call.input(kScales), call.optional_input(kZeros));
      }
      const auto multiply = rows <= kMaxRowsUnexpanded ? &LowBitMatMul::multiply_packed
                                                       : &LowBitMatMul::multiply_expanded;
      (this->*multiply)(call.run, a.data<float>(), rows, fresh ? *fresh : *weights_, out);
    });
  }

 private:
  void multiply_packed(Run& run, const float* a, int64_t rows, const LowBitWeights& weights,
                       const GemmOutput& out) const {
    const simd::Table& table = simd::table();
    const int64_t depth = layout_.depth, padded = layout_.padded_depth();
    const int64_t pitch = padded + layout_.blocks;
    const Scratch<float> prepared = run.scratch<float>(rows * pitch);
    float factors[16];
    for (int k = 0; k < 16; ++k) {
      factors[k] = 1.0f / (1 << (k * layout_.bits % 16));
    }
    for (int64_t row = 0; row < rows; ++row) {
      float* const x = prepared.data() + row * pitch;
      std::fill(std::copy_n(a + row * depth, depth, x), x + padded, 0.0f);
      for (int64_t block = 0; block < layout_.blocks; ++block) {
        x[padded + block] = table.sum(x + block * layout_.block_size, layout_.block_size);
      }
      for (int64_t start = 0; start < padded; start += 16) {
        std::transform(factors, factors + 16, x + start, x + start, std::multiplies());
      }
    }

    const int64_t width = panel_width();
    const double work = rows * depth * (width / 4.0);
    run.parallel_ranges(ceil_div(layout_.columns, width), work, [&](int64_t begin, int64_t end) {
      for (int64_t panel = begin; panel < end; ++panel) {
        const int64_t columns = std::min(width, layout_.columns - panel * width);
        for (int64_t row = 0; row < rows; ++row) {
          float sums[simd::kMaxLowBitPanelWidth];
          const float* const x = prepared.data() + row * pitch;
          table.quantized->low_bit_gemv(weights.part(panel, 0, padded), x, x + padded, sums);
          const GemmOutput part = out.at(row, panel * width);
          for (const float* addend : {part.bias, part.residual}) {
            if (addend) {
              table.arithmetic(simd::Arithmetic::kAdd, sums, 1, addend, 1, sums, columns);
            }
          }
          table.activate(out.activation, sums, part.c, columns);
        }
      }
    });
  }

  void multiply_expanded(Run& run, const float* a, int64_t rows, const LowBitWeights& weights,
                         const GemmOutput& out) const {
    const simd::Table& table = simd::table();
    const int64_t width = table.panel_width;
    const int64_t panels = ceil_div(layout_.columns, width);
    const int64_t row_blocks = ceil_div(rows, kBlockRows);
    const int threads = run.threads_for((rows / 8.0 + 1) * layout_.depth * layout_.columns);
    // Sums gather apart from the output, which may hold the residual.
    const int64_t scratch_size = (kExpandedDepth + kBlockRows) * width;
    const Scratch<float> scratch = run.scratch<float>(threads * scratch_size);
    run.parallel(row_blocks * panels, threads, [&](int64_t task, int thread) {
      const int64_t row = rows * (task / panels) / row_blocks;
      const int64_t height = rows * (task / panels + 1) / row_blocks - row;
      const int64_t column = task % panels * width;
      const int64_t columns = std::min(width, layout_.columns - column);
      const GemmOutput part = out.at(row, column);
      float* const expanded = scratch.data() + thread * scratch_size;
      float* const sums = expanded + kExpandedDepth * width;
      for (int64_t k = 0; k < layout_.depth; k += kExpandedDepth) {
        const int64_t depth = std::min(kExpandedDepth, layout_.padded_depth() - k);
        table.quantized->low_bit_expand(weights.part(column / panel_width(), k, depth),
                                        column % panel_width(), round_up(columns, table.lanes),
                                        expanded);
        simd::GemmBlock block = {};
        block.rows = height;
        block.columns = columns;
        block.depth = std::min(depth, layout_.depth - k);
        block.a = a + row * layout_.depth + k;
        block.a_stride = layout_.depth;
        block.b = expanded;
        block.c = sums;
        block.c_stride = columns;
        block.accumulate = k > 0;
        block.bias = part.bias;
        table.gemm(block);
      }
      table.activate(part.residual ? simd::Activation{} : out.activation, sums, sums,
                     height * columns);
      for (int64_t line = 0; line < height && part.residual; ++line) {
        float* const sum = sums + line * columns;
        table.arithmetic(simd::Arithmetic::kAdd, sum, 1, part.residual + line * out.stride, 1, sum,
                         columns);
        table.activate(out.activation, sum, sum, columns);
      }
      table.copy_rows(sums, columns, part.c, out.stride, height, columns);
    });
  }

  Layout layout_;
  Epilogue epilogue_;
  std::optional<LowBitWeights> weights_;
};

EPKIT_KERNEL(LowBitMatMul, "LowBitMatMul");

}  // namespace
}  // namespace epkit
