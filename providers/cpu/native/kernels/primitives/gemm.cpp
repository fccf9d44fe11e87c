#include "kernels/primitives/gemm.h"

#include <cmath>
#include <cstring>

#include "kernels/primitives/rounded_rows.h"

namespace epkit {
namespace {

// A panel of B stays in the first-level cache, or close to it, while the rows of A stream past.
constexpr int64_t kMaxBlockDepth = 384;
// A block of A stays in the second-level cache while the panels of B stream past.
constexpr int64_t kBlockFloats = 56 << 10;
constexpr int64_t kMaxBlockRows = 288;
// With this many rows, a product's arithmetic outweighs the time to read B.
constexpr int64_t kMinBandRows = 24;
// So many do not stay in a core's second-level cache.
constexpr int64_t kMinWeightsToDivide = 200 << 10;
constexpr int64_t kRegionsPerThread = 6;
// A multiply-add costs far less than the simple operation that work is counted in.
constexpr double kWorkPerProduct = 1.0 / 8;
constexpr double kMaxProductsPerTask = 1 << 30;
// Fewer may well stay in the cache, where widening them for each product would only cost time.
constexpr int64_t kMinWeightsToNarrow = 64 << 10;
// Fewer are close at hand, however they are read.
constexpr int64_t kMinWeightsToStream = 16 << 10;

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
         region.end_column - region.column >= 512;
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

// One block of the depth, for the rows of a region.
struct Slab {
  const RowSource::Block& rows;
  const PackedMatrix& b;
  const GemmOutput& out;
  const Region& region;
  int64_t k, depth;

  bool is_last() const { return k + depth == b.words(); }

  simd::GemmBlock block_at(int64_t column) const {
    const GemmOutput part = out.at(region.row, column);
    return {
        .rows = region.rows,
        .columns = std::min(simd::table().panel_width, region.end_column - column),
        .depth = depth,
        .a = rows.data,
        .a_stride = rows.stride,
        .a_gaps = rows.gaps,
        .b = b.panel(k, column).data,
        .c = part.c,
        .c_stride = out.stride,
        .accumulate = k > 0 || out.accumulate,
        .bias = part.bias,
        .residual = k == 0 ? part.residual : nullptr,
        .activation = is_last() ? out.activation : simd::Activation{},
        .upcoming = nullptr,
        .upcoming_bytes = 0,
        .scale = b.scale() ? b.scale() + column : nullptr,
    };
  }

