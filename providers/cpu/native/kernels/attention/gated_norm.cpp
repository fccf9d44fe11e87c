// com.microsoft's GatedRMSNorm, which follows a linear attention: it normalises each head.
#include <cmath>

#include "runtime/kernel.h"
#include "simd/table.h"

namespace epkit {
namespace {

class GatedRMSNorm final : public Kernel {
  enum Input { kX, kScale, kGate };
  enum class Gating { kSilu, kSwish, kSigmoid };

 public:
  explicit GatedRMSNorm(const Setup& setup) : epsilon_(static_cast<float>(setup.real("epsilon"))) {
    using Kind = simd::Activation::Kind;
    const auto gating = setup.choice<Gating>("activation", {"silu", "swish", "sigmoid"});
    activation_ = {gating == Gating::kSigmoid ? Kind::kSigmoid : Kind::kSwish, 1};
  }

  void run(Call& call) const override {
    const Tensor &x = call.input(kX), &scale = call.input(kScale), &gate = call.input(kGate);
    const int64_t size = scale.count();
    require(scale.rank() == 1 && size > 0 && x.dim(-1) % size == 0, "a scale of ", scale.shape(),
            " does not fit ", x.shape());
    require(gate.shape() == x.shape(), "a gate of ", gate.shape(), " does not fit ", x.shape());
    const float* const inputs = x.data<float>();
    const float* const scales = scale.data<float>();
    const float* const gates = gate.data<float>();
    float* const y = call.output(0, DType::kFloat, x.shape()).raw<float>();
    const simd::Table& table = simd::table();
    call.run.parallel_ranges(x.count() / size, 2.0 * size, [&](int64_t begin, int64_t end) {
      for (int64_t at = begin * size; at < end * size; at += size) {
        float mean, square;
        table.moments(inputs + at, size, false, &mean, &square);
        table.activate(activation_, gates + at, y + at, size);
        table.arithmetic(simd::Arithmetic::kMul, y + at, 1, inputs + at, 1, y + at, size);
        table.normalize(y + at, 0, 1 / std::sqrt(square + epsilon_), scales, nullptr, y + at, size);
      }
    });
  }

 private:
  float epsilon_;
  simd::Activation activation_;
};

EPKIT_KERNEL(GatedRMSNorm, "GatedRMSNorm");

}  // namespace
}  // namespace epkit
