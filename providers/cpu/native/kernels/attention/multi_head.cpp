// com.microsoft's MultiHeadAttention. Its Attention, QAttention and DecoderMaskedMultiHeadAttention
// are lowered to this too.
#include "kernels/attention/heads.h"

namespace epkit {
namespace {

enum Input {
  kQ,
  kK,
  kV,
  kBias,
  kKeyMask,
  kScoreBias,
  kPastKey,
  kPastValue,
  kPastLength,
  kBeamSources,
  kBeamWidth
};
enum Output { kY, kPresentKey, kPresentValue, kScores };

// Part `index` of [batch, row, head, part, element].
HeadTensor interleaved_part(const Tensor& packed, int64_t parts, int64_t index) {
  const Shape& shape = packed.shape();
  require(shape.rank() == 5 && shape[3] == parts, "expected [batch, sequence, head, ", parts,
          ", element], got ", shape);
  const Shape strides = shape.strides();
  float* const data = packed.data<float>() + (packed.empty() ? 0 : index * shape[4]);
  return {{data, strides[0], strides[2], strides[1]}, shape[0], shape[2], shape[1], shape[4]};
}

// The keys, or the values, of [2, batch, head, row, element].
Tensor half_of(const Tensor& cache, int64_t index) {
  require(cache.rank() == 5 && cache.dim(0) == 2,
          "expected a cache of [2, batch, head, sequence, element], got ", cache.shape());
  return cache.window(index * cache.count() / 2, cache.shape().slice(1, 5));
}

Tensor with_bias(Run& run, const HeadTensor& x, const float* bias) {
  const Tensor sum = run.temporary(DType::kFloat, x.shape());
  const int64_t lines = sum.empty() ? 0 : sum.count() / x.size;
  run.parallel_ranges(lines, x.size, [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      const int64_t head = line / x.rows % x.heads;
      const float* const source = x.view.row(line / x.rows / x.heads, head, line % x.rows);
      std::transform(source, source + x.size, bias + head * x.size,
                     sum.raw<float>() + line * x.size, std::plus());
    }
  });
  return sum;
}

// A mask with one flag for all keys adds the same to each score of a row, so it changes no weight.
bool treats_keys_alike(const Tensor& mask, const AttentionProblem& p) {
  return mask.shape() == Shape{p.batch, 1} || mask.shape() == Shape{1, 1};
}

// A padding mask in any of its forms, as [batch, 1, 1 or queries, keys] of zeros and `penalty`.
Tensor padding_penalties(Run& run, const Tensor& mask, const AttentionProblem& p, float penalty) {
  const int32_t* const given = mask.data<int32_t>();
  const int64_t rows = mask.rank() == 3 ? p.queries : 1;
  const Tensor result = run.temporary(DType::kFloat, {p.batch, 1, rows, p.keys});
  float* const target = result.raw<float>();
  if (mask.rank() != 1) {
    const Shape expected = mask.rank() == 3 ? Shape{p.batch, rows, p.keys} : Shape{p.batch, p.keys};
    require(mask.shape() == expected, "the mask has the shape ", mask.shape(), ", not ", expected);
    std::transform(given, given + mask.count(), target,
                   [=](int32_t x) { return x > 0 ? 0 : penalty; });
    return result;
  }
  const bool has_starts = mask.count() == 2 * p.batch;
  require(has_starts || mask.count() == p.batch || mask.count() == 3 * p.batch + 2, "a mask of ",
          mask.shape(), " does not fit a batch of ", p.batch);
  for (int64_t batch = 0; batch < p.batch; ++batch) {
    const int64_t start = has_starts ? given[p.batch + batch] : 0;
    for (int64_t key = 0; key < p.keys; ++key) {
      target[batch * p.keys + key] = key >= start && key < given[batch] ? 0 : penalty;
    }
  }
  return result;
}

Tensor sum_of_masks(Run& run, const Tensor& a, const Tensor& b, const AttentionProblem& p) {
  const Tensor sum = run.temporary(DType::kFloat, broadcast(a.shape(), b.shape()));
  const HeadTensor whole = HeadTensor::of(sum);
  const Heads left = mask_view(a, p), right = mask_view(b, p);
  run.parallel_ranges(
      sum.empty() ? 0 : sum.count() / p.keys, p.keys, [&](int64_t begin, int64_t end) {
        for (int64_t line = begin; line < end; ++line) {
          const int64_t row = line % whole.rows, head = line / whole.rows % whole.heads;
          const int64_t batch = line / whole.rows / whole.heads;
          std::transform(left.row(batch, head, row), left.row(batch, head, row) + p.keys,
                         right.row(batch, head, row), whole.view.row(batch, head, row),
                         std::plus());
        }
      });
  return sum;
}

// A beam search leaves each token in the cache of the beam that produced it. `sources` names that
// beam for each of the first `past` tokens. This gives each beam's own tokens.
Tensor follow_beams(Run& run, const HeadTensor& cache, int64_t past, const Tensor& sources) {
  require(
      sources.rank() == 3 && sources.shape().count(0, 2) == cache.batch && sources.dim(2) >= past,
      "a cache_indirection of ", sources.shape(), " does not fit ", cache.batch, " beams with ",
      past, " earlier tokens");
  const int64_t width = sources.dim(1), stride = sources.dim(2);
  const int32_t* const beams = sources.data<int32_t>();
  const Tensor own = run.temporary(DType::kFloat, cache.shape());
  const int64_t count = own.empty() ? 0 : cache.batch * cache.heads;
  run.parallel_ranges(count, cache.rows * (cache.size / 4.0), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t batch = index / cache.heads, head = index % cache.heads;
      for (int64_t row = 0; row < cache.rows; ++row) {
        const int64_t beam = row < past ? beams[batch * stride + row] : batch % width;
        require(beam >= 0 && beam < width, "cache_indirection names beam ", beam, " of ", width);
        std::copy_n(cache.view.row(batch / width * width + beam, head, row), cache.size,
                    own.raw<float>() + (index * cache.rows + row) * cache.size);
      }
    }
  });
  return own;
}

