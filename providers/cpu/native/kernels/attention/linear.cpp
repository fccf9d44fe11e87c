// LinearAttention: a recurrence over tokens, whose state is a matrix for each head.
#include <cmath>

#include "kernels/attention/heads.h"
#include "simd/table.h"

namespace epkit {
namespace {

enum Input { kQ, kK, kV, kPast, kDecay, kBeta };
enum Output { kY, kPresent, kStates };

// A [batch, token, width] input that steers the update, if the rule has it.
struct Gate {
  const float* data = nullptr;
  int64_t width = 0;
};

Gate read_gate(const Call& call, Input input, bool needed, const HeadTensor& v,
               int64_t other_width) {
  const char* const name = input == kDecay ? "decay" : "beta";
  const Tensor* given = call.optional_input(input);
  require(needed == (given != nullptr), "the update rule ", needed ? "needs " : "takes no ", name);
  if (!given) {
    return {};
  }
  const Shape per_head = {v.batch, v.rows, v.heads}, other = {v.batch, v.rows, other_width};
  require(given->shape() == per_head || given->shape() == other, name, " has the shape ",
          given->shape(), ", not ", per_head, " or ", other);
  return {given->data<float>(), given->dim(2)};
}

struct Recurrence {
  HeadTensor q, k, v, y;
  Gate decay, beta;
  float scale;
  float* states;  // After each token. May be null.

  // Takes one head's state through all tokens.
  void run(Worker& worker, int64_t batch, int64_t head, float* state) const {
    const Scratch<float> one_value = worker.scratch<float>(v.size);
    float* __restrict const update = one_value.data();
    const simd::Table& table = simd::table();
    const int64_t size = k.size * v.size;
    for (int64_t row = 0; row < v.rows; ++row) {
      worker.poll();
      const int64_t token = batch * v.rows + row;
      const float* const key = k.view.row(batch, head / (v.heads / k.heads), row);
      const float* const value = v.view.row(batch, head, row);
      if (decay.data) {
        const int64_t factors = decay.width / v.heads;
        for (int64_t i = 0; i < factors; ++i) {
          const float factor = std::exp(decay.data[token * decay.width + head * factors + i]);
          float* const part = state + i * v.size;
          table.arithmetic(simd::Arithmetic::kMul, part, 1, &factor, 0, part, size / factors);
        }
      }
      if (beta.data) {
        const float rate = beta.data[token * beta.width + head % beta.width];
        table.vector_times_matrix(state, v.size, k.size, v.size, key, update);
        std::transform(value, value + v.size, update, update,
                       [=](float wanted, float recalled) { return rate * (wanted - recalled); });
      } else {
        std::copy_n(value, v.size, update);
      }
      for (int64_t i = 0; i < k.size; ++i) {
        std::transform(update, update + v.size, state + i * v.size, state + i * v.size,
                       [factor = key[i]](float u, float s) { return s + factor * u; });
      }
      if (states) {
        std::copy_n(state, size, states + (token * v.heads + head) * size);
      }
      const int64_t readers = y.heads / v.heads;
      for (int64_t reader = head * readers; reader < (head + 1) * readers; ++reader) {
        float* const result = y.view.row(batch, reader, row);
        const float* const query = q.view.row(batch, reader / (y.heads / q.heads), row);
        table.vector_times_matrix(state, v.size, k.size, v.size, query, result);
        table.arithmetic(simd::Arithmetic::kMul, result, 1, &scale, 0, result, v.size);
      }
    }
  }
};

class LinearAttention final : public Kernel {
  enum class Rule { kGatedDelta, kGated, kDelta, kLinear };

 public:
  explicit LinearAttention(const Setup& setup)
      : rule_(setup.choice<Rule>("update_rule", {"gated_delta", "gated", "delta", "linear"})),
        q_heads_(setup.integer("q_num_heads")),
        k_heads_(setup.integer("kv_num_heads")),
        v_heads_(setup.integer("v_num_heads")),
        scale_(static_cast<float>(setup.real("scale"))) {
    require(q_heads_ > 0 && k_heads_ > 0 && q_heads_ % k_heads_ == 0, q_heads_,
            " query heads cannot share ", k_heads_, " key heads");
    require(v_heads_ == 0 || (v_heads_ > 0 && q_heads_ == k_heads_ && v_heads_ % k_heads_ == 0),
            "v_num_heads must be a multiple of kv_num_heads, and that equal to q_num_heads");
    v_heads_ = v_heads_ ? v_heads_ : k_heads_;
  }

  void run(Call& call) const override {
    const HeadTensor q = HeadTensor::split(call.input(kQ), q_heads_);
    const HeadTensor k = HeadTensor::split(call.input(kK), k_heads_);
    const HeadTensor v = HeadTensor::split(call.input(kV), v_heads_);
    require(k.batch == q.batch && v.batch == q.batch && k.rows == q.rows && v.rows == q.rows &&
                k.size == q.size && k.size > 0 && v.size > 0,
            "queries ", q.shape(), ", keys ", k.shape(), " and values ", v.shape(), " do not fit");
    const Tensor state = cache_output(call, kPresent, {v.batch, v.heads, k.size, v.size});
    if (const Tensor* past = call.optional_input(kPast)) {
      require(past->shape() == state.shape(), "past_state has the shape ", past->shape(), ", not ",
              state.shape());
      state.copy_from(*past);
    } else {
      state.fill_zero();
    }
    const Shape trajectory = {v.batch, v.rows, v.heads, k.size, v.size};
    const Recurrence recurrence = {
        .q = q,
        .k = k,
        .v = v,
        .y = output_heads(call, kY, {v.batch, std::max(q.heads, v.heads), v.rows, v.size}, true),
        .decay = read_gate(call, kDecay, rule_ == Rule::kGatedDelta || rule_ == Rule::kGated, v,
                           v.heads * k.size),
        .beta = read_gate(call, kBeta, rule_ == Rule::kGatedDelta || rule_ == Rule::kDelta, v, 1),
        .scale = scale_ != 0 ? scale_ : 1 / std::sqrt(static_cast<float>(k.size)),
        .states = call.wants(kStates) ? call.output(kStates, DType::kFloat, trajectory).raw<float>()
                                      : nullptr};
    const int threads = call.run.threads_for(1.0 * state.count() * v.rows);
    call.run.parallel(v.batch * v.heads, threads, [&](int64_t index, Worker& worker) {
      recurrence.run(worker, index / v.heads, index % v.heads,
                     state.raw<float>() + index * k.size * v.size);
    });
  }

 private:
  Rule rule_;
  int64_t q_heads_, k_heads_, v_heads_;
  float scale_;
};

EPKIT_KERNEL(LinearAttention, "LinearAttention");

}  // namespace
}  // namespace epkit
