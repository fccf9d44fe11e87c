// RNN, GRU and LSTM with floating-point weights.
#include "kernels/recurrent/layer.h"
#include "runtime/packing.h"

namespace epkit {
namespace {

Cell cell_of(const std::string& kernel) {
  return kernel == "LSTM" ? Cell::kLstm : kernel == "GRU" ? Cell::kGru : Cell::kPlain;
}

class Recurrent final : public Kernel {
 public:
  explicit Recurrent(Setup& setup)
      : layer_(setup, cell_of(setup.kernel())), precision_(precision_of(setup)) {
    const Tensor *w = setup.constant(1), *r = setup.constant(2);
    if (w && r) {
      dispatch(Floats{}, w->dtype(), [&]<class T>() { packed_ = pack<T>(*w, *r); });
      if (w->dtype() == DType::kFloat) {  // Doubles are copied, not packed.
        packing::replaces(w->raw());
        packing::replaces(r->raw());
      }
      setup.consume(1);
      setup.consume(2);
    }
  }

  void run(Call& call) const override {
    dispatch(Floats{}, call.input(0).dtype(), [&]<class T>() {
      if (const auto* packed = std::get_if<RecurrentWeights<T>>(&packed_)) {
        layer_.run(call, *packed);
      } else {
        layer_.run(call, pack<T>(call.input(1), call.input(2)));
      }
    });
  }

 private:
  template <class T>
  RecurrentWeights<T> pack(const Tensor& w, const Tensor& r) const {
    layer_.check_weights(w.shape(), r.shape());
    const int64_t width = w.dim(1), inputs = w.dim(2), hidden = r.dim(2);
    const int64_t at_once = layer_.cell == Cell::kGru ? 2 * hidden : width;
    RecurrentWeights<T> weights{inputs, hidden, {}};
    for (int direction = 0; direction < layer_.directions; ++direction) {
      auto& packed = weights.directions[direction];
      const T* state = r.data<T>() + direction * width * hidden;
      packed.input = dense_projection(w.data<T>() + direction * width * inputs, width, inputs,
                                      Use::kOnce, precision_);
      packed.state = dense_projection(state, at_once, hidden, Use::kEveryStep, precision_);
      if (at_once < width) {
        packed.candidate =
            dense_projection(state + at_once * hidden, hidden, hidden, Use::kEveryStep, precision_);
      }
    }
    return weights;
  }

  RecurrentLayer layer_;
  Precision precision_;
  std::variant<Nothing, RecurrentWeights<float>, RecurrentWeights<double>> packed_;
};

EPKIT_KERNEL(Recurrent, "RNN", "GRU", "LSTM");

}  // namespace
}  // namespace epkit
