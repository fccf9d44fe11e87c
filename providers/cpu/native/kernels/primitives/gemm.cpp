#include "kernels/primitives/gemm.h"

#include <cstring>

namespace epkit {
namespace {

// A panel of B stays in the first-level cache, or close to it, while the rows of A stream past.
constexpr int64_t kMaxBlockDepth = 384;
// A block of A stays in the second-level cache while the panels of B stream past.
constexpr int64_t kBlockFloats = 56 << 10;
constexpr int64_t kMaxBlockRows = 288;
// With this many rows, a product's arithmetic outweighs the time to read B.
constexpr int64_t kMinBandRows = 24;
constexpr int64_t kRegionsPerThread = 6;
// A multiply-add costs far less than the simple operation that work is counted in.
constexpr double kWorkPerProduct = 1.0 / 8;
constexpr double kMaxProductsPerTask = 1 << 30;
// Fewer may well stay in the cache, where widening them for each product would only cost time.
constexpr int64_t kMinWeightsToNarrow = 64 << 10;

int64_t padded(int64_t columns) {
  return round_up(columns, simd::table().lanes);
}

void copy_matrix(const Matrix<float>& source, float* target, int64_t target_stride) {
  if (source.column_stride == 1) {
    simd::table().copy_rows(source.data, source.row_stride, target, target_stride, source.rows,
                            source.columns);
  } else if (source.row_stride == 1) {
    simd::table().transpose(source.data, source.column_stride, target, target_stride,
                            source.columns, source.rows);
  } else {
    for (int64_t row = 0; row < source.rows; ++row) {
      for (int64_t column = 0; column < source.columns; ++column) {
        target[row * target_stride + column] =
            source.data[row * source.row_stride + column * source.column_stride];
      }
    }
  }
}

Matrix<float> part_of(const Matrix<float>& whole, int64_t row, int64_t rows, int64_t column,
                      int64_t columns) {
  return {whole.data + row * whole.row_stride + column * whole.column_stride, rows, columns,
          whole.row_stride, whole.column_stride};
}

int64_t max_block_rows(const PackedMatrix& b) {
  return std::min(kBlockFloats / b.block_depth(), kMaxBlockRows);
}

struct Region {
  int64_t row, rows;
  int64_t column, end_column;
};

// Rows that are a multiple of 2 kB apart fall into few cache sets and evict each other. A compact
// copy pays if they are read for many panels.
bool crowds_the_cache(const RowSource::Block& rows, const Region& region, int64_t depth) {
  return rows.stride % 512 == 0 && rows.gaps.first >= depth && region.rows >= kMinBandRows &&
         region.end_column - region.column >= 64;
}

RowSource::Block fetch_rows(Worker& worker, const RowSource& a, const Region& region, int64_t k,
                            int64_t depth) {
  RowSource::Block rows = a.fetch(worker, region.row, region.rows, k, depth);
  if (!crowds_the_cache(rows, region, depth)) {
    return rows;
  }
  RowSource::Block compact = RowSource::Block::allocate(worker, region.rows, depth);
  copy_matrix({rows.data, region.rows, depth, rows.stride}, compact.copy.data(), compact.stride);
  return compact;
}

void multiply_region(Worker& worker, const RowSource& a, const PackedMatrix& b,
                     const GemmOutput& out, const Region& region) {
  const simd::Table& table = simd::table();
  const bool is_narrow = b.end().format != simd::StoredFormat::kFloat32;
  const Scratch<float> widened =
      is_narrow ? worker.scratch<float>(b.block_depth() * table.panel_width) : Scratch<float>();
  int64_t k = 0;
  do {
    const int64_t depth = std::min(b.block_depth(), b.depth() - k);
    const bool last = k + depth == b.depth();
    const RowSource::Block rows = fetch_rows(worker, a, region, k, depth);
    for (int64_t column = region.column; column < region.end_column; column += table.panel_width) {
      const GemmOutput part = out.at(region.row, column);
      const int64_t next_column = column + table.panel_width;
      // The last panel prefetches what follows it: the weights that the caller is likely to use
      // next.
      const simd::StoredView upcoming = next_column < region.end_column ? b.panel(k, next_column)
                                        : !last ? b.panel(k + depth, region.column)
                                        : next_column < b.columns() ? b.panel(0, next_column)
                                                                    : b.end();
      const int64_t columns = std::min(table.panel_width, region.end_column - column);
      const simd::StoredView panel = b.panel(k, column);
      if (is_narrow) {
        table.read_stored(panel, widened.data(), depth * padded(columns));
      }
      table.gemm({
          .rows = region.rows,
          .columns = columns,
          .depth = depth,
          .a = rows.data,
          .a_stride = rows.stride,
          .a_gaps = rows.gaps,
          .b = is_narrow ? widened.data() : static_cast<const float*>(panel.data),
          .c = part.c,
          .c_stride = out.stride,
          .accumulate = k > 0 || out.accumulate,
          .bias = part.bias,
          .residual = k == 0 ? part.residual : nullptr,
          .activation = last ? out.activation : simd::Activation{},
          .upcoming = upcoming.data,
          .upcoming_bytes = depth * table.panel_width * (is_narrow ? 2 : 4),
      });
    }
    k += depth;
  } while (k < b.depth());
}

// The output divided into regions, numbered row by row. Threads get bands of rows where possible.
// They then all read B, which is fast, and avoid rows that another core wrote, which are slow.
class Grid {
 public:
  Grid(const RowSource& a, int64_t rows, const PackedMatrix& b, int threads)
      : rows_(rows), columns_(b.columns()), panels_(b.panel_count()) {
    const int64_t bands = panels_ < threads ? std::min<int64_t>(threads, rows)
                                            : std::clamp<int64_t>(rows / kMinBandRows, 1, threads);
    row_blocks_ = std::min(rows, round_up(ceil_div(rows, max_block_rows(b)), bands));
    // Smaller regions balance the load better, but each must gather its rows again.
    const int64_t wanted = threads == 1 || a.gathers() ? threads : kRegionsPerThread * threads;
    const double products = 1.0 * rows / row_blocks_ * columns_ * b.depth();
    column_blocks_ =
        std::max<int64_t>(ceil_div(wanted, row_blocks_), products / kMaxProductsPerTask);
    column_blocks_ = std::min(column_blocks_, panels_);
  }

