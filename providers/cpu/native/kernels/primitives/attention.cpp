#include "kernels/primitives/attention.h"

#include <cmath>

#include "kernels/primitives/gemm.h"

namespace epkit {
namespace {

// With fewer queries than this, packing keys and values costs more than it saves.
constexpr int64_t kMinQueriesToPack = 4;
constexpr int64_t kScoreFloats = 16 << 10;
constexpr int64_t kFloatsPerLine = kAlignment / sizeof(float);

class Attender {
 public:
  explicit Attender(const AttentionProblem& problem)
      : p_(problem), score_stride_(round_up(problem.keys, kFloatsPerLine)) {
    const int64_t tile = simd::table().tile_rows;
    const int64_t fitting = kScoreFloats / std::max<int64_t>(score_stride_, 1) / tile;
    block_rows_ = packs() ? std::clamp<int64_t>(fitting, 4, 24) * tile : 1;
  }

  int64_t block_rows() const { return block_rows_; }

  void run(Worker& worker, int64_t batch, int64_t head, int64_t first, int64_t end) const {
    const int64_t kv_head = head / (p_.heads / p_.kv_heads);
    const Matrix<float> k{p_.k.row(batch, kv_head, 0), p_.keys, p_.head_size, p_.k.row_stride};
    const Matrix<float> v{p_.v.row(batch, kv_head, 0), p_.keys, p_.value_size, p_.v.row_stride};
    if (packs()) {
      run_packed(worker, batch, head, first, end, k, v);
    } else {
      for (int64_t query = first; query < end; ++query) {
        run_single(worker, batch, head, query, k, v);
      }
    }
  }

 private:
  bool packs() const { return p_.queries >= kMinQueriesToPack; }

  KeyRange visible(int64_t batch, int64_t query) const {
    const KeyRange range = p_.visible ? (*p_.visible)(batch, query) : KeyRange{0, p_.keys};
    const int64_t begin = std::clamp<int64_t>(range.begin, 0, p_.keys);
    return {begin, std::clamp(range.end, begin, p_.keys)};
  }

  // Turns the scores within `range` into weights.
  void weigh(int64_t batch, int64_t head, int64_t query, KeyRange range, float* row) const {
    const simd::Table& table = simd::table();
    float* scores = row + range.begin;
    const int64_t count = range.end - range.begin;
    float scale = p_.scale;
    if (p_.softcap > 0) {
      table.normalize(scores, 0, scale / p_.softcap, nullptr, nullptr, scores, count);
      table.activate({simd::Activation::Kind::kTanh}, scores, scores, count);
      scale = p_.softcap;
    }
    const float* mask = p_.mask.data ? p_.mask.row(batch, head, query) + range.begin : nullptr;
    const float top = table.softmax(scores, scale, mask, scores, count);
    const bool masked = top == -INFINITY;
    if ((masked && p_.zero_when_masked) || (p_.zero_nans && count > 0 && std::isnan(*scores))) {
      std::fill_n(scores, count, 0.0f);
    } else if (p_.sinks && count > 0) {
      const float sunk = *std::max_element(scores, scores + count) * std::exp(p_.sinks[head] - top);
      table.normalize(scores, 0, 1 / (1 + sunk), nullptr, nullptr, scores, count);
    }
  }

  void run_single(Worker& worker, int64_t batch, int64_t head, int64_t query,
                  const Matrix<float>& k, const Matrix<float>& v) const {
    const Scratch<float> row = worker.scratch<float>(p_.keys);
    float* const scores = row.data();
    const KeyRange range = visible(batch, query);
    const int64_t count = range.end - range.begin;
    simd::table().matrix_times_vector(k.data + range.begin * k.row_stride, k.row_stride, count,
                                      k.columns, p_.q.row(batch, head, query),
                                      scores + range.begin);
    weigh(batch, head, query, range, scores);
    simd::table().vector_times_matrix(v.data + range.begin * v.row_stride, v.row_stride, count,
                                      v.columns, scores + range.begin,
                                      p_.output.row(batch, head, query));
  }

  void run_packed(Worker& worker, int64_t batch, int64_t head, int64_t first, int64_t end,
                  Matrix<float> k, Matrix<float> v) const {
    // Keys that none of these queries sees may be a cache's unwritten rows, so they are not read.
    int64_t keys = 0;
    for (int64_t query = first; query < end; ++query) {
      keys = std::max(keys, visible(batch, query).end);
    }
    k.rows = v.rows = keys;
    const PackedOperand packed_k(worker, k.transposed());
    const PackedOperand packed_v(worker, v);
    const Scratch<float> scores = worker.scratch<float>(checked_mul(block_rows_, score_stride_));
    for (int64_t block = first; block < end; block += block_rows_) {
      const int64_t rows = std::min(block_rows_, end - block);
      const MatrixRows q({p_.q.row(batch, head, block), rows, p_.head_size, p_.q.row_stride});
      gemm(worker, q, rows, packed_k, {scores.data(), score_stride_});
      for (int64_t row = 0; row < rows; ++row) {
        const KeyRange range = visible(batch, block + row);
        float* weights = &scores[row * score_stride_];
        weigh(batch, head, block + row, range, weights);
        std::fill(weights, weights + range.begin, 0.0f);
        std::fill(weights + range.end, weights + keys, 0.0f);
      }
      gemm(worker, MatrixRows({scores.data(), rows, keys, score_stride_}), rows, packed_v,
           {p_.output.row(batch, head, block), p_.output.row_stride});
    }
  }

  const AttentionProblem& p_;
  int64_t score_stride_;
  int64_t block_rows_;
};

}  // namespace

void attend(Run& run, const AttentionProblem& p) {
  if (Shape{p.batch, p.heads, p.queries, p.value_size}.count() == 0) {
    return;
  }
  require(p.kv_heads > 0 && p.heads % p.kv_heads == 0, p.heads, " query heads cannot share ",
          p.kv_heads, " key heads");
  const Attender attender(p);
  const int64_t heads = p.batch * p.heads;
  const double work_per_query = p.keys * (4 + (p.head_size + p.value_size) / 8.0);
  const int threads = run.threads_for(heads * p.queries * work_per_query);
  // Each part packs the keys again, so heads are only cut up to keep all threads busy, or to keep
  // tasks short.
  constexpr int64_t kMaxBlocksPerPart = 16;
  const int64_t blocks = ceil_div(p.queries, attender.block_rows());
  const int64_t for_balance = threads > 1 ? ceil_div(2 * threads, heads) : 1;
  const int64_t parts = std::clamp(for_balance, ceil_div(blocks, kMaxBlocksPerPart), blocks);
  run.parallel(heads * parts, threads, [&](int64_t task, Worker& worker) {
    const int64_t head = task / parts;
    const int64_t part = task % parts;
    attender.run(worker, head / p.heads, head % p.heads, p.queries * part / parts,
                 p.queries * (part + 1) / parts);
  });
}

}  // namespace epkit
