// ONNX's Attention and RotaryEmbedding, in float.
#include <cmath>

#include "kernels/attention/heads.h"

namespace epkit {
namespace {

HeadTensor as_heads(const Tensor& tensor, int64_t heads) {
  return tensor.rank() == 4 ? HeadTensor::of(tensor) : HeadTensor::split(tensor, heads);
}

Tensor additive(Run& run, const Tensor& mask) {
  if (mask.dtype() != DType::kBool) {
    return mask;
  }
  const Tensor sums = run.temporary(DType::kFloat, mask.shape());
  const uint8_t* const allowed = mask.raw<uint8_t>();
  std::transform(allowed, allowed + mask.count(), sums.raw<float>(),
                 [](uint8_t yes) { return yes ? 0.0f : -INFINITY; });
  return sums;
}

class Attention final : public Kernel {
  enum Input { kQ, kK, kV, kMask, kPastKey, kPastValue, kLengths };
  enum Output { kY, kPresentKey, kPresentValue, kScores };

 public:
  explicit Attention(const Setup& setup)
      : q_heads_(setup.integer("q_num_heads")),
        kv_heads_(setup.integer("kv_num_heads")),
        softcap_(static_cast<float>(setup.real("softcap"))),
        left_(setup.integer("left_window_size")),
        right_(setup.integer("right_window_size")),
        precision_(precision_of(setup)) {
    require(left_ >= -1 && right_ >= -1, "a window size is -1 or more, not ",
            std::min(left_, right_));
    const int64_t mode = setup.integer("qk_matmul_output_mode");
    require(mode >= 0 && mode <= 3, "qk_matmul_output_mode is from 0 to 3, not ", mode);
    stage_ = static_cast<ScoreStage>(mode);
    if (setup.has("scale")) {
      scale_ = static_cast<float>(setup.real("scale"));
    }
    constexpr int64_t kUnbounded = int64_t{1} << 60;
    left_ = left_ < 0 ? kUnbounded : std::min(left_, kUnbounded);
    right_ = setup.flag("is_causal") ? 0 : right_ < 0 ? kUnbounded : std::min(right_, kUnbounded);
  }

  void run(Call& call) const override {
    const int rank = call.input(kQ).rank();
    require(call.input(kK).rank() == rank && call.input(kV).rank() == rank,
            "queries, keys and values must have the same rank");
    require(!call.optional_input(kPastKey) == !call.optional_input(kPastValue),
            "past_key and past_value must be given together");
    const HeadTensor q = as_heads(call.input(kQ), q_heads_);
    Tensor keys, values;
    const HeadTensor k = with_past(call, kK, kPastKey, kPresentKey, keys);
    const HeadTensor v = with_past(call, kV, kPastValue, kPresentValue, values);
    const HeadTensor y = output_heads(call, kY, {q.batch, q.heads, q.rows, v.size}, rank == 3);
    AttentionProblem problem = attention_problem(q, k, v, y, scale_);
    problem.precision = precision_;
    problem.softcap = softcap_;
    problem.zero_when_masked = true;

    int64_t masked_from = k.rows;  // A short mask hides the keys past its end.
    Tensor mask;
    if (const Tensor* given = call.optional_input(kMask)) {
      mask = additive(call.run, *given);
      masked_from = mask.dim(-1);
      require(masked_from <= k.rows, "a mask of ", mask.shape(), " does not fit ", k.rows, " keys");
      problem.mask = mask_view(mask, problem);
    }
    const int64_t past = call.optional_input(kPastKey) ? call.input(kPastKey).dim(2) : 0;
    const int64_t* lengths = key_lengths(call, k);
    const auto visible = [&](int64_t batch, int64_t query) {
      const int64_t position = query + (lengths ? lengths[batch] - q.rows : past);
      const int64_t end = lengths ? std::min(lengths[batch], masked_from) : masked_from;
      return KeyRange{position - left_, std::min(end, position + right_ + 1)};
    };
    problem.visible.emplace(visible);
    if (lengths && k.batch > 0 && !call.wants(kScores)) {
      // The keys are then a cache with room to spare, which must cost nothing.
      problem.keys = *std::max_element(lengths, lengths + k.batch);
    }
    attend(call.run, problem);
    if (call.wants(kScores)) {
      const Shape shape = {q.batch, q.heads, q.rows, k.rows};
      write_scores(call.run, problem, stage_, call.output(kScores, DType::kFloat, shape));
    }
  }

