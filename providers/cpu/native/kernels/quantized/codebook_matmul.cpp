// Floats times weights of 4 bits that index a table, as NF4 and FP4 do. The weights stay that small
// in memory, and become floats a tile at a time.
#include <array>

#include "kernels/primitives/gemm.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

enum Input { kA, kCodes, kScales };

constexpr int kCodeCount = 16;
// With more rows than this, packing a tile for the matrix product pays.
constexpr int64_t kMaxRowsUnpacked = 4;

// The two weights of a byte, before scaling.
struct Pair {
  float first, second;
};
using Pairs = std::array<Pair, kCodeCount * kCodeCount>;

// A row-major matrix. Blocks, which share a scale, run on from one row into the next.
struct CodedMatrix {
  const Pairs& pairs;
  const uint8_t* bytes;
  const float* scales;
  int64_t block_size, row_length;

  Matrix<float> expand(int64_t row, int64_t rows, int64_t column, int64_t columns,
                       float* tile) const {
    for (int64_t i = 0; i < rows; ++i) {
      expand_range((row + i) * row_length + column, columns, tile + i * columns);
    }
    return {tile, rows, columns, columns};
  }

 private:
  void expand_range(int64_t at, int64_t count, float* __restrict y) const {
    for (const int64_t end = at + count; at < end;) {
      const float scale = scales[at / block_size];
      const int64_t stop = at + std::min(end - at, block_size - at % block_size);
      if (at % 2 == 1) {
        *y++ = pairs[bytes[at++ / 2]].second * scale;
      }
      for (const uint8_t* byte = bytes + at / 2; at + 2 <= stop; at += 2, y += 2) {
        const Pair pair = pairs[*byte++];
        y[0] = pair.first * scale;
        y[1] = pair.second * scale;
      }
      if (at < stop) {
        *y++ = pairs[bytes[at++ / 2]].first * scale;
      }
    }
  }
};

// y = a * transpose(weights), where `a` has few rows.
void multiply_vectors(Run& run, const Matrix<float>& a, const CodedMatrix& weights, float* y,
                      int64_t columns) {
  constexpr int64_t kColumns = 8;
  const int64_t depth = a.columns;
  const int threads = run.threads_for(1.0 * depth * columns);
  run.parallel(ceil_div(columns, kColumns), threads, [&](int64_t strip, Worker& worker) {
    const int64_t column = strip * kColumns, width = std::min(kColumns, columns - column);
    const Scratch<float> tile = worker.scratch<float>(width * depth);
    weights.expand(column, width, 0, depth, tile.data());
    for (int64_t row = 0; row < a.rows; ++row) {
      simd::table().matrix_times_vector(tile.data(), depth, width, depth, a.data + row * depth,
                                        y + row * columns + column);
    }
  });
}

void multiply_tiles(Run& run, const Matrix<float>& a, const CodedMatrix& weights, bool transposed,
                    float* y, int64_t columns) {
  constexpr int64_t kColumns = 128, kDepth = 256;
  const int threads = run.threads_for((a.rows / 8.0 + 1) * a.columns * columns);
  run.parallel(ceil_div(columns, kColumns), threads, [&](int64_t strip, Worker& worker) {
    const int64_t column = strip * kColumns, width = std::min(kColumns, columns - column);
    const Scratch<float> tile = worker.scratch<float>(kDepth * width);
    for (int64_t k = 0; k < a.columns; k += kDepth) {
      const int64_t depth = std::min(kDepth, a.columns - k);
      const Matrix<float> b =
          transposed ? weights.expand(column, width, k, depth, tile.data()).transposed()
                     : weights.expand(k, depth, column, width, tile.data());
      multiply<float>(worker, {a.data + k, a.rows, depth, a.row_stride}, b, y + column, columns,
                      k > 0);
    }
  });
}

class CodebookMatMul final : public Kernel {
 public:
  explicit CodebookMatMul(const Setup& setup)
      : stored_{setup.integer("N"), setup.integer("K")},
        block_size_(setup.integer("block_size")),
        transposed_(setup.flag("transB")) {
    require(stored_[0] >= 0 && stored_[1] >= 0, "K and N cannot be negative");
    require(block_size_ >= 16 && (block_size_ & (block_size_ - 1)) == 0,
            "the block size must be a power of two from 16 up, not ", block_size_);
    const std::vector<double> codebook = setup.reals("codebook");
    require(codebook.size() == kCodeCount, "a codebook has ", kCodeCount, " entries");
    for (size_t byte = 0; byte < pairs_.size(); ++byte) {
      pairs_[byte] = {static_cast<float>(codebook[byte / kCodeCount]),
                      static_cast<float>(codebook[byte % kCodeCount])};
    }
  }

  void run(Call& call) const override {
    const Tensor& a = call.input(kA);
    const int64_t depth = stored_[transposed_ ? 1 : 0], columns = stored_[transposed_ ? 0 : 1];
    require(a.rank() > 0 && a.dim(-1) == depth, "cannot multiply ", a.shape(), " by ",
            Shape{depth, columns});
    const CodedMatrix weights{pairs_, checked(call.input(kCodes), 2, "weights").data<uint8_t>(),
                              checked(call.input(kScales), block_size_, "scales").data<float>(),
                              block_size_, stored_[1]};
    const Matrix<float> rows{a.data<float>(), a.shape().count(0, a.rank() - 1), depth, depth};
    Shape shape = a.shape();
    shape.back() = columns;
    const Tensor& y = call.output(0, DType::kFloat, shape);
    if (y.empty() || depth == 0) {
      y.fill_zero();
    } else if (transposed_ && rows.rows <= kMaxRowsUnpacked) {
      multiply_vectors(call.run, rows, weights, y.raw<float>(), columns);
    } else {
      multiply_tiles(call.run, rows, weights, transposed_, y.raw<float>(), columns);
    }
  }

 private:
  const Tensor& checked(const Tensor& tensor, int64_t weights_each, const char* name) const {
    const int64_t needed = ceil_div(stored_.count(), weights_each);
    require(tensor.count() == needed, "the ", name, " have the shape ", tensor.shape(),
            ", but K, N and block_size call for ", needed, " elements");
    return tensor;
  }

  Shape stored_;
  int64_t block_size_;
  bool transposed_;
  Pairs pairs_;
};

EPKIT_KERNEL(CodebookMatMul, "CodebookMatMul");

}  // namespace
}  // namespace epkit
