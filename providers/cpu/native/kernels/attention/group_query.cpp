// com.microsoft's GroupQueryAttention: causal attention over a cache that may have room to spare.
// Its SparseAttention is lowered to this too.
#include <cmath>

#include "kernels/attention/block_sparse.h"
#include "kernels/attention/cache.h"

namespace epkit {
namespace {

enum Input {
  kQ,
  kK,
  kV,
  kPastKey,
  kPastValue,
  kLastKeys,
  kTotalLength,
  kCosines,
  kSines,
  kPositions,
  kScoreBias,
  kSinks,
  kKeyScale,
  kValueScale,
  kQueryNorm,
  kKeyNorm,
  kQueryLengths,
  kBlockRows,
  kBlockColumns,
};
enum Output { kY, kPresentKey, kPresentValue, kScores };

using Extents = std::span<Extent>;

// `longest` is an upper bound of the sequences' lengths. The origins are left at zero.
Scratch<Extent> read_extents(const Call& call, const HeadTensor& q, int64_t fresh_keys,
                             int64_t longest, bool slides) {
  const auto per_sequence = [&](const Tensor* given, const char* name) {
    require(!given || given->count() == q.batch, name, " must have one entry for each of ", q.batch,
            " sequences");
    return given ? given->data<int32_t>() : nullptr;
  };
  const int32_t* const last_keys = per_sequence(&call.input(kLastKeys), "seqlens_k");
  const int32_t* const valid = per_sequence(call.optional_input(kQueryLengths), "query_seqlens");
  Scratch<Extent> extents = call.run.scratch<Extent>(q.batch);
  for (int64_t batch = 0; batch < q.batch; ++batch) {
    const int64_t total = int64_t{last_keys[batch]} + 1;
    // A first prompt is padded on the right, and so starts at zero.
    const int64_t queries = valid ? valid[batch] : q.rows == longest ? total : q.rows;
    require(queries >= 0 && queries <= total && total <= longest, "seqlens_k is ", last_keys[batch],
            ", which does not fit ", valid ? queries : q.rows,
            " new tokens and a total_sequence_length of ", longest);
    require(queries <= q.rows, "query_seqlens is ", queries, ", but there are ", q.rows, " tokens");
    // Layers that share another's cache bring no keys of their own.
    const int64_t cached = fresh_keys ? total - queries : total;
    extents[batch] = {.start = total - queries,
                      .cached = cached,
                      .total = total,
                      .stored = valid || slides ? total : cached + fresh_keys,
                      .origin = 0};
  }
  return extents;
}

Tensor normalize_heads(Run& run, const HeadTensor& x, const Tensor& weight, float epsilon) {
  require(weight.count() == x.size, "q_norm_weight and k_norm_weight must have ", x.size,
          " elements, not ", weight.count());
  return scale_heads(run, x, weight.data<float>(),
                     [=](float mean_square) { return 1 / std::sqrt(mean_square + epsilon); });
}

// The columns of a bias are positions. This gives those from each sequence's origin on.
Tensor bias_from_origins(Run& run, const Tensor& bias, const AttentionProblem& p, Extents extents) {
  const Heads whole = mask_view(bias, p);
  const int64_t heads = whole.head_stride ? p.heads : 1;
  const Tensor part = run.temporary(DType::kFloat, {p.batch, heads, p.queries, p.keys});
  part.fill_zero();
  for (int64_t line = 0; line * p.keys < part.count(); ++line) {
    const int64_t batch = line / p.queries / heads;
    const float* const row = whole.row(batch, line / p.queries % heads, line % p.queries);
    std::copy(row + extents[batch].origin, row + extents[batch].total,
              part.raw<float>() + line * p.keys);
  }
  return part;
}

class GroupQueryAttention final : public Kernel {
 public:
  explicit GroupQueryAttention(const Setup& setup)
      : heads_(setup.integer("num_heads")),
        kv_heads_(setup.integer("kv_num_heads")),
        window_(setup.integer("local_window_size")),
        causal_(setup.flag("causal")),
        rotates_(setup.flag("do_rotary")),
        interleaved_(setup.flag("rotary_interleaved")),
        smooth_(setup.integer("smooth_softmax") == 1),
        slides_(setup.has("sliding_window_cache") && setup.flag("sliding_window_cache")),
        softcap_(static_cast<float>(setup.real("softcap"))),
        precision_(precision_of(setup)) {
    require(heads_ > 0 && kv_heads_ > 0 && heads_ <= INT32_MAX && heads_ % kv_heads_ == 0, heads_,
            " query heads cannot share ", kv_heads_, " key heads");
    require(!slides_ || (window_ > 0 && causal_),
            "sliding_window_cache needs causal attention and a positive local_window_size");
    if (setup.real("scale") != 0) {
      scale_ = static_cast<float>(setup.real("scale"));
    }
    if (setup.has("kv_cache_bit_width")) {
      cache_bits_ = setup.integer("kv_cache_bit_width");
      require(cache_bits_ == 4 || cache_bits_ == 8, "kv_cache_bit_width must be 4 or 8");
    }
    if (setup.has("q_norm_epsilon")) {
      norm_epsilons_ = {static_cast<float>(setup.real("q_norm_epsilon")),
                        static_cast<float>(setup.real("k_norm_epsilon"))};
    }
    if (setup.has("qk_output")) {
      const int64_t mode = setup.integer("qk_output");
      require(mode == 1 || mode == 2, "qk_output must be 1 or 2 for output_qk, not ", mode);
      require(!slides_, "output_qk cannot be combined with sliding_window_cache");
      score_stage_ = mode == 1 ? ScoreStage::kMasked : ScoreStage::kWeights;
    }
    if (setup.has("sparse_block_size")) {
      sparse_block_size_ = setup.integer("sparse_block_size");
    }
  }

