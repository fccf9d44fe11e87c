// An LSTM whose gates also read Bahdanau's attention over a memory.
//
// The attention depends on the last hidden state alone. So this is a plain LSTM with another
// projection from that state to the gates.
#include "kernels/exact_shape.h"
#include "kernels/primitives/gemm.h"
#include "kernels/recurrent/layer.h"

namespace epkit {
namespace {

enum Input {
  kX,
  kWeights,
  kRecurrenceWeights,
  kLengths = 4,
  kQueryWeights = 8,
  kKeyWeights,
  kScoreWeights,
  kMemory,
  kMemoryLengths,
  kOutputWeights,
};

int64_t last_size(const Tensor& tensor, const char* name) {
  require(tensor.rank() > 0 && tensor.dim(-1) > 0, name, " cannot have the shape ", tensor.shape());
  return tensor.dim(-1);
}

// The attention of one direction.
class Attention {
 public:
  Attention(Call& call, int directions, int direction, int64_t hidden) : hidden_(hidden) {
    const Tensor& memory = call.input(kMemory);
    const int64_t batch = call.input(kX).dim(1);
    require(memory.rank() == 3 && memory.dim(0) == batch && memory.shape().count(1, 3) > 0,
            "M must hold a sequence for each of ", batch, " items, but has the shape ",
            memory.shape());
    memory_ = memory.data<float>();
    steps_ = memory.dim(1);
    depth_ = size_ = memory.dim(2);
    units_ = last_size(call.input(kScoreWeights), "V");

    const auto own_part = [&](int input, const char* name, Shape shape) {
      shape.insert(0, directions);
      const float* const all = data_of_shape<float>(call.input(input), shape, name);
      return all + direction * shape.count(1, shape.rank());
    };
    score_weights_ = own_part(kScoreWeights, "V", {units_});
    query_weights_ = own_part(kQueryWeights, "QW", {hidden, units_});
    const float* const key_weights = own_part(kKeyWeights, "MW", {depth_, units_});
    if (const Tensor* output_weights = call.optional_input(kOutputWeights)) {
      size_ = last_size(*output_weights, "AW");
      output_weights_ = own_part(kOutputWeights, "AW", {checked_add(hidden, depth_), size_});
    }
    if (const Tensor* lengths = call.optional_input(kMemoryLengths)) {
      read_lengths(*lengths, batch);
    }
    keys_ = call.run.scratch<float>(checked_mul(batch * steps_, units_));
    multiply<float>(call.run, {memory_, batch * steps_, depth_, depth_},
                    {key_weights, depth_, units_, units_}, keys_.data(), units_);
  }

  int64_t size() const { return size_; }

  void attend(Worker& worker, int64_t item, const float* hidden, float* y) const {
    const simd::Table& table = simd::table();
    const int64_t length = lengths_ ? lengths_[item] : steps_;
    const Scratch<float> query = worker.scratch<float>(units_);
    const Scratch<float> features = worker.scratch<float>(length * units_);
    const Scratch<float> scores = worker.scratch<float>(length);
    table.vector_times_matrix(query_weights_, units_, hidden_, units_, hidden, query.data());
    for (int64_t step = 0; step < length; ++step) {
      table.arithmetic(simd::Arithmetic::kAdd, &keys_[(item * steps_ + step) * units_], 1,
                       query.data(), 1, &features[step * units_], units_);
    }
    table.activate({simd::Activation::Kind::kTanh}, features.data(), features.data(),
                   features.size());
    table.matrix_times_vector(features.data(), units_, length, units_, score_weights_,
                              scores.data());
    table.softmax(scores.data(), 1, nullptr, scores.data(), length);

    const Scratch<float> joined = worker.scratch<float>(hidden_ + depth_);
    float* const context = output_weights_ ? std::copy_n(hidden, hidden_, joined.data()) : y;
    table.vector_times_matrix(memory_ + item * steps_ * depth_, depth_, length, depth_,
                              scores.data(), context);
    if (output_weights_) {
      table.vector_times_matrix(output_weights_, size_, joined.size(), size_, joined.data(), y);
    }
  }

