// A recurrent layer: all that RNN, GRU and LSTM do, for any representation of their weights.
#pragma once

#include "kernels/recurrent/gate_function.h"
#include "kernels/recurrent/projection.h"
#include "runtime/kernel.h"

namespace epkit {

enum class Cell { kPlain, kGru, kLstm };

template <class T>
struct RecurrentWeights {
  struct Direction {
    std::unique_ptr<Projection<T>> input, state;
    // GRU only. Its last gate waits for the reset gate, and so is not part of `state`.
    std::unique_ptr<Projection<T>> candidate;
  };

  int64_t input_size = 0, hidden_size = 0;
  Direction directions[2];
};

struct RecurrentLayer {
  RecurrentLayer(const Setup& setup, Cell cell);

  int64_t gates() const { return cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1; }

  // Checks weights of the shapes [directions, gates * hidden, input] and [..., hidden].
  void check_weights(const Shape& w, const Shape& r) const;

  // Inputs 1 and 2 are not read. The others, and the outputs, are as ONNX has them.
  template <class T>
  void run(Call& call, const RecurrentWeights<T>& weights) const;

  Cell cell;
  enum class Way { kForward, kReverse, kBoth } way;
  int directions;
  std::optional<int64_t> hidden_size;
  std::optional<double> clip;
  bool batch_first, couples_forget_gate, linear_before_reset;
  std::vector<GateFunction> functions;
};

}  // namespace epkit
