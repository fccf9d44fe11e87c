#include "kernels/attention/recurrence.h"

#include "kernels/primitives/gemm.h"

namespace epkit {
namespace {

// A longer chunk goes through the state less often, but its tokens have more to do with each other.
constexpr int64_t kChunk = 24;
constexpr int64_t kMinChunk = 4;

void scale_by(float factor, float* x, int64_t count) {
  simd::table().arithmetic(simd::Arithmetic::kMul, x, 1, &factor, 0, x, count);
}

// Each token decays the state, adds the outer product of its key and an update, and reads the state
// with its query. The update is its value, or under the delta rule what the state lacks of it.
class HeadRecurrence {
 public:
  HeadRecurrence(const Recurrence& whole, Worker& worker, int64_t batch, int64_t head, float* state)
      : r_(whole),
        worker_(worker),
        batch_(batch),
        head_(head),
        readers_(whole.y.heads / whole.v.heads),
        state_(state) {}

  void step(int64_t row) const {
    const int64_t depth = r_.k.size, width = r_.v.size;
    const Scratch<float> decays = worker_.scratch<float>(depth);
    read_decays(row, decays.span());
    const Scratch<float> update = worker_.scratch<float>(width);
    if (r_.beta.data) {
      // Decaying the key instead of the state saves a pass over the state.
      const Scratch<float> probe = worker_.scratch<float>(depth);
      std::transform(key(row), key(row) + depth, decays.data(), probe.data(), std::multiplies());
      simd::table().vector_times_matrix(state_, width, depth, width, probe.data(), update.data());
    }
    to_update(row, update.data());
    const float* const keys = key(row);
    for (int64_t i = 0; i < depth; ++i) {
      simd::table().blend(decays[i], state_ + i * width, keys[i], update.data(), width);
    }
    if (r_.states) {
      std::copy_n(state_, depth * width,
                  r_.states + (token(row) * r_.v.heads + head_) * depth * width);
    }
    for (int64_t reader = 0; reader < readers_; ++reader) {
      simd::table().vector_times_matrix(state_, width, depth, width, query(reader, row),
                                        result(reader, row));
      scale_by(r_.scale, result(reader, row), width);
    }
  }

  // The same for several tokens, with one decay each. The state is read and written once, by matrix
  // products. What the tokens add meanwhile is kept as their keys and updates.
  void chunk(int64_t first, int64_t count) const {
    const int64_t depth = r_.k.size, width = r_.v.size;
    const Scratch<float> keys = worker_.scratch<float>(count * depth);
    const Scratch<float> updates = worker_.scratch<float>(count * width);
    const Scratch<float> recent = worker_.scratch<float>(width);
    simd::table().copy_rows(key(first), r_.k.view.row_stride, keys.data(), depth, count, depth);
    const PackedOperand old_state(worker_, {state_, depth, width, width});
    if (r_.beta.data) {
      gemm(worker_, MatrixRows({keys.data(), count, depth, depth}), count, old_state,
           {updates.data(), width});
    }
    for (int64_t reader = 0; reader < readers_; ++reader) {
      gemm(worker_, MatrixRows({query(reader, first), count, depth, r_.q.view.row_stride}), count,
           old_state, {result(reader, first), r_.y.view.row_stride});
    }

    float left_of_state = 1, left_of_token[kChunk];  // After the decays so far.
    // From what `probe` reads in the old state, to what it reads after `tokens` more.
    const auto catch_up = [&](const float* probe, int64_t tokens, float scale, float* read) {
      float weights[kChunk];
      simd::table().matrix_times_vector(keys.data(), depth, tokens, depth, probe, weights);
      std::transform(weights, weights + tokens, left_of_token, weights, std::multiplies());
      simd::table().vector_times_matrix(updates.data(), width, tokens, width, weights,
                                        recent.data());
      simd::table().blend(scale * left_of_state, read, scale, recent.data(), width);
    };
    for (int64_t i = 0; i < count; ++i) {
      if (r_.decay.data) {
        const float factor = decay(first + i, 0);
        left_of_state = flushed(left_of_state * factor);
        std::transform(left_of_token, left_of_token + i, left_of_token,
                       [=](float left) { return flushed(left * factor); });
      }
      if (r_.beta.data) {
        catch_up(&keys[i * depth], i, 1, &updates[i * width]);
      }
      to_update(first + i, &updates[i * width]);
      left_of_token[i] = 1;
      for (int64_t reader = 0; reader < readers_; ++reader) {
        catch_up(query(reader, first + i), i + 1, r_.scale, result(reader, first + i));
      }
    }

    if (r_.decay.data) {
      scale_by(left_of_state, state_, depth * width);
      for (int64_t i = 0; i < count; ++i) {
        scale_by(left_of_token[i], &updates[i * width], width);
      }
    }
    multiply<float>(worker_, {keys.data(), depth, count, 1, depth},
                    {updates.data(), count, width, width}, state_, width, true);
  }

