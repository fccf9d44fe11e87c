#include "kernels/primitives/attention.h"

#include <cmath>

#include "kernels/primitives/gemm.h"
#include "kernels/primitives/query_panels.h"

namespace epkit {
namespace {

// With fewer queries than this, packing keys and values costs more than it saves.
constexpr int64_t kMinQueriesToPack = 4;
constexpr int64_t kFloatsPerLine = kAlignment / sizeof(float);

struct Query {
  int64_t batch, head, row;
};

// Turns the scores of the keys in `range` into a softmax over just those. Gives the largest logit.
float softmax(const AttentionProblem& p, const Query& query, KeyRange range, float* scores) {
  const simd::Table& table = simd::table();
  float scale = p.scale;
  if (p.softcap > 0) {
    table.normalize(scores, 0, scale / p.softcap, nullptr, nullptr, scores, range.size());
    table.activate({simd::Activation::Kind::kTanh}, scores, scores, range.size());
    scale = p.softcap;
  }
  const float* mask =
      p.mask.data ? p.mask.row(query.batch, query.head, query.row) + range.begin : nullptr;
  return table.softmax(scores, scale, mask, scores, range.size());
}

// The sum of e^(logit - peak), from a softmax: the peak's own weight is its reciprocal.
float denominator_of(const float* weights, int64_t count) {
  return 1 / simd::table().largest_magnitude(weights, count);
}

// Turns the scores of all the keys that a query sees into its final weights.
void weigh(const AttentionProblem& p, const Query& query, KeyRange range, float* scores) {
  const int64_t count = range.size();
  if (count == 0) {
    return;
  }
  const float peak = softmax(p, query, range, scores);
  if ((peak == -INFINITY && p.zero_when_masked) || (p.zero_nans && std::isnan(*scores))) {
    std::fill_n(scores, count, 0.0f);
  } else if (p.sinks) {
    const float sunk = std::exp(p.sinks[query.head] - peak) / denominator_of(scores, count);
    simd::table().normalize(scores, 0, 1 / (1 + sunk), nullptr, nullptr, scores, count);
  }
}

double work_of(const AttentionProblem& p) {
  return 1.0 * p.batch * p.heads * p.queries * p.keys * (4 + (p.head_size + p.value_size) / 8.0);
}

// For prompts. Most go in panels of queries. For the rest, keys and values are packed, and meet a
// block of one head's queries at a time.
class ManyQueries {
 public:
  explicit ManyQueries(const AttentionProblem& problem)
      : p_(problem), score_stride_(round_up(problem.keys, kFloatsPerLine)) {
    constexpr int64_t kScoreFloats = 16 << 10;
    const int64_t tile = simd::table().tile_rows;
    const int64_t fitting = kScoreFloats / std::max<int64_t>(score_stride_, 1) / tile;
    block_rows_ = std::clamp<int64_t>(fitting, 4, 24) * tile;
  }

  void run(Run& run) const {
    const int64_t heads = p_.batch * p_.heads;
    const int threads = run.threads_for(work_of(p_));
    const int64_t width = simd::table().panel_width;
    const bool in_panels =
        p_.queries >= width && p_.softcap <= 0 && !p_.sinks && !p_.precision.loops;
    const int64_t unit = in_panels ? width : block_rows_;
    // Each part packs the keys again, so heads are only cut up to keep all threads busy, or to keep
    // tasks short and their queries in the cache.
    const int64_t units = ceil_div(p_.queries, unit);
    const int64_t for_balance = threads > 1 ? ceil_div(2 * threads, heads) : 1;
    const int64_t parts = std::clamp(for_balance, ceil_div(units, kMaxPartQueries / unit), units);
    const auto first_query = [&](int64_t part) {
      return std::min(round_up(p_.queries * part / parts, in_panels ? width : 1), p_.queries);
    };
    run.parallel(heads * parts, threads, [&](int64_t task, Worker& worker) {
      // Later queries see more keys. They go first, so that the short tasks even out the end.
      const int64_t head = task / parts, part = parts - 1 - task % parts;
      const QueryRange queries = {head / p_.heads, head % p_.heads, first_query(part),
                                  first_query(part + 1)};
      const auto in_rows = [&](const QueryRange& range) { attend_rows(worker, range); };
      if (in_panels) {
        attend_in_panels(worker, p_, queries, in_rows);
      } else {
        in_rows(queries);
      }
    });
  }

