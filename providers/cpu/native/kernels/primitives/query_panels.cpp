#include "kernels/primitives/query_panels.h"

#include <cfloat>
#include <cmath>

#include "simd/table.h"

namespace epkit {
namespace {

constexpr int64_t kBlockScores = 3 << 10;
constexpr int64_t kMinBlockKeys = 96;

// The matrices have a column for each query, and zeros up to a whole number of vectors.
struct Panel {
  QueryRange queries;
  KeyRange keys;
  int64_t width;
  float* scaled_queries;  // [head_size, width]
  float* sums;            // [value_size, width]: the values, weighted by the softmax's terms.
  float *peaks, *totals;

  int64_t count() const { return queries.end - queries.first; }
};

// Each block of keys and values is made dense once, and meets all the panels.
class Panels {
 public:
  Panels(Worker& worker, const AttentionProblem& problem, const QueryRange& queries)
      : p_(problem),
        table_(simd::table()),
        queries_(queries),
        block_keys_(std::max(kBlockScores / table_.panel_width, kMinBlockKeys)),
        panel_floats_((p_.head_size + p_.value_size + 2) * table_.panel_width),
        panels_(worker.scratch<Panel>(ceil_div(queries.end - queries.first, table_.panel_width))),
        storage_(worker.scratch<float>(checked_mul(panels_.size(), panel_floats_))),
        keys_(worker.scratch<float>(checked_mul(block_keys_, p_.head_size))),
        values_(worker.scratch<float>(checked_mul(block_keys_, p_.value_size))),
        scores_(worker.scratch<float>(block_keys_ * table_.panel_width)) {
    std::ranges::fill(storage_.span(), 0.0f);
    for (int64_t index = 0; index < panels_.size(); ++index) {
      panels_[index] = start_panel(index);
    }
  }

  void attend(Worker& worker, FunctionRef<void(const QueryRange&)> redo) const {
    // Keys that none of these queries sees may be a cache's unwritten rows, so they are not read.
    // Blocks begin at fixed keys, so that the rounding does not depend on how queries are shared
    // out.
    const KeyRange seen = keys_seen_by(p_, queries_);
    for (int64_t key = seen.begin - seen.begin % block_keys_; key < seen.end; key += block_keys_) {
      worker.poll();
      const KeyRange block = overlap(seen, {key, key + block_keys_});
      load(block);
      for (const Panel& panel : panels_.span()) {
        if (const KeyRange keys = overlap(block, panel.keys); keys.size() > 0) {
          add_keys(panel, keys, keys.begin - block.begin);
        }
      }
    }
    for (const Panel& panel : panels_.span()) {
      if (!finish(panel)) {
        redo(panel.queries);
      }
    }
  }

 private:
  static KeyRange overlap(KeyRange a, KeyRange b) {
    return {std::max(a.begin, b.begin), std::min(a.end, b.end)};
  }

  float* row_of(const Heads& all, const Panel& panel) const {
    return all.row(queries_.batch, queries_.head, panel.queries.first);
  }

  Panel start_panel(int64_t index) const {
    Panel panel{};
    panel.queries = queries_;
    panel.queries.first += index * table_.panel_width;
    panel.queries.end = std::min(queries_.end, panel.queries.first + table_.panel_width);
    panel.keys = keys_seen_by(p_, panel.queries);
    panel.width = round_up(panel.count(), table_.lanes);
    panel.scaled_queries = &storage_[index * panel_floats_];
    panel.sums = panel.scaled_queries + p_.head_size * panel.width;
    panel.peaks = panel.sums + p_.value_size * panel.width;
    panel.totals = panel.peaks + panel.width;
    table_.transpose(row_of(p_.q, panel), p_.q.row_stride, panel.scaled_queries, panel.width,
                     panel.count(), p_.head_size);
    table_.arithmetic(simd::Arithmetic::kMul, panel.scaled_queries, 1, &p_.scale, 0,
                      panel.scaled_queries, p_.head_size * panel.width);
    std::fill_n(panel.peaks, panel.width, -FLT_MAX);
    return panel;
  }

  void load(KeyRange block) const {
    const int64_t head = queries_.head / (p_.heads / p_.kv_heads);
    table_.copy_rows(p_.k.row(queries_.batch, head, block.begin), p_.k.row_stride, keys_.data(),
                     p_.head_size, block.size(), p_.head_size);
    table_.transpose(p_.v.row(queries_.batch, head, block.begin), p_.v.row_stride, values_.data(),
                     block_keys_, block.size(), p_.value_size);
  }