// With `projected`, input 0 holds queries, keys and values side by side, and one cache holds both
// keys and values. With a past length, the caches have room to spare and do not grow.
class MultiHeadAttention final : public Kernel {
 public:
  explicit MultiHeadAttention(const Setup& setup)
      : heads_(setup.integer("num_heads")),
        causal_(setup.flag("unidirectional")),
        projected_(setup.flag("projected")),
        widths_(setup.shape("qkv_hidden_sizes")),
        penalty_(static_cast<float>(setup.real("mask_filter_value"))),
        precision_(precision_of(setup)) {
    require(widths_.rank() == 0 || widths_.rank() == 3, "qkv_hidden_sizes must have 3 entries");
    widths_.count();
    if (setup.real("scale") != 0) {
      scale_ = static_cast<float>(setup.real("scale"));
    }
  }

  void run(Call& call) const override {
    std::array<HeadTensor, 3> parts = read_parts(call);
    auto& [q, k, v] = parts;
    require(q.heads == heads_ && k.heads == heads_, "num_heads is ", heads_,
            ", but the queries are ", q.shape(), " and the keys ", k.shape());
    Tensor biased[3], caches[2];
    if (const Tensor* bias = call.optional_input(kBias)) {
      const int64_t width = q.heads * q.size;
      require(k.size == q.size && bias->count() == 2 * width + v.heads * v.size, "a bias of ",
              bias->shape(), " does not fit the queries, keys and values");
      // Keys and values of rank 4 come from a cache, and have their bias already.
      const bool cached = call.optional_input(kK) && call.input(kK).rank() == 4;
      for (int i = 0; i < (cached ? 1 : 3); ++i) {
        biased[i] = with_bias(call.run, parts[i], bias->data<float>() + i * width);
        parts[i] = HeadTensor::of(biased[i]);
      }
    }
    const int64_t fresh_keys = k.rows;
    if (call.optional_input(kPastKey) && call.optional_input(kPastLength)) {
      append_to_buffers(call, k, v, caches);
    } else {
      prepend_past(call, k, v, caches);
    }

    const HeadTensor y = output_heads(call, kY, {q.batch, q.heads, q.rows, v.size}, true);
    AttentionProblem problem = attention_problem(q, k, v, y, scale_);
    problem.precision = precision_;
    const std::optional<Tensor> mask = whole_mask(call, problem);
    problem.mask = mask ? mask_view(*mask, problem) : Heads{};
    const int64_t past = k.rows - fresh_keys;
    const auto earlier = [&](int64_t, int64_t query) { return KeyRange{0, past + query + 1}; };
    if (causal_ && q.rows > 1) {
      problem.visible.emplace(earlier);
    }
    attend(call.run, problem);
    if (call.wants(kScores)) {
      const Shape shape = {q.batch, q.heads, q.rows, k.rows};
      write_scores(call.run, problem, ScoreStage::kMasked,
                   call.output(kScores, DType::kFloat, shape));
    }
  }

  InPlace in_place(int output) const override {
    const bool is_cache = output == kPresentKey || (output == kPresentValue && !projected_);
    return is_cache ? InPlace{kPastKey + (output - kPresentKey), true} : InPlace{};
  }