 private:
  static constexpr int64_t kMaxPartQueries = 512;

  void attend_rows(Worker& worker, const QueryRange& queries) const {
    const int64_t batch = queries.batch, head = queries.head, end = queries.end;
    // Keys that none of these queries sees may be a cache's unwritten rows, so they are not read.
    const KeyRange packed = keys_seen_by(p_, queries);
    const auto part_of = [&](const Heads& all, int64_t size) {
      const float* const data = all.row(batch, head / (p_.heads / p_.kv_heads), packed.begin);
      return Matrix<float>{data, packed.size(), size, all.row_stride};
    };
    const PackedOperand k(worker, part_of(p_.k, p_.head_size).transposed(),
                          p_.precision.at_depth(p_.head_size));
    // By all the keys, so that the rounding does not depend on how the queries are shared out.
    const PackedOperand v(worker, part_of(p_.v, p_.value_size), p_.precision.at_depth(p_.keys));
    const Scratch<float> scores = worker.scratch<float>(checked_mul(block_rows_, score_stride_));
    for (int64_t block = queries.first; block < end; block += block_rows_) {
      const int64_t rows = std::min(block_rows_, end - block);
      const int64_t keys = keys_seen_by(p_, {batch, head, block, block + rows}).end - packed.begin;
      const MatrixRows q({p_.q.row(batch, head, block), rows, p_.head_size, p_.q.row_stride});
      gemm(worker, q, rows, k.first_columns(keys), {scores.data(), score_stride_});
      for (int64_t row = 0; row < rows; ++row) {
        const KeyRange range = visible_keys(p_, batch, block + row);
        float* const weights = &scores[row * score_stride_];
        float* const visible = weights + (range.begin - packed.begin);
        weigh(p_, {batch, head, block + row}, range, visible);
        std::fill(weights, visible, 0.0f);
        std::fill(visible + range.size(), weights + keys, 0.0f);
      }
      gemm(worker, MatrixRows({scores.data(), rows, keys, score_stride_}), rows, v.first_rows(keys),
           {p_.output.row(batch, head, block), p_.output.row_stride});
    }
  }

  const AttentionProblem& p_;
  int64_t score_stride_;
  int64_t block_rows_;
};

// For decoding, where the time goes into reading the cache. A group is one query's heads that share
// keys, and reads them once. Where groups are too few to keep the threads busy, the keys are split.
class FewQueries {
 public:
  explicit FewQueries(const AttentionProblem& problem)
      : p_(problem),
        group_size_(p_.heads / p_.kv_heads),
        groups_(p_.batch * p_.kv_heads * p_.queries) {
    // The number of threads has no say here, so that the rounding does not depend on it.
    constexpr int64_t kWantedTasks = 32, kMinKeysPerPart = 128;
    parts_ = std::clamp<int64_t>(p_.keys / kMinKeysPerPart, 1, ceil_div(kWantedTasks, groups_));
  }

  void run(Run& run) const {
    const int threads = run.threads_for(work_of(p_));
    if (parts_ == 1) {
      return run.parallel(groups_, threads, [&](int64_t group, Worker& worker) {
        attend_whole(worker, first_query(group));
      });
    }
    const int64_t count = groups_ * parts_ * group_size_;
    const Scratch<Partial> partials = run.scratch<Partial>(count);
    const Scratch<float> values = run.scratch<float>(checked_mul(count, p_.value_size));
    run.parallel(groups_ * parts_, threads, [&](int64_t task, Worker& worker) {
      const int64_t at = task * group_size_;
      attend_part(worker, first_query(task / parts_), task % parts_, &partials[at],
                  &values[at * p_.value_size]);
    });
    for (int64_t group = 0; group < groups_; ++group) {
      const int64_t at = group * parts_ * group_size_;
      if (!join_parts(run, first_query(group), &partials[at], &values[at * p_.value_size])) {
        attend_whole(run, first_query(group));
      }
    }
  }

 private:
  // Of one head's softmax over a part of the keys.
  struct Partial {
    float peak, denominator;
  };

  Query first_query(int64_t group) const {
    const int64_t kv_head = group / p_.queries;
    return {kv_head / p_.kv_heads, kv_head % p_.kv_heads * group_size_, group % p_.queries};
  }

