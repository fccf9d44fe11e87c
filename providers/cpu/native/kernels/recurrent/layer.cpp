#include "kernels/recurrent/layer.h"

namespace epkit {
namespace {

enum Input { kX = 0, kBias = 3, kLengths, kInitialHidden, kInitialMemory, kPeepholes };

// The steps between checks of the stop signal, when each direction has its own thread.
constexpr int64_t kStepsPerTask = 64;
constexpr int64_t kLine = kAlignment / sizeof(float);

std::vector<std::string> default_functions(Cell cell) {
  if (cell == Cell::kLstm) {
    return {"Sigmoid", "Tanh", "Tanh"};
  }
  if (cell == Cell::kGru) {
    return {"Sigmoid", "Tanh"};
  }
  return {"Tanh"};
}

// The sizes of one call, and how its layout numbers rows.
struct Extent {
  int64_t steps, batch, directions, hidden;
  bool batch_first;

  Shape state_shape() const {
    return batch_first ? Shape{batch, directions, hidden} : Shape{directions, batch, hidden};
  }
  Shape output_shape() const {
    Shape shape = state_shape();
    shape.insert(batch_first ? 1 : 0, steps);
    return shape;
  }
  int64_t input_row(int64_t step, int64_t item) const {
    return batch_first ? item * steps + step : step * batch + item;
  }
  int64_t state_row(int64_t direction, int64_t item) const {
    return batch_first ? item * directions + direction : direction * batch + item;
  }
  int64_t output_row(int64_t step, int64_t direction, int64_t item) const {
    return batch_first ? (item * steps + step) * directions + direction
                       : (step * directions + direction) * batch + item;
  }
};

template <class T>
const T* optional_data(const Call& call, int index, const char* name, const Shape& shape) {
  const Tensor* tensor = call.optional_input(index);
  if (!tensor) {
    return nullptr;
  }
  require(tensor->shape() == shape, "expected the ", name, " to have the shape ", shape, ", got ",
          tensor->shape());
  return tensor->data<T>();
}

// The operands that the directions share. Each is null if absent.
template <class T>
struct Operands {
  const T *x, *bias;
  const int32_t* lengths;
  const T *initial_hidden, *initial_memory, *peepholes;
  T *y, *final_hidden, *final_memory;
};

// One direction's pass over the sequence.
template <class T>
class Pass {
 public:
  Pass(Run& run, const RecurrentLayer& layer, const RecurrentWeights<T>& weights,
       const Extent& extent, const Operands<T>& operands, int direction)
      : layer_(layer),
        weights_(weights.directions[direction]),
        extent_(extent),
        operands_(operands),
        direction_(direction),
        size_(extent.hidden),
        width_(layer.gates() * size_),
        pitch_(round_up(width_, kLine) | kLine),
        functions_(&layer.functions[direction * layer.functions.size() / layer.directions]),
        gates_(run.scratch<T>(checked_mul(extent.steps * extent.batch, pitch_))),
        hidden_(run.scratch<T>(extent.batch * size_)),
        memory_(run.scratch<T>(extent.batch * size_)) {
    load(operands.initial_hidden, hidden_.data());
    load(operands.initial_memory, memory_.data());
    project_inputs(run);
  }

  void advance(Worker& worker, int64_t first, int64_t last) const {
    const bool backwards = direction_ == 1 || layer_.way == RecurrentLayer::Way::kReverse;
    for (int64_t i = first; i < last; ++i) {
      take_step(worker, backwards ? extent_.steps - 1 - i : i);
    }
  }

  void finish() const {
    store(hidden_.data(), operands_.final_hidden);
    store(memory_.data(), operands_.final_memory);
  }

 private:
  int64_t length(int64_t item) const {
    return operands_.lengths ? operands_.lengths[item] : extent_.steps;
  }
  T* gates(int64_t step, int64_t item) const {
    return &gates_[extent_.input_row(step, item) * pitch_];
  }
  const T* bias() const {
    return operands_.bias ? operands_.bias + direction_ * 2 * width_ : nullptr;
  }

  void copy_or_clear(const T* source, int64_t offset, T* target) const {
    if (source) {
      std::copy_n(source + offset, size_, target);
    } else {
      std::fill_n(target, size_, T{});
    }
  }

  void load(const T* initial, T* state) const {
    for (int64_t item = 0; item < extent_.batch; ++item) {
      copy_or_clear(initial, extent_.state_row(direction_, item) * size_, state + item * size_);
    }
  }

  // An empty sequence ends in zeros.
  void store(const T* state, T* final) const {
    for (int64_t item = 0; final && item < extent_.batch; ++item) {
      copy_or_clear(length(item) > 0 ? state : nullptr, item * size_,
                    final + extent_.state_row(direction_, item) * size_);
    }
  }