 private:
  // Products of many decays would become subnormal, which is slow on some processors.
  static float flushed(float factor) { return factor < 1e-30f ? 0 : factor; }

  int64_t token(int64_t row) const { return batch_ * r_.v.rows + row; }

  const float* key(int64_t row) const {
    return r_.k.view.row(batch_, head_ / (r_.v.heads / r_.k.heads), row);
  }

  const float* query(int64_t reader, int64_t row) const {
    return r_.q.view.row(batch_, (head_ * readers_ + reader) / (r_.y.heads / r_.q.heads), row);
  }

  float* result(int64_t reader, int64_t row) const {
    return r_.y.view.row(batch_, head_ * readers_ + reader, row);
  }

  float decay(int64_t row, int64_t element) const {
    const int64_t width = r_.decay.width;
    return std::exp(r_.decay.data[token(row) * width + head_ * (width / r_.v.heads) + element]);
  }

  // One factor for each element of the key.
  void read_decays(int64_t row, std::span<float> factors) const {
    if (r_.decay.width <= r_.v.heads) {
      std::ranges::fill(factors, r_.decay.data ? decay(row, 0) : 1);
      return;
    }
    for (int64_t i = 0; i < r_.k.size; ++i) {
      factors[i] = decay(row, i);
    }
  }

  // Under the delta rule, `update` comes with what the key reads in the state.
  void to_update(int64_t row, float* update) const {
    const float* const value = r_.v.view.row(batch_, head_, row);
    if (!r_.beta.data) {
      std::copy_n(value, r_.v.size, update);
      return;
    }
    const float rate = r_.beta.data[token(row) * r_.beta.width + head_ % r_.beta.width];
    std::transform(value, value + r_.v.size, update, update,
                   [=](float wanted, float recalled) { return rate * (wanted - recalled); });
  }

  const Recurrence& r_;
  Worker& worker_;
  int64_t batch_, head_;
  int64_t readers_;  // How many queries read this head's state.
  float* state_;
};

}  // namespace

UpdateRule::UpdateRule(const Setup& setup) {
  enum class Name { kGatedDelta, kGated, kDelta, kLinear };
  const auto name = setup.choice<Name>("update_rule", {"gated_delta", "gated", "delta", "linear"});
  decays = name == Name::kGatedDelta || name == Name::kGated;
  corrects = name == Name::kGatedDelta || name == Name::kDelta;
}

void Recurrence::run(Worker& worker, int64_t batch, int64_t head, int64_t first, int64_t end,
                     float* state) const {
  const HeadRecurrence one(*this, worker, batch, head, state);
  const bool chunks = !states && decay.width <= v.heads;
  for (int64_t row = first; row < end;) {
    worker.poll();
    if (chunks && end - row >= kMinChunk) {
      const int64_t count = std::min(kChunk, end - row);
      one.chunk(row, count);
      row += count;
    } else {
      one.step(row++);
    }
  }
}

}  // namespace epkit