  // to_weights(member, scores) turns the scores of one of the group's heads into weights.
  template <class ToWeights>
  void attend_keys(Worker& worker, const Query& first, KeyRange range, float* y, int64_t y_stride,
                   ToWeights to_weights) const {
    const int64_t kv_head = first.head / group_size_;
    const int64_t stride = round_up(range.size(), kFloatsPerLine);
    const Scratch<float> scores = worker.scratch<float>(checked_mul(group_size_, stride));
    simd::table().matrix_times_vectors({.matrix = p_.k.row(first.batch, kv_head, range.begin),
                                        .stride = p_.k.row_stride,
                                        .rows = range.size(),
                                        .columns = p_.head_size,
                                        .count = group_size_,
                                        .x = p_.q.row(first.batch, first.head, first.row),
                                        .x_stride = p_.q.head_stride,
                                        .y = scores.data(),
                                        .y_stride = stride});
    for (int64_t member = 0; member < group_size_; ++member) {
      to_weights(member, scores.data() + member * stride);
    }
    simd::table().vectors_times_matrix({.matrix = p_.v.row(first.batch, kv_head, range.begin),
                                        .stride = p_.v.row_stride,
                                        .rows = range.size(),
                                        .columns = p_.value_size,
                                        .count = group_size_,
                                        .x = scores.data(),
                                        .x_stride = stride,
                                        .y = y,
                                        .y_stride = y_stride});
  }

  void attend_whole(Worker& worker, const Query& first) const {
    const KeyRange range = visible_keys(p_, first.batch, first.row);
    attend_keys(worker, first, range, p_.output.row(first.batch, first.head, first.row),
                p_.output.head_stride, [&](int64_t member, float* scores) {
                  weigh(p_, {first.batch, first.head + member, first.row}, range, scores);
                });
  }

  void attend_part(Worker& worker, const Query& first, int64_t part, Partial* partials,
                   float* values) const {
    const KeyRange all = visible_keys(p_, first.batch, first.row);
    const KeyRange range = {all.begin + all.size() * part / parts_,
                            all.begin + all.size() * (part + 1) / parts_};
    attend_keys(worker, first, range, values, p_.value_size, [&](int64_t member, float* scores) {
      const float peak = softmax(p_, {first.batch, first.head + member, first.row}, range, scores);
      if (peak == -INFINITY) {  // All masked, as padding is.
        std::fill_n(scores, range.size(), 0.0f);
        partials[member] = {peak, 0};
      } else {
        partials[member] = {peak, denominator_of(scores, range.size())};
      }
    });
  }

  // False if a head has no ordinary softmax, because all its keys are masked or a score is NaN.
  bool join_parts(Run& run, const Query& first, const Partial* partials,
                  const float* values) const {
    const Scratch<float> shares = run.scratch<float>(parts_);
    for (int64_t member = 0; member < group_size_; ++member) {
      const int64_t head = first.head + member;
      float peak = -INFINITY;
      for (int64_t part = 0; part < parts_; ++part) {
        peak = std::max(peak, partials[part * group_size_ + member].peak);
      }
      float total = p_.sinks ? std::exp(p_.sinks[head] - peak) : 0;
      for (int64_t part = 0; part < parts_; ++part) {
        const Partial& partial = partials[part * group_size_ + member];
        shares[part] = partial.denominator * std::exp(partial.peak - peak);
        total += shares[part];
      }
      if (!std::isfinite(total)) {
        return false;
      }
      for (float& share : shares.span()) {
        share /= total;
      }
      simd::table().vector_times_matrix(values + member * p_.value_size,
                                        group_size_ * p_.value_size, parts_, p_.value_size,
                                        shares.data(), p_.output.row(first.batch, head, first.row));
    }
    return true;
  }

  const AttentionProblem& p_;
  int64_t group_size_, groups_, parts_;
};

}  // namespace

void attend(Run& run, const AttentionProblem& p) {
  if (Shape{p.batch, p.heads, p.queries, p.value_size}.count() == 0) {
    return;
  }
  require(p.kv_heads > 0 && p.heads % p.kv_heads == 0, p.heads, " query heads cannot share ",
          p.kv_heads, " key heads");
  if (p.queries >= kMinQueriesToPack) {
    ManyQueries(p).run(run);
  } else {
    FewQueries(p).run(run);
  }
}

}  // namespace epkit