  void run(Call& call) const override {
    std::array<HeadTensor, 3> parts = read_parts(call);
    auto& [q, k, v] = parts;
    require(k.batch == q.batch && (k.rows == q.rows || k.rows == 0) && k.size == q.size &&
                v.shape() == k.shape(),
            "queries ", q.shape(), ", keys ", k.shape(), " and values ", v.shape(), " do not fit");
    const int64_t longest = call.input(kTotalLength).to_integer();
    require(longest >= 0, "total_sequence_length is negative");
    const Scratch<Extent> storage = read_extents(call, q, k.rows, longest, slides_);
    const Extents extents = storage.span();
    Tensor prepared[2];
    for (int i = 0; i < 2; ++i) {
      if (norm_epsilons_) {
        prepared[i] =
            normalize_heads(call.run, parts[i], call.input(kQueryNorm + i), (*norm_epsilons_)[i]);
        parts[i] = HeadTensor::of(prepared[i]);
      }
      if (rotates_) {
        prepared[i] = rotate_part(call, parts[i], extents, longest);
        parts[i] = HeadTensor::of(prepared[i]);
      }
    }

    const CacheLayout layout = cache_layout(call, longest);
    const auto open = [&](int i) {
      return Cache(call.optional_input(kPastKey + i), parts[1 + i], row_format(call, i, k), layout,
                   extents);
    };
    const Cache caches[] = {open(0), open(1)};
    const bool gathers = choose_origins(layout, extents, caches[0].holds_floats());
    int64_t keys = score_stage_ ? longest : 0;
    for (const Extent& extent : extents) {
      keys = std::max(keys, extent.total - extent.origin);
    }
    Tensor seen[2];
    for (int i = 0; i < 2; ++i) {
      if (gathers) {
        seen[i] = caches[i].gather(call.run, keys);
        caches[i].store(call, kPresentKey + i);
      } else {
        seen[i] = caches[i].store(call, kPresentKey + i);
      }
    }

    const HeadTensor y = output_heads(call, kY, q.shape(), true);
    AttentionProblem problem =
        attention_problem(q, HeadTensor::of(seen[0]), HeadTensor::of(seen[1]), y, scale_);
    problem.keys = keys;
    solve(call, problem, extents);
  }

  InPlace in_place(int output) const override {
    const bool is_cache = output == kPresentKey || output == kPresentValue;
    return is_cache ? InPlace{kPastKey + (output - kPresentKey), !slides_} : InPlace{};
  }

 private:
  std::array<HeadTensor, 3> read_parts(const Call& call) const {
    const Tensor& q = call.input(kQ);
    if (call.optional_input(kK)) {
      return {HeadTensor::split(q, heads_), HeadTensor::split(call.input(kK), kv_heads_),
              HeadTensor::split(call.input(kV), kv_heads_)};
    }
    const int64_t size = HeadTensor::split(q, heads_ + 2 * kv_heads_).size;
    return {HeadTensor::split(q, heads_, 0, heads_ * size),
            HeadTensor::split(q, kv_heads_, heads_ * size, kv_heads_ * size),
            HeadTensor::split(q, kv_heads_, (heads_ + kv_heads_) * size, kv_heads_ * size)};
  }

  Tensor rotate_part(Call& call, const HeadTensor& x, Extents extents, int64_t longest) const {
    const Tensor* ids = call.optional_input(kPositions);
    const int64_t* const positions = ids ? ids->data<int64_t>() : nullptr;
    const bool counts_up = ids && ids->count() == 1;
    if (ids && !counts_up) {
      require(ids->rank() == 2 && ids->dim(0) == x.batch && ids->dim(1) >= x.rows,
              "position_ids of ", ids->shape(), " do not fit ", x.shape());
    }
    const auto position = [&](int64_t batch, int64_t row) -> int64_t {
      if (ids) {
        return counts_up ? positions[0] + row : positions[batch * ids->shape()[1] + row];
      }
      // A padding token's position may lie past the end of the rotary caches, so clamp it.
      return std::min(extents[batch].start + row, longest - 1);
    };
    const Tensor y = call.run.temporary(DType::kFloat, x.shape());
    rotate(call.run, x, {call.input(kCosines), call.input(kSines), interleaved_, position},
           HeadTensor::of(y).view);
    return y;
  }