  // The panel at a column. Past the region, it is the weights that are likely to be used next.
  simd::StoredView upcoming(int64_t column) const {
    return column < region.end_column ? b.panel(k, column)
           : !is_last()               ? b.panel(k + depth, region.column)
           : column < b.columns()     ? b.panel(0, column)
                                      : b.end();
  }
};

// A single row spends its time reading B, which is faster in several long streams than in one.
// Covers the region's whole panels, and gives the column after them.
int64_t multiply_in_streams(const Slab& slab) {
  const simd::Table& table = simd::table();
  const int64_t panels = (slab.region.end_column - slab.region.column) / table.panel_width;
  const int64_t turns = ceil_div(panels, simd::kPanelsAtOnce);
  simd::GemmBlock blocks[simd::kPanelsAtOnce];
  for (int64_t turn = 0; turn < turns; ++turn) {
    int64_t count = 0;
    for (int64_t panel = turn; panel < panels; panel += turns) {
      blocks[count++] = slab.block_at(slab.region.column + panel * table.panel_width);
    }
    if (slab.b.bfloat16()) {
      slab.b.bfloat16()->gemm_row(blocks, count);
    } else {
      table.gemm_row(blocks, count, slab.b.end().format);
    }
  }
  return slab.region.column + panels * table.panel_width;
}

void multiply_region(Worker& worker, const RowSource& a, const PackedMatrix& b,
                     const GemmOutput& out, const Region& region) {
  const simd::Table& table = simd::table();
  const auto multiply_block = b.bfloat16() ? b.bfloat16()->gemm : table.gemm;
  const bool has_row_loop = !b.bfloat16() || b.bfloat16()->gemm_row;
  const simd::StoredFormat format = b.end().format;
  const bool is_narrow = format != simd::StoredFormat::kFloat32;
  const Scratch<float> widened =
      is_narrow ? worker.scratch<float>(b.block_depth() * table.panel_width) : Scratch<float>();
  int64_t k = 0;
  do {
    const int64_t depth = std::min(b.block_depth(), b.words() - k);
    const RowSource::Block rows = fetch_rows(worker, a, region, k, depth);
    const Slab slab{rows, b, out, region, k, depth};
    const bool in_streams = region.rows == 1 && has_row_loop && rows.gaps.first >= depth &&
                            b.words() * b.columns() >= kMinWeightsToStream;
    int64_t column = in_streams ? multiply_in_streams(slab) : region.column;
    for (; column < region.end_column; column += table.panel_width) {
      simd::GemmBlock block = slab.block_at(column);
      block.upcoming = slab.upcoming(column + table.panel_width).data;
      block.upcoming_bytes = depth * table.panel_width * (is_narrow ? 2 : 4);
      // A single tile of rows, as in decoding, reads each weight once, so it widens them itself.
      if (is_narrow && region.rows <= table.tile_rows && block.columns == table.panel_width) {
        table.gemm_narrow(block, format);
        continue;
      }
      if (is_narrow) {
        table.read_stored({block.b, format}, widened.data(), depth * padded(block.columns));
        block.b = widened.data();
      }
      multiply_block(block);
    }
    k += depth;
  } while (k < b.words());
}

bool outgrows_the_cache(const PackedMatrix& b) {
  return b.words() * b.columns() >= kMinWeightsToDivide;
}

// Threads get bands of rows where possible. They then all read B, which is fast, and avoid rows
// that another core wrote, which are slow. But a large B comes from memory for every band, and
// square shares of the output read the least.
int64_t bands_for(int64_t rows, const PackedMatrix& b, int threads) {
  if (b.panel_count() < threads) {
    return std::min<int64_t>(threads, rows);
  }
  const int64_t most = std::clamp<int64_t>(rows / kMinBandRows, 1, threads);
  if (!outgrows_the_cache(b)) {
    return most;
  }
  return std::clamp<int64_t>(std::llround(std::sqrt(1.0 * threads * rows / b.columns())), 1, most);
}

// The output divided into regions. A thread starts with a run of consecutive ones.
class Grid {
 public:
  Grid(const RowSource& a, int64_t rows, const PackedMatrix& b, int threads)
      : rows_(rows), columns_(b.columns()), panels_(b.panel_count()) {
    const int64_t bands = bands_for(rows, b, threads);
    is_by_columns_ = bands == 1 && outgrows_the_cache(b) && !a.gathers();
    row_blocks_ = std::min(rows, round_up(ceil_div(rows, max_block_rows(b)), bands));
    // Smaller regions balance the load better, but each must gather its rows again.
    const int64_t wanted = threads == 1 || a.gathers() ? threads : kRegionsPerThread * threads;
    const double products = 1.0 * rows / row_blocks_ * columns_ * b.words();
    column_blocks_ =
        std::max<int64_t>(ceil_div(wanted, row_blocks_), products / kMaxProductsPerTask);
    // A single row needs a panel for each of its streams.
    const int64_t most = rows > 1 ? panels_ : panels_ / simd::kPanelsAtOnce / threads * threads;
    column_blocks_ = std::min({column_blocks_, std::max<int64_t>(most, threads), panels_});
  }

  int64_t count() const { return row_blocks_ * column_blocks_; }
  bool shares_rows() const { return column_blocks_ > 1; }

  Region region(int64_t index) const {
    const int64_t i = is_by_columns_ ? index % row_blocks_ : index / column_blocks_;
    const int64_t j = is_by_columns_ ? index / row_blocks_ : index % column_blocks_;
    return {first_row(i), first_row(i + 1) - first_row(i), first_column(j), first_column(j + 1)};
  }

 private:
  int64_t first_row(int64_t block) const { return rows_ * block / row_blocks_; }
  int64_t first_column(int64_t block) const {
    return std::min(columns_, panels_ * block / column_blocks_ * simd::table().panel_width);
  }

