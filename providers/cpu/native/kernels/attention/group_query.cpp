// com.microsoft's GroupQueryAttention: causal attention over a cache that may have room to spare.
#include "kernels/attention/heads.h"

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
  kQueryLengths = 16,
};
enum Output { kY, kPresentKey, kPresentValue };

// The length and the position of each sequence of the batch.
class Lengths {
 public:
  Lengths(const Call& call, const HeadTensor& q, int64_t fresh_keys)
      : queries_(q.rows), fresh_keys_(fresh_keys), longest_(call.input(kTotalLength).to_integer()) {
    const auto per_sequence = [&](const Tensor* given, const char* name) {
      require(!given || given->count() == q.batch, name, " must have one entry for each of ",
              q.batch, " sequences");
      return given ? given->data<int32_t>() : nullptr;
    };
    last_keys_ = per_sequence(&call.input(kLastKeys), "seqlens_k");
    valid_queries_ = per_sequence(call.optional_input(kQueryLengths), "query_seqlens");
    require(longest_ >= 0, "total_sequence_length is negative");
    for (int64_t batch = 0; batch < q.batch; ++batch) {
      require(total(batch) >= 0 && total(batch) <= longest_ && start(batch) >= 0 &&
                  start(batch) <= total(batch),
              "seqlens_k is ", last_keys_[batch], ", which does not fit ", queries_,
              " new tokens and a total_sequence_length of ", longest_);
    }
  }

  int64_t longest() const { return longest_; }
  int64_t total(int64_t batch) const { return int64_t{last_keys_[batch]} + 1; }

  // The position of the first query. A first prompt is padded on the right, and so starts at zero.
  int64_t start(int64_t batch) const {
    if (valid_queries_) {
      return total(batch) - valid_queries_[batch];
    }
    return queries_ == longest_ ? 0 : total(batch) - queries_;
  }

  // How many keys come from the cache. Layers that share another's cache bring none of their own.
  int64_t cached(int64_t batch) const { return fresh_keys_ ? start(batch) : total(batch); }

 private:
  int64_t queries_, fresh_keys_, longest_;
  const int32_t* last_keys_;
  const int32_t* valid_queries_;
};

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
        softcap_(static_cast<float>(setup.real("softcap"))) {
    require(heads_ > 0 && kv_heads_ > 0 && heads_ <= INT32_MAX && heads_ % kv_heads_ == 0, heads_,
            " query heads cannot share ", kv_heads_, " key heads");
    if (setup.real("scale") != 0) {
      scale_ = static_cast<float>(setup.real("scale"));
    }
  }

  void run(Call& call) const override {
    auto [q, k, v] = read_parts(call);
    require(k.batch == q.batch && (k.rows == q.rows || k.rows == 0) && v.shape() == k.shape(),
            "queries ", q.shape(), ", keys ", k.shape(), " and values ", v.shape(), " do not fit");
    const Lengths lengths(call, q, k.rows);
    Tensor rotated[2], caches[2];
    if (rotates_) {
      rotated[0] = rotate_part(call, q, lengths);
      rotated[1] = rotate_part(call, k, lengths);
      q = HeadTensor::of(rotated[0]);
      k = HeadTensor::of(rotated[1]);
    }
    for (int i = 0; i < 2; ++i) {
      std::optional<HeadTensor> past;
      if (call.optional_input(kPastKey + i)) {
        past = HeadTensor::of(call.input(kPastKey + i));
      }
      const int64_t rows = std::max(lengths.longest(), past ? past->rows : 0);
      caches[i] = cache_output(call, kPresentKey + i, {k.batch, k.heads, rows, k.size});
      fill_cache(call.run, HeadTensor::of(caches[i]), past ? &*past : nullptr, i == 0 ? k : v,
                 [&](int64_t batch) { return lengths.cached(batch); });
    }

    const HeadTensor y = output_heads(call, kY, q.shape(), true);
    AttentionProblem problem =
        attention_problem(q, HeadTensor::of(caches[0]), HeadTensor::of(caches[1]), y, scale_);
    problem.keys = lengths.longest();
    problem.softcap = softcap_;
    problem.zero_when_masked = true;
    if (const Tensor* bias = call.optional_input(kScoreBias)) {
      require(bias->dim(-1) >= problem.keys, "an attention bias of ", bias->shape(),
              " does not fit ", problem.keys, " keys");
      problem.mask = mask_view(*bias, problem);
    }
    Tensor sinks;
    if (smooth_ || call.optional_input(kSinks)) {
      sinks = read_sinks(call);
      problem.sinks = sinks.data<float>();
    }
    const auto visible = [&](int64_t batch, int64_t query) {
      const int64_t end = causal_ ? lengths.start(batch) + query + 1 : lengths.total(batch);
      return KeyRange{window_ > 0 ? end - window_ : 0, std::min(end, lengths.total(batch))};
    };
    problem.visible.emplace(visible);
    attend(call.run, problem);
  }

  InPlace in_place(int output) const override {
    const bool is_cache = output == kPresentKey || output == kPresentValue;
    return is_cache ? InPlace{kPastKey + (output - kPresentKey), true} : InPlace{};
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

  Tensor rotate_part(Call& call, const HeadTensor& x, const Lengths& lengths) const {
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
      return std::min(lengths.start(batch) + row, lengths.longest() - 1);
    };
    const Tensor y = call.run.temporary(DType::kFloat, x.shape());
    rotate(call.run, x, {call.input(kCosines), call.input(kSines), interleaved_, position},
           HeadTensor::of(y).view);
    return y;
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
  bool causal_, rotates_, interleaved_, smooth_;
  float softcap_;
  std::optional<float> scale_;
};

EPKIT_KERNEL(GroupQueryAttention, "GroupQueryAttention");

}  // namespace
}  // namespace epkit