  // Of the keys (0) or the values (1). Both have the type of the past keys.
  RowFormat row_format(const Call& call, int index, const HeadTensor& rows) const {
    if (cache_bits_) {
      return {call.run, *cache_bits_, call.optional_input(kKeyScale + index), rows};
    }
    const Tensor* past = call.optional_input(kPastKey);
    return {past ? past->dtype() : DType::kFloat, rows};
  }

  CacheLayout cache_layout(const Call& call, int64_t longest) const {
    const Tensor* past = call.optional_input(kPastKey);
    const int64_t rows = past ? past->dim(2) : 0;
    if (!slides_) {
      return {std::max(longest, rows)};
    }
    require(rows >= window_, "a sliding cache of ", rows, " tokens cannot hold a window of ",
            window_);
    return {rows, window_};
  }

  // Attention reads the present caches if it can. It needs a copy if they are not float32, or if a
  // long chunk evicts keys that its first queries see. Says whether it does.
  bool choose_origins(const CacheLayout& layout, Extents extents, bool holds_floats) const {
    const auto first_seen = [&](const Extent& extent) -> int64_t {
      const bool skips = window_ > 0 && causal_ && !score_stage_;
      return skips ? std::clamp<int64_t>(extent.start + 1 - window_, 0, extent.total) : 0;
    };
    const bool gathers = !holds_floats || std::ranges::any_of(extents, [&](const Extent& extent) {
      return first_seen(extent) < layout.first_position(extent.total);
    });
    for (Extent& extent : extents) {
      require(first_seen(extent) >= layout.first_position(extent.cached),
              "the sliding cache has evicted keys that the first query sees");
      extent.origin = gathers ? first_seen(extent) : layout.first_position(extent.total);
    }
    return gathers;
  }

  void solve(Call& call, AttentionProblem problem, Extents extents) const {
    problem.softcap = softcap_;
    problem.precision = precision_;
    problem.zero_when_masked = true;
    const std::optional<Tensor> bias = read_bias(call, problem, extents);
    problem.mask = bias ? mask_view(*bias, problem) : Heads{};
    Tensor sinks;
    if (smooth_ || call.optional_input(kSinks)) {
      sinks = read_sinks(call);
      problem.sinks = sinks.data<float>();
    }
    const auto visible = [&](int64_t batch, int64_t query) {
      const Extent& extent = extents[batch];
      const int64_t end = causal_ ? extent.start + query + 1 : extent.total;
      const int64_t begin = window_ > 0 && window_ < end ? end - window_ : 0;
      return KeyRange{begin - extent.origin, std::min(end, extent.total) - extent.origin};
    };
    problem.visible.emplace(visible);
    if (sparse_block_size_) {
      const BlockLayouts layouts = {call.input(kBlockRows), call.input(kBlockColumns),
                                    *sparse_block_size_};
      attend_to_blocks(call.run, problem, layouts, extents);
    } else {
      attend(call.run, problem);
    }
    if (score_stage_ && call.wants(kScores)) {
      const Shape shape = {problem.batch, problem.heads, problem.queries, problem.keys};
      write_scores(call.run, problem, *score_stage_, call.output(kScores, DType::kFloat, shape),
                   *score_stage_ == ScoreStage::kMasked ? 0 : -INFINITY);
    }
  }

  static std::optional<Tensor> read_bias(Call& call, const AttentionProblem& problem,
                                         Extents extents) {
    const Tensor* bias = call.optional_input(kScoreBias);
    if (!bias) {
      return std::nullopt;
    }
    bool from_zero = true;
    for (const Extent& extent : extents) {
      const int64_t keys = std::max(problem.keys, extent.total);
      require(bias->dim(-1) >= keys, "an attention bias of ", bias->shape(), " does not fit ", keys,
              " keys");
      from_zero = from_zero && extent.origin == 0;
    }
    return from_zero ? *bias : bias_from_origins(call.run, *bias, problem, extents);
  }

  Tensor read_sinks(Call& call) const {
    if (const Tensor* given = call.optional_input(kSinks)) {
      require(given->count() == heads_, "head_sink must have one entry for each of ", heads_,
              " heads");
      return *given;
    }
    const Tensor zeros = call.run.temporary(DType::kFloat, {heads_});
    zeros.fill_zero();
    return zeros;
  }

  int64_t heads_, kv_heads_, window_;
  bool causal_, rotates_, interleaved_, smooth_, slides_;
  float softcap_;
  Precision precision_;
  std::optional<float> scale_;
  std::optional<int64_t> cache_bits_, sparse_block_size_;
  std::optional<std::array<float, 2>> norm_epsilons_;  // For the queries and for the keys.
  std::optional<ScoreStage> score_stage_;
};

EPKIT_KERNEL(GroupQueryAttention, "GroupQueryAttention");

}  // namespace
}  // namespace epkit
