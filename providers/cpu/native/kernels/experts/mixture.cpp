// com.microsoft's MoE and QMoE. Each token goes through a few of many feed-forward networks. Each
// network takes all its tokens at once, so its weights are read once.
#include <cmath>

#include "kernels/experts/layer.h"
#include "kernels/experts/routing.h"

namespace epkit {
namespace {

// The first layer is activated, and the second gives the result. A third multiplies the first.
enum Input {
  kX,
  kLogits,
  kRouteWeights,
  kFirst,
  kSecond = kFirst + ExpertLayer::kInputs,
  kThird = kSecond + ExpertLayer::kInputs,
};

// How the first layer holds a gate and the linear part that it multiplies, if it holds both.
enum class Fusion { kNone, kInterleaved, kHalves };

// Bounds the scratch memory, and keeps the rows in the cache between the layers.
constexpr int64_t kMaxRows = 384;

LayerFormat format_of(const Setup& setup, int layer) {
  constexpr int64_t kInt8Accuracy = 4;
  const std::vector<int64_t> bits = setup.integers("bits");
  return {.bits = bits.empty() ? std::nullopt : std::optional(bits.at(layer)),
          .block_size = setup.integer("block_size"),
          .variable_zeros = setup.flag("variable_zeros"),
          .precision = setup.integer("accuracy_level") == kInt8Accuracy ? InputPrecision::kInt8
                                                                        : InputPrecision::kFloat};
}

// activation(min(gate, limit)) * (clamp(linear, -limit, limit) + offset)
struct GatedUnit {
  explicit GatedUnit(const Setup& setup) {
    enum class Name { kIdentity, kRelu, kGelu, kSilu, kSwiglu, kGeglu };
    using Kind = simd::Activation::Kind;
    const auto name = setup.choice<Name>("activation_type",
                                         {"identity", "relu", "gelu", "silu", "swiglu", "geglu"});
    const float alpha = static_cast<float>(setup.real("activation_alpha"));
    const float beta = static_cast<float>(setup.real("activation_beta"));
    const float given_limit = static_cast<float>(setup.real("swiglu_limit"));
    const simd::Activation by_name[] = {{},
                                        {Kind::kClip, 0, INFINITY},
                                        {Kind::kGeluTanh},
                                        {Kind::kSwish, 1},
                                        {Kind::kSwish, alpha},
                                        {Kind::kGeluTanh}};
    activation = by_name[static_cast<int>(name)];
    needs_linear = name == Name::kSwiglu || name == Name::kGeglu;
    if (name == Name::kSwiglu) {
      limit = given_limit;
      offset = beta;
    }
  }

  // The elements of `gate` and `linear` lie `Step` apart.
  template <int Step>
  void apply(const float* gate, const float* linear, float* __restrict y, int64_t count) const {
    for (int64_t i = 0; i < count; ++i) {
      y[i] = std::min(gate[i * Step], limit);
    }
    simd::table().activate(activation, y, y, count);
    for (int64_t i = 0; i < count; ++i) {
      y[i] *= std::min(std::max(linear[i * Step], -limit), limit) + offset;
    }
  }

  simd::Activation activation;
  bool needs_linear;
  float limit = INFINITY, offset = 0;
};

class MixtureOfExperts final : public Kernel {
 public:
  explicit MixtureOfExperts(Setup& setup)
      : rule_(setup),
        unit_(setup),
        first_(setup, kFirst, format_of(setup, 0)),
        second_(setup, kSecond, format_of(setup, 1)) {
    const int64_t fusion = setup.integer("swiglu_fusion");
    require(fusion >= 0 && fusion <= 2, "swiglu_fusion must be 0, 1 or 2, not ", fusion);
    fusion_ = unit_.needs_linear ? static_cast<Fusion>(fusion) : Fusion::kNone;
    if (setup.input_count() > kThird) {
      require(fusion_ == Fusion::kNone, "with swiglu_fusion, fc1 holds the weights of fc3");
      third_.emplace(setup, kThird, format_of(setup, 2));
    }
    require(!unit_.needs_linear || third_ || fusion_ != Fusion::kNone,
            "a gated activation needs fc3's weights, or a swiglu_fusion of 1 or 2");
  }