 private:
  void read_lengths(const Tensor& lengths, int64_t batch) {
    lengths_ = data_of_shape<int32_t>(lengths, {batch}, "memory_seq_lens");
    for (const int32_t length : lengths.span<int32_t>()) {
      require(length > 0 && length <= steps_, "the memory length ", length,
              " is not between 1 and ", steps_);
    }
  }

  int64_t hidden_, steps_, depth_, units_, size_;
  const float *memory_, *score_weights_, *query_weights_;
  const float* output_weights_ = nullptr;
  const int32_t* lengths_ = nullptr;
  Scratch<float> keys_;
};

// Of some columns of a matrix of weights.
std::unique_ptr<Projection<float>> partial_projection(Run& run, const Matrix<float>& part,
                                                      Use use) {
  const Scratch<float> dense = run.scratch<float>(part.rows * part.columns);
  for (int64_t row = 0; row < part.rows; ++row) {
    std::copy_n(part.data + row * part.row_stride, part.columns, dense.data() + row * part.columns);
  }
  return dense_projection(dense.data(), part.rows, part.columns, use);
}

struct AttendingProjection final : Projection<float> {
  explicit AttendingProjection(Attention attention) : attention(std::move(attention)) {}

  // The layer gives the step as the turn. An item's attention is zero at its own first step.
  void add_to(Worker& worker, const Rows& rows) const override {
    of_state->add_to(worker, rows);
    const int64_t size = attention.size();
    const Scratch<float> attended = worker.scratch<float>(checked_mul(rows.count, size));
    std::ranges::fill(attended.span(), 0.0f);
    for (int64_t item = 0; item < rows.count; ++item) {
      const int64_t length = lengths ? lengths->data<int32_t>()[item] : steps;
      if (rows.turn < length && rows.turn != (backwards ? length - 1 : 0)) {
        attention.attend(worker, item, rows.x + item * hidden, &attended[item * size]);
      }
    }
    of_attention->add_to(worker, {attended.data(), rows.count, rows.y, rows.y_stride, rows.turn});
  }

  Attention attention;
  std::unique_ptr<Projection<float>> of_state, of_attention;
  const Tensor* lengths = nullptr;  // The layer checks them before the first step.
  int64_t steps = 0, hidden = 0;
  bool backwards = false;
};

class AttnLSTM final : public Kernel {
 public:
  explicit AttnLSTM(const Setup& setup) : layer_(setup, Cell::kLstm) {}

  void run(Call& call) const override {
    const Tensor &x = call.input(kX), &w = call.input(kWeights);
    const Tensor& r = call.input(kRecurrenceWeights);
    layer_.check_weights(w.shape(), r.shape());
    require(x.rank() == 3, "expected sequences of rank 3, got the shape ", x.shape());
    const int64_t inputs = x.dim(2), gates = w.dim(1), columns = w.dim(2), hidden = r.dim(2);
    RecurrentWeights<float> weights{inputs, hidden, {}};
    for (int direction = 0; direction < layer_.directions; ++direction) {
      auto state = std::make_unique<AttendingProjection>(
          Attention(call, layer_.directions, direction, hidden));
      const int64_t attended = state->attention.size();
      require(columns == checked_add(inputs, attended), "W has ", columns,
              " columns, but there are ", inputs, " features and an attention of ", attended);
      const float* const own = w.data<float>() + direction * gates * columns;
      state->of_attention =
          partial_projection(call.run, {own + inputs, gates, attended, columns}, Use::kEveryStep);
      state->of_state = dense_projection(r.data<float>() + direction * gates * hidden, gates,
                                         hidden, Use::kEveryStep);
      state->lengths = call.optional_input(kLengths);
      state->steps = x.dim(0);
      state->hidden = hidden;
      state->backwards = direction == 1 || layer_.way == RecurrentLayer::Way::kReverse;
      weights.directions[direction].state = std::move(state);
      weights.directions[direction].input =
          partial_projection(call.run, {own, gates, inputs, columns}, Use::kOnce);
    }
    layer_.run(call, weights);
  }

 private:
  RecurrentLayer layer_;
};

EPKIT_KERNEL(AttnLSTM, "AttnLSTM");

}  // namespace
}  // namespace epkit