  // `offset` is that of the keys within the block that is loaded.
  void add_keys(const Panel& panel, KeyRange keys, int64_t offset) const {
    const bool masked = load_mask(panel, keys);
    multiply(&keys_[offset * p_.head_size], p_.head_size, keys.size(), p_.head_size,
             panel.scaled_queries, scores_.data(), panel.width, masked);
    hide_unseen(panel, keys);
    table_.softmax_columns({.scores = scores_.data(),
                            .rows = keys.size(),
                            .columns = panel.width,
                            .peaks = panel.peaks,
                            .totals = panel.totals,
                            .sums = panel.sums,
                            .sum_rows = p_.value_size});
    multiply(&values_[offset], block_keys_, p_.value_size, keys.size(), scores_.data(), panel.sums,
             panel.width, true);
  }

  void multiply(const float* a, int64_t a_stride, int64_t rows, int64_t depth, const float* b,
                float* c, int64_t width, bool accumulate) const {
    simd::GemmBlock block{};
    block.rows = rows;
    block.columns = block.c_stride = width;
    block.depth = depth;
    block.a = a;
    block.a_stride = a_stride;
    block.b = b;
    block.c = c;
    block.accumulate = accumulate;
    table_.gemm(block);
  }

  // Starts the scores as the mask. False if there is none, or it is all zeros here, as most are.
  bool load_mask(const Panel& panel, KeyRange keys) const {
    if (!p_.mask.data) {
      return false;
    }
    const float* const mask = row_of(p_.mask, panel) + keys.begin;
    const int64_t stride = p_.mask.row_stride;
    for (int64_t row = 0; row < (stride == 0 ? 1 : panel.count()); ++row) {
      if (table_.largest_magnitude(mask + row * stride, keys.size()) != 0) {
        if (panel.count() < panel.width) {
          std::fill_n(scores_.data(), keys.size() * panel.width, 0.0f);
        }
        table_.transpose(mask, stride, scores_.data(), panel.width, panel.count(), keys.size());
        return true;
      }
    }
    return false;
  }

  void hide_unseen(const Panel& panel, KeyRange keys) const {
    for (int64_t column = 0; column < panel.count() && p_.visible; ++column) {
      const KeyRange seen = visible_keys(p_, queries_.batch, panel.queries.first + column);
      for (const KeyRange outside : {KeyRange{0, seen.begin}, KeyRange{seen.end, p_.keys}}) {
        const KeyRange hidden = overlap(keys, outside);
        for (int64_t key = hidden.begin; key < hidden.end; ++key) {
          scores_[(key - keys.begin) * panel.width + column] = -INFINITY;
        }
      }
    }
  }

  // Writes the outputs, unless one of them is not finite.
  bool finish(const Panel& panel) const {
    std::fill(panel.totals + panel.count(), panel.totals + panel.width, 1.0f);
    for (int64_t row = 0; row < p_.value_size; ++row) {
      float* const sums = panel.sums + row * panel.width;
      table_.arithmetic(simd::Arithmetic::kDiv, sums, 1, panel.totals, 1, sums, panel.width);
    }
    if (!std::isfinite(table_.largest_magnitude(panel.sums, p_.value_size * panel.width))) {
      return false;
    }
    table_.transpose(panel.sums, panel.width, row_of(p_.output, panel), p_.output.row_stride,
                     p_.value_size, panel.count());
    return true;
  }

  const AttentionProblem& p_;
  const simd::Table& table_;
  QueryRange queries_;
  int64_t block_keys_, panel_floats_;
  Scratch<Panel> panels_;
  Scratch<float> storage_;
  Scratch<float> keys_;    // [key, head_size]
  Scratch<float> values_;  // [value_size, block_keys_]
  Scratch<float> scores_;  // [key, width]
};

}  // namespace

KeyRange visible_keys(const AttentionProblem& p, int64_t batch, int64_t query) {
  const KeyRange range = p.visible ? (*p.visible)(batch, query) : KeyRange{0, p.keys};
  const int64_t begin = std::clamp<int64_t>(range.begin, 0, p.keys);
  return {begin, std::clamp(range.end, begin, p.keys)};
}

KeyRange keys_seen_by(const AttentionProblem& p, const QueryRange& queries) {
  KeyRange seen = visible_keys(p, queries.batch, queries.first);
  for (int64_t query = queries.first + 1; query < queries.end && p.visible; ++query) {
    const KeyRange range = visible_keys(p, queries.batch, query);
    seen = {std::min(seen.begin, range.begin), std::max(seen.end, range.end)};
  }
  return seen;
}

void attend_in_panels(Worker& worker, const AttentionProblem& problem, const QueryRange& queries,
                      FunctionRef<void(const QueryRange&)> redo) {
  Panels(worker, problem, queries).attend(worker, redo);
}

}  // namespace epkit
