#include "kernels/recurrent/gate_function.h"

#include <algorithm>
#include <cctype>
#include <cmath>

#include "simd/table.h"

namespace epkit {
namespace {

using Kind = GateFunction::Kind;

// A function takes alpha or beta only if it has a default for it here.
struct Definition {
  const char* name;
  Kind kind;
  std::optional<double> alpha = {}, beta = {};
};

constexpr Definition kDefinitions[] = {
    {"Sigmoid", Kind::kSigmoid},
    {"Tanh", Kind::kTanh},
    {"Relu", Kind::kRelu},
    {"Affine", Kind::kAffine, 1, 0},
    {"LeakyRelu", Kind::kLeakyRelu, 0.01},
    {"ThresholdedRelu", Kind::kThresholdedRelu, 1},
    {"ScaledTanh", Kind::kScaledTanh, 1, 1},
    {"HardSigmoid", Kind::kHardSigmoid, 0.2, 0.5},
    {"Elu", Kind::kElu, 1},
    {"Softsign", Kind::kSoftsign},
    {"Softplus", Kind::kSoftplus},
};

const Definition& definition_of(const std::string& name) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  for (const Definition& definition : kDefinitions) {
    if (std::ranges::equal(std::string_view(definition.name), name, {}, lower, lower)) {
      return definition;
    }
  }
  fail("the activation '", name, "' is unknown");
}

// Functions take their parameters from one list, in turn.
class Parameters {
 public:
  explicit Parameters(std::vector<double> values) : values_(std::move(values)) {}

  double next(std::optional<double> fallback) {
    return fallback && used_ < values_.size() ? values_[used_++] : fallback.value_or(0);
  }

 private:
  std::vector<double> values_;
  size_t used_ = 0;
};

double evaluate(const GateFunction& function, double x) {
  const double alpha = function.alpha, beta = function.beta;
  switch (function.kind) {
    case Kind::kSigmoid:
      return 1 / (1 + std::exp(-x));
    case Kind::kTanh:
      return std::tanh(x);
    case Kind::kRelu:
      return std::max(x, 0.0);
    case Kind::kAffine:
      return alpha * x + beta;
    case Kind::kLeakyRelu:
      return x < 0 ? alpha * x : x;
    case Kind::kThresholdedRelu:
      return x > alpha ? x : 0;
    case Kind::kScaledTanh:
      return alpha * std::tanh(beta * x);
    case Kind::kHardSigmoid:
      return std::clamp(alpha * x + beta, 0.0, 1.0);
    case Kind::kElu:
      return x < 0 ? alpha * std::expm1(x) : x;
    case Kind::kSoftsign:
      return x / (1 + std::abs(x));
    case Kind::kSoftplus:
      break;
  }
  return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x)));
}

}  // namespace

void GateFunction::apply(const float* x, float* y, int64_t count) const {
  using Vectorised = simd::Activation::Kind;
  const auto activate = simd::table().activate;
  switch (kind) {
    case Kind::kSigmoid:
      return activate({Vectorised::kSigmoid}, x, y, count);
    case Kind::kTanh:
      return activate({Vectorised::kTanh}, x, y, count);
    case Kind::kRelu:
      return activate({Vectorised::kClip, 0, INFINITY}, x, y, count);
    case Kind::kHardSigmoid:
      return activate(
          {Vectorised::kHardSigmoid, static_cast<float>(alpha), static_cast<float>(beta)}, x, y,
          count);
    default:
      std::transform(x, x + count, y,
                     [&](float v) { return static_cast<float>(evaluate(*this, v)); });
  }
}

void GateFunction::apply(const double* x, double* y, int64_t count) const {
  std::transform(x, x + count, y, [&](double v) { return evaluate(*this, v); });
}

std::vector<GateFunction> read_gate_functions(const Setup& setup, int directions,
                                              const std::vector<std::string>& defaults) {
  const std::vector<std::string> names = setup.texts("activations");
  const size_t count = directions * defaults.size();
  // RNN's default in the schema lists two activations, even for one direction.
  require(names.empty() || names.size() == count || (count == 1 && names.size() == 2), "expected ",
          count, " activations, got ", names.size());
  Parameters alphas(setup.reals("activation_alpha")), betas(setup.reals("activation_beta"));
  std::vector<GateFunction> functions;
  for (size_t i = 0; i < count; ++i) {
    const Definition& chosen =
        definition_of(names.empty() ? defaults[i % defaults.size()] : names[i]);
    functions.push_back({chosen.kind, alphas.next(chosen.alpha), betas.next(chosen.beta)});
  }
  return functions;
}

}  // namespace epkit