  int64_t count() const { return row_blocks_ * column_blocks_; }

  Region region(int64_t index) const {
    const int64_t i = index / column_blocks_;
    const int64_t j = index % column_blocks_;
    return {first_row(i), first_row(i + 1) - first_row(i), first_column(j), first_column(j + 1)};
  }

 private:
  int64_t first_row(int64_t block) const { return rows_ * block / row_blocks_; }
  int64_t first_column(int64_t block) const {
    return std::min(columns_, panels_ * block / column_blocks_ * simd::table().panel_width);
  }

  int64_t rows_, columns_, panels_;
  int64_t row_blocks_, column_blocks_;
};

StoredFloats pack_weights(const Matrix<float>& source, const float* scale) {
  const packing::Array<float> floats(PackedMatrix::size(source.rows, source.columns));
  const PackedMatrix packed(floats.span(), source.rows, source.columns);
  packed.pack(source, 0, packed.panel_count(), scale);
  StoredFloats stored(floats);
  if (std::ssize(floats.span()) >= kMinWeightsToNarrow) {
    stored.try_to_narrow();
  }
  return stored;
}

}  // namespace

int64_t PackedMatrix::size(int64_t depth, int64_t columns) {
  return checked_mul(depth, padded(columns));
}

PackedMatrix::PackedMatrix(std::span<float> storage, int64_t depth, int64_t columns)
    : PackedMatrix(simd::StoredView{storage.data(), simd::StoredFormat::kFloat32}, depth, columns) {
  if (std::ssize(storage) < size(depth, columns)) {
    throw std::logic_error("a packed matrix does not fit its storage");
  }
}

PackedMatrix::PackedMatrix(simd::StoredView data, int64_t depth, int64_t columns)
    : data_(data),
      depth_(depth),
      columns_(columns),
      stored_depth_(depth),
      stored_columns_(padded(columns)) {
  if (depth > 0) {
    block_depth_ = std::min(depth, round_up(ceil_div(depth, ceil_div(depth, kMaxBlockDepth)), 16));
  }
}

void PackedMatrix::read_column(int64_t column, float* y) const {
  const int64_t first = column - column % simd::table().panel_width;
  const int64_t width = std::min(simd::table().panel_width, stored_columns_ - first);
  for (int64_t k = 0; k < depth_; k += block_depth_) {
    const simd::StoredView elements = advanced(panel(k, first), column - first);
    for (int64_t row = 0; row < std::min(block_depth_, depth_ - k); ++row) {
      y[k + row] = element_of(elements, row * width);
    }
  }
}

PackedMatrix PackedMatrix::first_rows(int64_t count) const {
  PackedMatrix part = *this;
  part.depth_ = std::min(depth_, count);
  return part;
}

PackedMatrix PackedMatrix::first_columns(int64_t count) const {
  PackedMatrix part = *this;
  part.columns_ = std::min(columns_, round_up(count, simd::table().panel_width));
  return part;
}

int64_t PackedMatrix::panel_count() const {
  return ceil_div(columns_, simd::table().panel_width);
}

float* PackedMatrix::panel_to_fill(int64_t k, int64_t column) const {
  return static_cast<float*>(const_cast<void*>(panel(k, column).data));
}

void PackedMatrix::pack(const Matrix<float>& source, int64_t first_panel, int64_t last_panel,
                        const float* scale) const {
  const int64_t width = simd::table().panel_width;
  for (int64_t k = 0; k < depth_ && first_panel < last_panel; k += block_depth_) {
    const int64_t depth = std::min(block_depth_, depth_ - k);
    for (int64_t column = first_panel * width; column < last_panel * width; column += width) {
      const int64_t columns = std::min(width, columns_ - column);
      if (columns != padded(columns)) {
        std::fill_n(panel_to_fill(k, column), depth * padded(columns), 0.0f);
      }
      copy_matrix(part_of(source, k, depth, column, columns), panel_to_fill(k, column),
                  padded(columns));
      for (int64_t row = 0; scale && row < depth; ++row) {
        float* weights = panel_to_fill(k, column) + row * padded(columns);
        simd::table().arithmetic(simd::Arithmetic::kMul, weights, 1, scale + column, 1, weights,
                                 columns);
      }
    }
  }
}

PackedWeights::PackedWeights(const Matrix<float>& source, const float* scale) {
  packing::pack_or_restore([&] { storage_ = pack_weights(source, scale); }, storage_);
  PackedMatrix::operator=(over(storage_.view(), source.rows, source.columns));
}

PackedOperand::PackedOperand(Worker& worker, const Matrix<float>& source)
    : storage_(worker.scratch<float>(size(source.rows, source.columns))) {
  PackedMatrix::operator=({storage_.span(), source.rows, source.columns});
  worker.parallel_ranges(panel_count(), 1.0 * source.rows * simd::table().panel_width,
                         [&](int64_t first, int64_t last) { pack(source, first, last); });
}

RowSource::Block RowSource::Block::allocate(Worker& worker, int64_t rows, int64_t depth) {
  Scratch<float> copy = worker.scratch<float>(rows * depth);
  return {.data = copy.data(), .stride = depth, .copy = std::move(copy)};
}

RowSource::Block MatrixRows::fetch(Worker& worker, int64_t row, int64_t rows, int64_t k,
                                   int64_t depth) const {
  const Matrix<float> part = part_of(matrix_, row, rows, k, depth);
  if (!gathers()) {
    return {part.data, part.row_stride};
  }
  Block block = Block::allocate(worker, rows, depth);
  copy_matrix(part, block.copy.data(), block.stride);
  return block;
}

void gemm(Worker& worker, const RowSource& a, int64_t rows, const PackedMatrix& b,
          const GemmOutput& out) {
  if (rows == 0 || b.columns() == 0) {
    return;
  }
  // With few rows the time goes into reading B.
  const double products = std::max<double>(rows, 4) * b.columns() * b.depth();
  const int threads = worker.threads_for(products * kWorkPerProduct);
  const Grid grid(a, rows, b, threads);
  worker.parallel(grid.count(), threads, [&](int64_t index, Worker& helper) {
    multiply_region(helper, a, b, out, grid.region(index));
  });
}

template <class T>
void multiply(Worker& worker, const Matrix<T>& a, const Matrix<T>& b, T* c, int64_t c_stride,
              bool accumulate) {
  require(a.columns == b.rows, "cannot multiply ", Shape{a.rows, a.columns}, " by ",
          Shape{b.rows, b.columns});
  if (a.rows == 0 || b.columns == 0) {
    return;
  }
  if constexpr (std::is_same_v<T, float>) {
    gemm(worker, MatrixRows(a), a.rows, PackedOperand(worker, b),
         {.c = c, .stride = c_stride, .accumulate = accumulate});
  } else {
    worker.parallel_ranges(a.rows, 1.0 * b.rows * b.columns, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        T* sums = c + row * c_stride;
        if (!accumulate) {
          std::fill_n(sums, b.columns, T{});
        }
        for (int64_t k = 0; k < b.rows; ++k) {
          const T factor = a.data[row * a.row_stride + k * a.column_stride];
          for (int64_t column = 0; column < b.columns; ++column) {
            sums[column] += factor * b.data[k * b.row_stride + column * b.column_stride];
          }
        }
      }
    });
  }
}

#define EPKIT_INSTANTIATE(T) \
  template void multiply(Worker&, const Matrix<T>&, const Matrix<T>&, T*, int64_t, bool)
EPKIT_INSTANTIATE(float);
EPKIT_INSTANTIATE(double);
EPKIT_INSTANTIATE(int32_t);
EPKIT_INSTANTIATE(int64_t);
EPKIT_INSTANTIATE(uint32_t);
EPKIT_INSTANTIATE(uint64_t);

}  // namespace epkit