  // The biases and the input's share of every gate, for all steps in one product.
  void project_inputs(Run& run) const {
    const int64_t rows = extent_.steps * extent_.batch;
    if (rows == 0) {
      return;
    }
    const Scratch<T> biases = run.scratch<T>(width_);
    const T* both = bias();
    const int64_t summed = layer_.linear_before_reset ? 2 * size_ : width_;
    for (int64_t i = 0; i < width_; ++i) {
      biases[i] = both ? both[i] + (i < summed ? both[width_ + i] : 0) : 0;
    }
    weights_.input->add_to(run, {operands_.x, rows, gates_.data(), pitch_, 0, biases.data()});
  }

  // Items whose sequence does not reach this step keep their state, so a reverse pass starts at
  // each item's own end.
  void take_step(Worker& worker, int64_t step) const {
    const int64_t stride = extent_.input_row(0, 1) * pitch_;
    weights_.state->add_to(worker, {hidden_.data(), extent_.batch, gates(step, 0), stride, step});
    if (layer_.cell == Cell::kGru) {
      add_gru_candidates(worker, step, stride);
    }
    worker.parallel_ranges(extent_.batch, 4.0 * width_, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        const bool active = step < length(item);
        if (active) {
          update_state(gates(step, item), &hidden_[item * size_], &memory_[item * size_]);
        }
        if (operands_.y) {
          copy_or_clear(active ? hidden_.data() : nullptr, item * size_,
                        operands_.y + extent_.output_row(step, direction_, item) * size_);
        }
      }
    });
  }

  void activate(int function, T* gate, int64_t count) const {
    if (layer_.clip) {
      const T bound = static_cast<T>(*layer_.clip);
      for (int64_t i = 0; i < count; ++i) {
        gate[i] = std::min(std::max(gate[i], -bound), bound);
      }
    }
    functions_[function].apply(gate, gate, count);
  }

  // y += a * b
  void add_product(const T* a, const T* b, T* __restrict y) const {
    for (int64_t i = 0; i < size_; ++i) {
      y[i] += a[i] * b[i];
    }
  }

  // The gates are update, reset and candidate. A GRU has no cell state, so `memory_` is scratch.
  void add_gru_candidates(Worker& worker, int64_t step, int64_t stride) const {
    const bool resets_last = layer_.linear_before_reset;
    for (int64_t item = 0; item < extent_.batch; ++item) {
      activate(0, gates(step, item), 2 * size_);
      copy_or_clear(resets_last ? bias() : nullptr, width_ + 2 * size_, &memory_[item * size_]);
      if (!resets_last) {
        add_product(gates(step, item) + size_, &hidden_[item * size_], &memory_[item * size_]);
      }
    }
    if (!resets_last) {
      T* candidates = gates(step, 0) + 2 * size_;
      return weights_.candidate->add_to(worker,
                                        {memory_.data(), extent_.batch, candidates, stride, step});
    }
    weights_.candidate->add_to(worker,
                               {hidden_.data(), extent_.batch, memory_.data(), size_, step});
    for (int64_t item = 0; item < extent_.batch; ++item) {
      add_product(gates(step, item) + size_, &memory_[item * size_], gates(step, item) + 2 * size_);
    }
  }

  void update_state(T* gates, T* __restrict hidden, T* memory) const {
    if (layer_.cell == Cell::kLstm) {
      update_lstm(gates, hidden, memory);
    } else if (layer_.cell == Cell::kGru) {
      T* candidate = gates + 2 * size_;
      activate(1, candidate, size_);
      for (int64_t i = 0; i < size_; ++i) {
        hidden[i] = (1 - gates[i]) * candidate[i] + gates[i] * hidden[i];
      }
    } else {
      activate(0, gates, size_);
      std::copy_n(gates, size_, hidden);
    }
  }

  void update_lstm(T* gates, T* __restrict hidden, T* __restrict memory) const {
    T *input = gates, *output = gates + size_, *forget = gates + 2 * size_;
    T* candidate = gates + 3 * size_;
    const T* peepholes =
        operands_.peepholes ? operands_.peepholes + direction_ * 3 * size_ : nullptr;
    if (peepholes) {
      add_product(peepholes, memory, input);
      add_product(peepholes + 2 * size_, memory, forget);
      activate(0, input, size_);
      activate(0, forget, size_);
    } else {
      activate(0, gates, 3 * size_);
    }
    if (layer_.couples_forget_gate) {
      std::transform(input, input + size_, forget, [](T open) { return 1 - open; });
    }
    activate(1, candidate, size_);
    for (int64_t i = 0; i < size_; ++i) {
      memory[i] = forget[i] * memory[i] + input[i] * candidate[i];
    }
    if (peepholes) {
      add_product(peepholes + size_, memory, output);
      activate(0, output, size_);
    }
    functions_[2].apply(memory, hidden, size_);
    for (int64_t i = 0; i < size_; ++i) {
      hidden[i] *= output[i];
    }
  }

