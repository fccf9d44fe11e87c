// com.microsoft's GatedDeltaNet: linear attention over sequences that follow each other, with the
// activations of its gates. Its state is the transpose of LinearAttention's.
#include "kernels/attention/recurrence.h"
#include "simd/table.h"

namespace epkit {
namespace {

enum Input { kQ, kK, kV, kOffsets, kDecay, kBeta, kPast, kLogRates, kDecayBias };
enum Output { kY, kPresent };

// The queries, keys and values of all tokens, as a batch of one.
struct Tokens {
  Shape axes;  // Those that count the tokens: [token] or [batch, token].
  HeadTensor q, k, v;

  Shape with(std::initializer_list<int64_t> more) const {
    Shape shape = axes;
    shape.extend(more);
    return shape;
  }
};

Tokens read_separate(const Call& call) {
  const Tensor& q = call.input(kQ);
  require(q.rank() == 3 || q.rank() == 4, "expected queries with 3 or 4 axes, got ", q.shape());
  const Shape axes = q.shape().slice(0, q.rank() - 2);
  const auto heads_of = [&](const Tensor& x) {
    require(x.rank() == q.rank() && x.shape().slice(0, axes.rank()) == axes, "queries ", q.shape(),
            " do not have the tokens of ", x.shape());
    return HeadTensor::split(x.reshaped({1, axes.count(), x.dim(-2) * x.dim(-1)}), x.dim(-2));
  };
  return {axes, heads_of(q), heads_of(call.input(kK)), heads_of(call.input(kV))};
}

// Side by side in the first input. The state tells the sizes.
Tokens read_packed(const Call& call) {
  const Tensor& all = call.input(kQ);
  const Tensor* state = call.optional_input(kPast);
  require((all.rank() == 2 || all.rank() == 3) && state && state->rank() == 4 && state->dim(3) > 0,
          "packed queries, keys and values need 2 or 3 axes, and an initial_state with 4");
  const Shape axes = all.shape().slice(0, all.rank() - 1);
  const int64_t v_width = state->dim(1) * state->dim(2), width = (all.dim(-1) - v_width) / 2;
  require(width > 0 && 2 * width + v_width == all.dim(-1), "a packed input of ", all.shape(),
          " does not fit a state of ", state->shape());
  const Tensor rows = all.reshaped({1, axes.count(), all.dim(-1)});
  const int64_t heads = width / state->dim(3);
  return {axes, HeadTensor::split(rows, heads, 0, width),
          HeadTensor::split(rows, heads, width, width),
          HeadTensor::split(rows, state->dim(1), 2 * width, v_width)};
}

Tensor to_unit_length(Run& run, const HeadTensor& x) {
  constexpr float kEpsilon = 1e-12f;
  return scale_heads(run, x, nullptr, [&](float mean_square) {
    return 1 / std::sqrt(mean_square * x.size + kEpsilon);
  });
}

class GatedDeltaNet final : public Kernel {
  enum class DecayActivation { kNone, kSoftplus, kQwen, kSigmoid, kKda };

 public:
  explicit GatedDeltaNet(const Setup& setup)
      : rule_(setup),
        decay_activation_(setup.choice<DecayActivation>(
            "gate_activation", {"none", "softplus", "qwen", "sigmoid", "kda"})),
        activates_beta_(setup.choice<bool>("beta_activation", {"none", "sigmoid"})),
        normalizes_(setup.flag("qk_l2_norm")),
        lowest_decay_(static_cast<float>(setup.real("gate_lower_bound"))),
        scale_(static_cast<float>(setup.real("scale"))) {}

  void run(Call& call) const override {
    Tokens tokens = call.optional_input(kK) ? read_separate(call) : read_packed(call);
    auto& [axes, q, k, v] = tokens;
    require(k.shape() == q.shape() && q.size > 0 && v.size > 0 && v.heads % q.heads == 0,
            "queries ", q.shape(), ", keys ", k.shape(), " and values ", v.shape(), " do not fit");
    const std::optional<Tensor> decay = read_decay(call, tokens), beta = read_beta(call, tokens);
    Tensor unit[2];
    if (normalizes_) {
      q = HeadTensor::of(unit[0] = to_unit_length(call.run, q));
      k = HeadTensor::of(unit[1] = to_unit_length(call.run, k));
    }
    const Tensor& y = call.output(kY, DType::kFloat, tokens.with({v.heads, v.size}));
    const Recurrence recurrence = {
        .q = q,
        .k = k,
        .v = v,
        .y = HeadTensor::split(y.reshaped({1, v.rows, v.heads * v.size}), v.heads),
        .decay = as_gate(decay, axes),
        .beta = as_gate(beta, axes),
        .scale = scale_ != 0 ? scale_ : 1 / std::sqrt(static_cast<float>(k.size))};
    run_sequences(call, recurrence, tokens.axes);
  }

  InPlace in_place(int output) const override {
    return output == kPresent ? InPlace{kPast} : InPlace{};
  }