 private:
  // `storage` keeps the result alive, if it had to be put together.
  HeadTensor with_past(Call& call, Input input, Input past_input, Output output,
                       Tensor& storage) const {
    const HeadTensor fresh = as_heads(call.input(input), kv_heads_);
    std::optional<HeadTensor> past;
    if (call.optional_input(past_input)) {
      past = HeadTensor::of(call.input(past_input));
    } else if (!call.wants(output)) {
      return fresh;
    }
    const int64_t rows = fresh.rows + (past ? past->rows : 0);
    storage = cache_output(call, output, {fresh.batch, fresh.heads, rows, fresh.size});
    const HeadTensor all = HeadTensor::of(storage);
    concatenate(call.run, all, past ? &*past : nullptr, fresh);
    return all;
  }

  static const int64_t* key_lengths(const Call& call, const HeadTensor& k) {
    const Tensor* lengths = call.optional_input(kLengths);
    if (!lengths) {
      return nullptr;
    }
    require(!call.optional_input(kPastKey), "nonpad_kv_seqlen cannot be combined with past_key");
    require(lengths->count() == k.batch, "nonpad_kv_seqlen has the shape ", lengths->shape(),
            ", but the batch has ", k.batch, " entries");
    for (const int64_t length : lengths->span<int64_t>()) {
      require(length >= 0 && length <= k.rows, "nonpad_kv_seqlen is ", length, ", but there are ",
              k.rows, " keys");
    }
    return lengths->data<int64_t>();
  }

  int64_t q_heads_, kv_heads_;
  float softcap_;
  int64_t left_, right_;  // How far a query sees, to either side of its own position.
  Precision precision_;
  ScoreStage stage_;
  std::optional<float> scale_;
};

// With `from_start`, a single position is that of the first token, as com.microsoft's operator has
// it.
class RotaryEmbedding final : public Kernel {
 public:
  explicit RotaryEmbedding(const Setup& setup)
      : heads_(setup.integer("num_heads")),
        width_(setup.integer("rotary_embedding_dim")),
        interleaved_(setup.flag("interleaved")),
        from_start_(setup.flag("from_start")) {}

  void run(Call& call) const override {
    const Tensor& input = call.input(0);
    const Tensor& cosines = call.input(1);
    const int64_t rotated = 2 * cosines.dim(-1);
    const bool infers_heads = from_start_ && heads_ == 0 && rotated > 0;
    const HeadTensor x = as_heads(input, infers_heads ? input.dim(-1) / rotated : heads_);
    require(rotated == (width_ ? width_ : x.size), "caches of ", cosines.shape(), " do not rotate ",
            width_ ? width_ : x.size, " elements");

    const Tensor* ids = call.optional_input(3);
    require(cosines.rank() == (ids ? 2 : 3), "the caches need ", ids ? 2 : 3,
            " axes here, but have the shape ", cosines.shape());
    const int64_t* const positions = ids ? ids->data<int64_t>() : nullptr;
    const bool counts_up = ids && from_start_ && ids->count() == 1;
    const Shape strides =
        broadcast_strides(ids ? ids->shape() : cosines.shape().slice(0, 2), {x.batch, x.rows});
    const auto position = [&](int64_t batch, int64_t row) {
      const int64_t at = batch * strides[0] + row * strides[1];
      return !ids ? at : positions[at] + (counts_up ? row : 0);
    };
    const HeadTensor y = output_heads(call, 0, x.shape(), input.rank() == 3);
    rotate(call.run, x, {cosines, call.input(2), interleaved_, position}, y.view);
  }

 private:
  int64_t heads_, width_;
  bool interleaved_, from_start_;
};

EPKIT_KERNEL(Attention, "Attention");
EPKIT_KERNEL(RotaryEmbedding, "RotaryEmbedding");

}  // namespace
}  // namespace epkit