  const RecurrentLayer& layer_;
  const typename RecurrentWeights<T>::Direction& weights_;
  const Extent& extent_;
  const Operands<T>& operands_;
  const int direction_;
  const int64_t size_, width_;  // Of one gate, and of all.
  const int64_t pitch_;  // An odd number of cache lines, so that rows do not evict each other.
  const GateFunction* functions_;
  const Scratch<T> gates_, hidden_, memory_;
};

template <class T>
Operands<T> bind_operands(Call& call, const Extent& extent, int64_t gates) {
  const auto result = [&](int index, const Shape& shape) {
    return call.wants(index) ? call.output(index, dtype_of<T>, shape).template raw<T>() : nullptr;
  };
  const Shape state = extent.state_shape();
  const Operands<T> operands{
      call.input(kX).data<T>(),
      optional_data<T>(call, kBias, "bias", {extent.directions, 2 * gates * extent.hidden}),
      optional_data<int32_t>(call, kLengths, "sequence lengths", {extent.batch}),
      optional_data<T>(call, kInitialHidden, "initial hidden state", state),
      optional_data<T>(call, kInitialMemory, "initial cell state", state),
      optional_data<T>(call, kPeepholes, "peepholes", {extent.directions, 3 * extent.hidden}),
      result(0, extent.output_shape()),
      result(1, state),
      result(2, state),
  };
  for (int64_t item = 0; operands.lengths && item < extent.batch; ++item) {
    require(operands.lengths[item] >= 0 && operands.lengths[item] <= extent.steps,
            "the sequence length ", operands.lengths[item], " is not between 0 and ", extent.steps);
  }
  return operands;
}

}  // namespace

RecurrentLayer::RecurrentLayer(const Setup& setup, Cell cell)
    : cell(cell),
      way(setup.choice<Way>("direction", {"forward", "reverse", "bidirectional"})),
      directions(way == Way::kBoth ? 2 : 1),
      batch_first(setup.flag("layout")),
      couples_forget_gate(setup.flag("input_forget")),
      linear_before_reset(cell == Cell::kGru && setup.flag("linear_before_reset")),
      functions(read_gate_functions(setup, directions, default_functions(cell))) {
  require(setup.integer("layout") == batch_first, "the layout must be 0 or 1");
  if (setup.has("hidden_size")) {
    hidden_size = setup.integer("hidden_size");
  }
  if (setup.has("clip")) {
    clip = setup.real("clip");
    require(*clip > 0, "the clip threshold ", *clip, " is not positive");
  }
}

void RecurrentLayer::check_weights(const Shape& w, const Shape& r) const {
  require(w.rank() == 3 && r.rank() == 3, "the weights ", w, " and ", r, " are not of rank 3");
  const int64_t hidden = hidden_size.value_or(r[2]);
  const int64_t width = checked_mul(gates(), hidden);
  require(
      hidden > 0 && w[0] == directions && w[1] == width && r == Shape{directions, width, hidden},
      "the weights ", w, " and ", r, " do not fit ", directions, " direction(s) of ", gates(),
      " gate(s) with the hidden size ", hidden);
}

template <class T>
void RecurrentLayer::run(Call& call, const RecurrentWeights<T>& weights) const {
  const Tensor& x = call.input(kX);
  require(x.rank() == 3 && x.dim(2) == weights.input_size, "expected sequences with ",
          weights.input_size, " features, got the shape ", x.shape());
  const Extent extent{x.dim(batch_first ? 1 : 0), x.dim(batch_first ? 0 : 1), directions,
                      weights.hidden_size, batch_first};
  const Operands<T> operands = bind_operands<T>(call, extent, gates());
  if (extent.state_shape().count() == 0) {
    return;
  }
  Run& run = call.run;
  std::optional<Pass<T>> passes[2];
  for (int direction = 0; direction < directions; ++direction) {
    passes[direction].emplace(run, *this, weights, extent, operands, direction);
  }
  // Threads that share a step must synchronise after each product. With one thread for each
  // direction they never do, so that is faster unless a step has enough work for many threads.
  const double step_work = extent.batch / 8.0 * gates() * extent.hidden * extent.hidden;
  const bool by_direction = directions == 2 && run.threads_for(step_work) < 4;
  for (int64_t first = 0; first < extent.steps; first += kStepsPerTask) {
    const int64_t last = std::min(extent.steps, first + kStepsPerTask);
    if (by_direction) {
      run.parallel(2, run.threads_for(8 * step_work * extent.steps),
                   [&](int64_t direction, Worker& worker) {
                     passes[direction]->advance(worker, first, last);
                   });
    } else {
      run.poll();
      for (int direction = 0; direction < directions; ++direction) {
        passes[direction]->advance(run, first, last);
      }
    }
  }
  for (int direction = 0; direction < directions; ++direction) {
    passes[direction]->finish();
  }
}

template void RecurrentLayer::run(Call&, const RecurrentWeights<float>&) const;
template void RecurrentLayer::run(Call&, const RecurrentWeights<double>&) const;

}  // namespace epkit