  void run(Call& call) const override {
    const Tensor &x = call.input(kX), &logits = call.input(kLogits);
    const auto [experts, hidden, inner] = check_layers(call);
    require(x.dim(-1) == hidden, "an input of ", x.shape(), " does not fit experts of size ",
            hidden);
    const Shape expected = {x.count() / hidden, experts};
    require(logits.shape() == expected, "router_probs has the shape ", logits.shape(), ", not ",
            expected);
    const Scratch<Route> routes =
        route(call.run, rule_, logits, call.optional_input(kRouteWeights));
    const Tensor& y = call.output(0, DType::kFloat, x.shape());
    y.fill_zero();
    for (std::span<const Route> rest = routes.span(); !rest.empty();) {
      call.run.poll();
      const int64_t own =
          std::ranges::upper_bound(rest, rest[0].expert, {}, &Route::expert) - rest.begin();
      const int64_t rows = ceil_div(own, ceil_div(own, kMaxRows));
      add_expert(call, rest.first(rows), hidden, inner, y.raw<float>());
      rest = rest.subspan(rows);
    }
  }

 private:
  // Gives the sizes of the second layer.
  ExpertLayer::Sizes check_layers(const Call& call) const {
    const ExpertLayer::Sizes last = second_.sizes(call);
    const int64_t parts = fusion_ == Fusion::kNone ? 1 : 2;
    const Shape expected = {last.experts, parts * last.depth, last.columns};
    for (const ExpertLayer* layer : {&first_, third_ ? &*third_ : &first_}) {
      const Shape given = layer->sizes(call).shape();
      require(given == expected, "fc2's weights of ", last.shape(), " call for ", expected,
              " in the other layers, not ", given);
    }
    return last;
  }

  // The routes lead to one expert.
  void add_expert(Call& call, std::span<const Route> routes, int64_t hidden, int64_t inner,
                  float* y) const {
    const int64_t expert = routes[0].expert, rows = std::ssize(routes);
    const float* const x = call.input(kX).data<float>();
    const Scratch<float> tokens = call.run.scratch<float>(rows * hidden);
    const Scratch<float> activated = call.run.scratch<float>(rows * inner);
    for_each_row(call.run, rows, hidden / 4.0, [&](int64_t row) {
      std::copy_n(x + routes[row].token * hidden, hidden, &tokens[row * hidden]);
    });
    activate(call, expert, tokens.data(), rows, inner, activated.data());
    second_.multiply(call, expert, activated.data(), rows, tokens.data());
    for_each_row(call.run, rows, hidden / 2.0, [&](int64_t row) {
      float* const sums = y + routes[row].token * hidden;
      std::transform(
          sums, sums + hidden, &tokens[row * hidden], sums,
          [weight = routes[row].weight](float sum, float z) { return sum + weight * z; });
    });
  }

  void activate(Call& call, int64_t expert, const float* x, int64_t rows, int64_t inner,
                float* y) const {
    if (!third_ && fusion_ == Fusion::kNone) {
      return first_.multiply(call, expert, x, rows, y, unit_.activation);
    }
    const Scratch<float> both = call.run.scratch<float>(2 * rows * inner);
    first_.multiply(call, expert, x, rows, both.data());
    if (third_) {
      third_->multiply(call, expert, x, rows, &both[rows * inner]);
    }
    for_each_row(call.run, rows, 2.0 * inner, [&](int64_t row) {
      const float* const gate = &both[row * inner * (third_ ? 1 : 2)];
      if (fusion_ == Fusion::kInterleaved) {
        unit_.apply<2>(gate, gate + 1, y + row * inner, inner);
      } else {
        unit_.apply<1>(gate, gate + (third_ ? rows : 1) * inner, y + row * inner, inner);
      }
    });
  }

  static void for_each_row(Run& run, int64_t rows, double work, FunctionRef<void(int64_t)> body) {
    run.parallel_ranges(rows, work, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        body(row);
      }
    });
  }

  RoutingRule rule_;
  GatedUnit unit_;
  Fusion fusion_;
  ExpertLayer first_, second_;
  std::optional<ExpertLayer> third_;
};

EPKIT_KERNEL(MixtureOfExperts, "MixtureOfExperts");

}  // namespace
}  // namespace epkit
