// LinearAttention, both ONNX's and com.microsoft's.
#include "kernels/attention/recurrence.h"

namespace epkit {
namespace {

enum Input { kQ, kK, kV, kPast, kDecay, kBeta };
enum Output { kY, kPresent, kStates };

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

// Without kv_num_heads, there are as many heads of keys as their width implies.
class LinearAttention final : public Kernel {
 public:
  explicit LinearAttention(const Setup& setup)
      : rule_(setup),
        q_heads_(setup.integer("q_num_heads")),
        v_heads_(setup.integer("v_num_heads")),
        scale_(static_cast<float>(setup.real("scale"))) {
    if (setup.has("kv_num_heads")) {
      const int64_t heads = k_heads_.emplace(setup.integer("kv_num_heads"));
      require(q_heads_ > 0 && heads > 0 && q_heads_ % heads == 0, q_heads_,
              " query heads cannot share ", heads, " key heads");
      require(v_heads_ == 0 || (v_heads_ > 0 && q_heads_ == heads && v_heads_ % heads == 0),
              "v_num_heads must be a multiple of kv_num_heads, and that equal to q_num_heads");
      v_heads_ = v_heads_ ? v_heads_ : heads;
    }
    require(q_heads_ > 0 && v_heads_ > 0 && (q_heads_ % v_heads_ == 0 || v_heads_ % q_heads_ == 0),
            q_heads_, " query heads do not fit ", v_heads_, " value heads");
  }

  void run(Call& call) const override {
    const HeadTensor q = HeadTensor::split(call.input(kQ), q_heads_);
    require(q.size > 0, "the queries' heads are empty");
    const HeadTensor k =
        HeadTensor::split(call.input(kK), k_heads_.value_or(call.input(kK).dim(-1) / q.size));
    const HeadTensor v = HeadTensor::split(call.input(kV), v_heads_);
    require(k.batch == q.batch && v.batch == q.batch && k.rows == q.rows && v.rows == q.rows &&
                k.size == q.size && v.size > 0 && v.heads % k.heads == 0,
            "queries ", q.shape(), ", keys ", k.shape(), " and values ", v.shape(), " do not fit");
    const Shape trajectory = {v.batch, v.rows, v.heads, k.size, v.size};
    const Recurrence recurrence = {
        .q = q,
        .k = k,
        .v = v,
        .y = output_heads(call, kY, {v.batch, std::max(q.heads, v.heads), v.rows, v.size}, true),
        .decay = read_gate(call, kDecay, rule_.decays, v, v.heads * k.size),
        .beta = read_gate(call, kBeta, rule_.corrects, v, 1),
        .scale = scale_ != 0 ? scale_ : 1 / std::sqrt(static_cast<float>(k.size)),
        .states = call.wants(kStates) ? call.output(kStates, DType::kFloat, trajectory).raw<float>()
                                      : nullptr};
    const Tensor state = carry_state(call, kPast, kPresent, {v.batch, v.heads, k.size, v.size});
    const int threads = call.run.threads_for(1.0 * state.count() * v.rows);
    call.run.parallel(v.batch * v.heads, threads, [&](int64_t index, Worker& worker) {
      recurrence.run(worker, index / v.heads, index % v.heads, 0, v.rows,
                     state.raw<float>() + index * k.size * v.size);
    });
  }

  InPlace in_place(int output) const override {
    return output == kPresent ? InPlace{kPast} : InPlace{};
  }

 private:
  UpdateRule rule_;
  int64_t q_heads_, v_heads_;
  std::optional<int64_t> k_heads_;
  float scale_;
};

EPKIT_KERNEL(LinearAttention, "LinearAttention");

}  // namespace
}  // namespace epkit