  int64_t rows_, columns_, panels_;
  int64_t row_blocks_, column_blocks_;
  bool is_by_columns_;  // Neighbouring regions then share their part of B.
};

int threads_for(const Worker& worker, int64_t rows, const PackedMatrix& b) {
  // With few rows the time goes into reading B.
  return worker.threads_for(std::max<double>(rows, 4) * b.columns() * b.words() * kWorkPerProduct);
}

// Rows that are not contiguous go through the first-level cache, a few at a time.
void pack_bfloat16(const simd::Bfloat16Table& loops, const Matrix<float>& source, float* panel) {
  if (source.column_stride == 1) {
    return loops.pack_panel(source.data, source.row_stride, panel, source.rows, source.columns);
  }
  constexpr int64_t kChunkFloats = 4 << 10;
  alignas(kAlignment) float chunk[kChunkFloats];
  const int64_t width = padded(source.columns), most = kChunkFloats / simd::table().panel_width;
  for (int64_t k = 0; k < source.rows; k += most) {
    const int64_t depth = std::min(most, source.rows - k);
    copy_matrix(part_of(source, k, depth, 0, source.columns), chunk, width);
    loops.pack_panel(chunk, width, panel + k / 2 * width, depth, source.columns);
  }
}

}  // namespace

int64_t PackedMatrix::size(int64_t depth, int64_t columns, const simd::Bfloat16Table* bfloat16) {
  return checked_mul(words_of(depth, bfloat16), padded(columns));
}

PackedMatrix::PackedMatrix(std::span<float> storage, int64_t depth, int64_t columns,
                           const simd::Bfloat16Table* bfloat16) {
  if (std::ssize(storage) < size(depth, columns, bfloat16)) {
    throw std::logic_error("a packed matrix does not fit its storage");
  }
  look_at({storage.data(), simd::StoredFormat::kFloat32}, depth, columns, bfloat16);
}

void PackedMatrix::look_at(simd::StoredView data, int64_t depth, int64_t columns,
                           const simd::Bfloat16Table* bfloat16, const float* scale) {
  data_ = data;
  bfloat16_ = bfloat16;
  scale_ = scale;
  depth_ = depth;
  columns_ = columns;
  stored_depth_ = words();
  stored_columns_ = padded(columns);
  if (const int64_t all = words(); all > 0) {
    block_depth_ = std::min(all, round_up(ceil_div(all, ceil_div(all, kMaxBlockDepth)), 16));
  }
}

void PackedMatrix::read_column(int64_t column, float* y) const {
  const int64_t first = column - column % simd::table().panel_width;
  const int64_t width = std::min(simd::table().panel_width, stored_columns_ - first);
  const int64_t group = bfloat16_ ? bfloat16_->group : 1, per_word = bfloat16_ ? 2 : 1;
  const int64_t block_rows = per_word * block_depth_;
  for (int64_t k = 0; k < depth_; k += block_rows) {
    simd::StoredView elements = panel(k / per_word, first);
    if (bfloat16_) {
      elements.format = simd::StoredFormat::kBfloat16;
    }
    const int64_t rows = std::min(block_rows, depth_ - k);
    for (int64_t row = 0; row < rows; row += group) {
      simd::table().read_stored(advanced(elements, row * width + (column - first) * group),
                                y + k + row, std::min(group, rows - row));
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

void PackedMatrix::pack(const Matrix<float>& source, int64_t first_panel,
                        int64_t last_panel) const {
  const int64_t width = simd::table().panel_width, per_word = bfloat16_ ? 2 : 1;
  for (int64_t k = 0; k < words() && first_panel < last_panel; k += block_depth_) {
    const int64_t depth = std::min(per_word * block_depth_, depth_ - per_word * k);
    for (int64_t column = first_panel * width; column < last_panel * width; column += width) {
      const int64_t columns = std::min(width, columns_ - column);
      const Matrix<float> part = part_of(source, per_word * k, depth, column, columns);
      if (bfloat16_) {
        pack_bfloat16(*bfloat16_, part, panel_to_fill(k, column));
        continue;
      }
      if (columns != padded(columns)) {
        std::fill_n(panel_to_fill(k, column), depth * padded(columns), 0.0f);
      }
      copy_matrix(part, panel_to_fill(k, column), padded(columns));
    }
  }
}

void PackedMatrix::fold_scale(const float* scale) const {
  const int64_t width = simd::table().panel_width;
  for (int64_t k = 0; k < depth_ && columns_ > 0; k += block_depth_) {
    for (int64_t column = 0; column < columns_; column += width) {
      const int64_t columns = std::min(width, columns_ - column);
      for (int64_t row = 0; row < std::min(block_depth_, depth_ - k); ++row) {
        float* weights = panel_to_fill(k, column) + row * padded(columns);
        simd::table().arithmetic(simd::Arithmetic::kMul, weights, 1, scale + column, 1, weights,
                                 columns);
      }
    }
  }
}

PackedWeights::PackedWeights(const Matrix<float>& source, const float* scale, Precision precision) {
  precision = precision.at_depth(source.rows);
  const auto pack_weights = [&] {
    const packing::Array<float> words(size(source.rows, source.columns, precision.loops));
    const PackedMatrix packed(words.span(), source.rows, source.columns, precision.loops);
    packed.pack(source, 0, packed.panel_count());
    storage_ = StoredFloats(words);
    if (!precision.rounds_weights && std::ssize(words.span()) >= kMinWeightsToNarrow) {
      storage_.try_to_narrow();
    } else if (precision.rounds_weights && !precision.loops) {
      storage_.round_to_bfloat16();
    }
    // Weights in 16 bits would have to be rounded again after scaling.
    if (scale && (precision.loops || storage_.view().format != simd::StoredFormat::kFloat32)) {
      unfolded_scale_ = packing::Array<float>(source.columns);
      std::copy_n(scale, source.columns, unfolded_scale_.data());
    } else if (scale) {
      packed.fold_scale(scale);
    }
  };
  packing::pack_or_restore(pack_weights, storage_, unfolded_scale_);
  look_at(storage_.view(), source.rows, source.columns, precision.loops, unfolded_scale_.data());
}

PackedOperand::PackedOperand(Worker& worker, const Matrix<float>& source, Precision precision) {
  const simd::Bfloat16Table* const loops = precision.loops;
  storage_ = worker.scratch<float>(size(source.rows, source.columns, loops));
  PackedMatrix::operator=({storage_.span(), source.rows, source.columns, loops});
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

void gemm_of_words(Worker& worker, const RowSource& a, int64_t rows, const PackedMatrix& b,
                   const GemmOutput& out) {
  if (rows == 0 || b.columns() == 0) {
    return;
  }
  const int threads = threads_for(worker, rows, b);
  const Grid grid(a, rows, b, threads);
  worker.parallel(grid.count(), threads, [&](int64_t index, Worker& helper) {
    multiply_region(helper, a, b, out, grid.region(index));
  });
}

void gemm(Worker& worker, const RowSource& a, int64_t rows, const PackedMatrix& b,
          const GemmOutput& out) {
  if (!b.bfloat16() || rows == 0 || b.columns() == 0 || b.depth() == 0) {
    return gemm_of_words(worker, a, rows, b, out);
  }
  // Each row is rounded once: by the one region that reads it, or else ahead of them all.
  const RoundedRows rounded(a, b.depth(), *b.bfloat16());
  if (!Grid(a, rows, b, threads_for(worker, rows, b)).shares_rows()) {
    return gemm_of_words(worker, rounded, rows, b, out);
  }
  const RowSource::Block all = rounded.fetch_all(worker, rows, b.words());
  gemm_of_words(worker, MatrixRows({all.data, rows, b.words(), all.stride}), rows, b, out);
}

template <class T>
void multiply(Worker& worker, const Matrix<T>& a, const Matrix<T>& b, T* c, int64_t c_stride,
              bool accumulate, Precision precision) {
  require(a.columns == b.rows, "cannot multiply ", Shape{a.rows, a.columns}, " by ",
          Shape{b.rows, b.columns});
  if (a.rows == 0 || b.columns == 0) {
    return;
  }
  if constexpr (std::is_same_v<T, float>) {
    gemm(worker, MatrixRows(a), a.rows, PackedOperand(worker, b, precision.at_depth(b.rows)),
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
  template void multiply(Worker&, const Matrix<T>&, const Matrix<T>&, T*, int64_t, bool, Precision)
EPKIT_INSTANTIATE(float);
EPKIT_INSTANTIATE(double);
EPKIT_INSTANTIATE(int32_t);
EPKIT_INSTANTIATE(int64_t);
EPKIT_INSTANTIATE(uint32_t);
EPKIT_INSTANTIATE(uint64_t);

}  // namespace epkit
