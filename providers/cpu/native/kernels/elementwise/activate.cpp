#include <numbers>

#include "kernels/elementwise/mapping.h"
#include "kernels/primitives/activation.h"

namespace epkit {
namespace {

using Kind = simd::Activation::Kind;

double clip(double x, double low, double high) {
  return lesser_of(greater_of(x, low), high);
}

double sigmoid(double x) {
  const double e = std::exp(-std::fabs(x));
  return (x < 0 ? e : 1) / (1 + e);
}

double evaluate(Kind kind, double alpha, double beta, double x) {
  switch (kind) {
    case Kind::kNone:
      break;
    case Kind::kClip:
      return clip(x, alpha, beta);
    case Kind::kLeakyRelu:
      return x < 0 ? alpha * x : x;
    case Kind::kHardSigmoid:
      return clip(alpha * x + beta, 0, 1);
    case Kind::kHardSwish:
      return x * clip(x / 6 + 0.5, 0, 1);
    case Kind::kSigmoid:
      return sigmoid(x);
    case Kind::kSwish:
      return x * sigmoid(alpha * x);
    case Kind::kTanh:
      return std::tanh(x);
    case Kind::kGelu:
      return x / 2 * std::erfc(-x / std::numbers::sqrt2);
    case Kind::kGeluTanh:
      return x * sigmoid(std::sqrt(8 / std::numbers::pi) * (x + 0.044715 * x * x * x));
    case Kind::kErf:
      return std::erf(x);
    case Kind::kExp:
      return std::exp(x);
    case Kind::kSqrt:
      return std::sqrt(x);
  }
  return x;
}

class Activate final : public Kernel {
 public:
  explicit Activate(const Setup& setup)
      : activation_(read_activation(setup)),
        alpha_(setup.real("activation_alpha")),
        beta_(setup.real("activation_beta")) {}

  void run(Call& call) const override {
    const DType dtype = call.input(0).dtype();
    if (dtype == DType::kDouble) {
      return map_elements<double>(call, dtype, kLibraryCallWork, [this](double x) {
        return evaluate(activation_.kind, alpha_, beta_, x);
      });
    }
    require(dtype == DType::kFloat, "elements of type ", dtype, " are not supported here");
    const double work = activation_.kind < Kind::kSigmoid ? kLightWork : kVectorFunctionWork;
    map_rows(call, dtype, work, [this](const void* x, void* y, int64_t count) {
      simd::table().activate(activation_, static_cast<const float*>(x), static_cast<float*>(y),
                             count);
    });
  }

 private:
  simd::Activation activation_;
  double alpha_, beta_;  // Not rounded to float.
};

EPKIT_KERNEL(Activate, "Activate");

}  // namespace
}  // namespace epkit