 private:
  std::array<HeadTensor, 3> read_parts(const Call& call) const {
    const Tensor& q = call.input(kQ);
    if (projected_ || (q.rank() == 3 && !call.optional_input(kK))) {
      const int64_t third = q.dim(-1) / 3;
      const Shape widths = widths_.rank() ? widths_ : Shape::filled(3, third);
      require(widths[0] + widths[1] + widths[2] == q.dim(-1), "queries, keys and values have ",
              q.dim(-1), " columns, which do not split into ", widths);
      return {HeadTensor::split(q, heads_, 0, widths[0]),
              HeadTensor::split(q, heads_, widths[0], widths[1]),
              HeadTensor::split(q, heads_, widths[0] + widths[1], widths[2])};
    }
    if (!call.optional_input(kK)) {
      return {interleaved_part(q, 3, 0), interleaved_part(q, 3, 1), interleaved_part(q, 3, 2)};
    }
    const Tensor& k = call.input(kK);
    if (!call.optional_input(kV)) {
      return {HeadTensor::split(q, heads_), interleaved_part(k, 2, 0), interleaved_part(k, 2, 1)};
    }
    if (k.rank() == 4) {
      return {HeadTensor::split(q, heads_), HeadTensor::of(k), HeadTensor::of(call.input(kV))};
    }
    return {HeadTensor::split(q, heads_), HeadTensor::split(k, heads_),
            HeadTensor::split(call.input(kV), heads_)};
  }

  void append_to_buffers(Call& call, HeadTensor& k, HeadTensor& v, Tensor (&caches)[2]) const {
    const int64_t past = call.input(kPastLength).to_integer();
    const Tensor* sources = call.optional_input(kBeamSources);
    if (const Tensor* width = call.optional_input(kBeamWidth)) {
      require(width->to_integer() == (sources ? sources->dim(1) : 1), "a beam_width of ",
              width->to_integer(), " needs a cache_indirection with that many beams");
    }
    Tensor buffer;
    for (int i = 0; i < 2; ++i) {
      if (i == 0 || !projected_) {
        buffer = carry_state(call, kPastKey + i, kPresentKey + i, call.input(kPastKey + i).shape());
      }
      caches[i] = projected_ ? half_of(buffer, i) : buffer;
      HeadTensor& part = i == 0 ? k : v;
      write_rows(call.run, HeadTensor::of(caches[i]), past, part);
      const int64_t rows = past + part.rows;
      part = HeadTensor::of(caches[i]);
      part.rows = rows;
      if (sources && sources->dim(1) != 1) {
        caches[i] = follow_beams(call.run, part, past, *sources);
        part = HeadTensor::of(caches[i]);
      }
    }
  }

  void prepend_past(Call& call, HeadTensor& k, HeadTensor& v, Tensor (&caches)[2]) const {
    const Tensor* given = call.optional_input(kPastKey);
    if (!given && !call.wants(kPresentKey) && !call.wants(kPresentValue)) {
      return;
    }
    const int64_t rows = k.rows + (given ? given->dim(-2) : 0);
    require(v.rows == k.rows, "keys ", k.shape(), " do not fit values ", v.shape());
    Tensor joint;
    if (projected_) {
      joint = cache_output(call, kPresentKey, {2, k.batch, k.heads, rows, k.size});
    }
    for (int i = 0; i < 2; ++i) {
      HeadTensor& part = i == 0 ? k : v;
      caches[i] = projected_ ? half_of(joint, i)
                             : cache_output(call, kPresentKey + i,
                                            {part.batch, part.heads, rows, part.size});
      std::optional<HeadTensor> past;
      if (given) {
        past = HeadTensor::of(projected_ ? half_of(*given, i) : call.input(kPastKey + i));
        require(past->rows + part.rows == rows, "past keys and past values differ in length");
      }
      concatenate(call.run, HeadTensor::of(caches[i]), past ? &*past : nullptr, part);
      part = HeadTensor::of(caches[i]);
    }
  }

  std::optional<Tensor> whole_mask(Call& call, const AttentionProblem& problem) const {
    std::optional<Tensor> mask;
    const Tensor* padding = call.optional_input(kKeyMask);
    if (padding && !treats_keys_alike(*padding, problem)) {
      mask = padding_penalties(call.run, *padding, problem, penalty_);
    }
    if (const Tensor* bias = call.optional_input(kScoreBias)) {
      require(bias->dim(-1) == problem.keys, "an attention bias of ", bias->shape(),
              " does not fit ", problem.keys, " keys");
      mask = mask ? sum_of_masks(call.run, *mask, *bias, problem) : *bias;
    }
    return mask;
  }

  int64_t heads_;
  bool causal_, projected_;
  Shape widths_;
  float penalty_;
  Precision precision_;
  std::optional<float> scale_;
};

EPKIT_KERNEL(MultiHeadAttention, "MultiHeadAttention");

}  // namespace
}  // namespace epkit