 private:
  static Gate as_gate(const std::optional<Tensor>& gate, const Shape& axes) {
    return gate ? Gate{gate->data<float>(), gate->shape().count(axes.rank(), gate->rank())}
                : Gate{};
  }

  static void run_sequences(Call& call, const Recurrence& recurrence, const Shape& axes) {
    const int64_t tokens = axes.count(), heads = recurrence.v.heads;
    const int64_t depth = recurrence.k.size, width = recurrence.v.size;
    std::span<const int32_t> offsets;
    int64_t batch = axes[0];
    if (const Tensor* given = call.optional_input(kOffsets)) {
      require(axes.rank() == 1, "with cu_seqlens, the tokens must lie along one axis");
      offsets = sequence_offsets(*given, tokens);
      batch = std::ssize(offsets) - 1;
    } else if (axes.rank() == 1) {
      require(call.optional_input(kPast), "the batch size needs cu_seqlens or an initial_state");
      batch = call.input(kPast).dim(0);
      require(batch > 0 && tokens % batch == 0, tokens, " tokens do not fit a batch of ", batch);
    }
    const auto start = [&](int64_t index) -> int64_t {
      return offsets.empty() ? index * (tokens / batch) : offsets[index];
    };
    const Tensor states = carry_state(call, kPast, kPresent, {batch, heads, width, depth});
    const int threads = call.run.threads_for(1.0 * tokens * heads * depth * width);
    call.run.parallel(batch * heads, threads, [&](int64_t index, Worker& worker) {
      float* const stored = states.raw<float>() + index * depth * width;
      const Scratch<float> state = worker.scratch<float>(depth * width);
      simd::table().transpose(stored, depth, state.data(), width, width, depth);
      recurrence.run(worker, 0, index % heads, start(index / heads), start(index / heads + 1),
                     state.data());
      simd::table().transpose(state.data(), width, stored, depth, depth, width);
    });
  }

  std::optional<Tensor> read_decay(Call& call, const Tokens& tokens) const {
    const Tensor* given = call.optional_input(kDecay);
    require(rule_.decays == (given != nullptr), "the update rule ", given ? "takes no" : "needs",
            " decay");
    if (!given) {
      return std::nullopt;
    }
    const int64_t heads = tokens.v.heads;
    const bool per_head = given->shape() == tokens.with({heads});
    require(per_head || given->shape() == tokens.with({heads, tokens.k.size}), "a decay of ",
            given->shape(), " does not fit ", heads, " heads");
    const Tensor *log_rates = call.optional_input(kLogRates),
                 *bias = call.optional_input(kDecayBias);
    if (decay_activation_ == DecayActivation::kNone) {
      require(!log_rates && !bias, "a_log and dt_bias need a gate_activation");
      return *given;
    }
    const int64_t each = per_head ? 1 : tokens.k.size;
    require(log_rates && log_rates->count() == heads && bias &&
                (bias->count() == heads || bias->count() == heads * each),
            "gate_activation needs an a_log and a dt_bias that fit ", heads, " heads");
    const Tensor decay = call.run.temporary(DType::kFloat, given->shape());
    call.run.parallel_ranges(decay.count() / each, 16.0 * each, [&](int64_t begin, int64_t end) {
      for (int64_t line = begin; line < end; ++line) {
        const int64_t head = line % heads;
        const float rate = std::exp(log_rates->data<float>()[head]);
        for (int64_t i = 0; i < each; ++i) {
          const float shift = bias->data<float>()[bias->count() == heads ? head : head * each + i];
          decay.raw<float>()[line * each + i] =
              activate_decay(given->data<float>()[line * each + i] + shift, rate);
        }
      }
    });
    return decay;
  }

  float activate_decay(float x, float rate) const {
    if (decay_activation_ >= DecayActivation::kSigmoid) {
      return lowest_decay_ / (1 + std::exp(-rate * x));
    }
    return -rate * (std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))));
  }

  std::optional<Tensor> read_beta(Call& call, const Tokens& tokens) const {
    const Tensor* given = call.optional_input(kBeta);
    require(rule_.corrects == (given != nullptr), "the update rule ", given ? "takes no" : "needs",
            " beta");
    if (!given) {
      return std::nullopt;
    }
    require(given->shape() == tokens.with({tokens.v.heads}), "a beta of ", given->shape(),
            " does not fit ", tokens.v.heads, " heads");
    if (!activates_beta_) {
      return *given;
    }
    const Tensor beta = call.run.temporary(DType::kFloat, given->shape());
    simd::table().activate({simd::Activation::Kind::kSigmoid}, given->data<float>(),
                           beta.raw<float>(), beta.count());
    return beta;
  }

  UpdateRule rule_;
  DecayActivation decay_activation_;
  bool activates_beta_, normalizes_;
  float lowest_decay_, scale_;
};

EPKIT_KERNEL(GatedDeltaNet, "GatedDeltaNet");

}  // namespace
}  // namespace epkit
