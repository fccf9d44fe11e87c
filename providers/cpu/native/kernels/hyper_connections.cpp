// Hyper-connections: each token has several residual streams, or branches, which gates mix.
#include <cmath>

#include "kernels/exact_shape.h"
#include "simd/table.h"

namespace epkit {
namespace {

// A tensor of the shape [..., branches, hidden], whose last two axes may be flattened into one.
struct Streams {
  Streams(const Tensor& x, int64_t num_branches) : data(x.data<float>()) {
    const bool flattened = num_branches != 0;
    const int axes = flattened ? 1 : 2;
    require(x.rank() >= axes && x.shape().count(x.rank() - axes, x.rank()) > 0,
            "streams cannot have the shape ", x.shape());
    require(!flattened || (num_branches > 0 && x.dim(-1) % num_branches == 0), "cannot split ",
            x.dim(-1), " features into ", num_branches, " branches");
    leading = x.shape().slice(0, x.rank() - axes);
    branches = flattened ? num_branches : x.dim(-2);
    hidden = flattened ? x.dim(-1) / branches : x.dim(-1);
  }

  Shape per_token(const Shape& sizes) const {
    Shape shape = leading;
    shape.extend(sizes);
    return shape;
  }
  int64_t offset(int64_t token, int64_t branch) const {
    return (token * branches + branch) * hidden;
  }

  template <class Body>
  void for_each_token(Run& run, Body body) const {
    run.parallel_ranges(leading.count(), 2.0 * branches * hidden, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        body(token);
      }
    });
  }

  const float* data;
  Shape leading;
  int64_t branches, hidden;
};

void add_scaled(float factor, const float* x, float* __restrict y, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    y[i] += factor * x[i];
  }
}

// One factor in all, or one for each branch of each token, or one for each of their features.
class Gates {
 public:
  Gates(const Tensor& gates, const Streams& streams, const char* name)
      : data_(gates.data<float>()), branches_(streams.branches), hidden_(streams.hidden) {
    const auto has = [&](const Shape& sizes) { return gates.shape() == streams.per_token(sizes); };
    if (has({branches_}) || has({branches_, 1})) {
      per_branch_ = 1;
    } else if (has({branches_, hidden_}) || has({branches_ * hidden_})) {
      per_branch_ = hidden_;
    } else {
      require(gates.rank() == 0, name, " has the shape ", gates.shape(), ", which does not fit ",
              "streams of ", streams.per_token({branches_, hidden_}));
    }
  }

  // y += gate * x
  void add_gated(int64_t token, int64_t branch, const float* x, float* __restrict y) const {
    const float* const gate = data_ + (token * branches_ + branch) * per_branch_;
    if (per_branch_ <= 1) {
      return add_scaled(*gate, x, y, hidden_);
    }
    for (int64_t i = 0; i < hidden_; ++i) {
      y[i] += gate[i] * x[i];
    }
  }

 private:
  const float* data_;
  int64_t branches_, hidden_;
  int64_t per_branch_ = 0;
};

class BranchwiseRMSNorm final : public Kernel {
 public:
  explicit BranchwiseRMSNorm(const Setup& setup)
      : num_branches_(setup.integer("num_branches")), epsilon_(setup.real("epsilon")) {}

  void run(Call& call) const override {
    const Streams x(call.input(0), num_branches_);
    const float* scale = nullptr;
    int64_t scale_stride = 0;
    if (const Tensor* given = call.optional_input(1)) {
      const Shape& shape = given->shape();
      const bool shared = shape == Shape{x.hidden};
      require(
          shared || shape == Shape{x.branches, x.hidden} || shape == Shape{x.branches * x.hidden},
          "the scale ", shape, " does not fit ", x.branches, " branches of ", x.hidden);
      scale = given->data<float>();
      scale_stride = shared ? 0 : x.hidden;
    }
    float* const y = call.output(0, DType::kFloat, call.input(0).shape()).raw<float>();
    x.for_each_token(call.run, [&](int64_t token) {
      for (int64_t branch = 0; branch < x.branches; ++branch) {
        const int64_t at = x.offset(token, branch);
        float mean, mean_square;
        simd::table().moments(x.data + at, x.hidden, false, &mean, &mean_square);
        simd::table().normalize(x.data + at, 0, 1 / std::sqrt(mean_square + epsilon_),
                                scale + branch * scale_stride, nullptr, y + at, x.hidden);
      }
    });
  }

 private:
  int64_t num_branches_;
  float epsilon_;
};

// Sums the gated streams into the input of a block.
class HyperConnectionPreMix final : public Kernel {
 public:
  explicit HyperConnectionPreMix(const Setup& setup)
      : num_branches_(setup.integer("num_branches")), scale_(setup.real("reduction_scale")) {}

  void run(Call& call) const override {
    const Streams x(call.input(0), num_branches_);
    const Gates gates(call.input(1), x, "pre_mix");
    float* const y = call.output(0, DType::kFloat, x.per_token({x.hidden})).raw<float>();
    x.for_each_token(call.run, [&](int64_t token) {
      float* const sum = y + token * x.hidden;
      std::fill_n(sum, x.hidden, 0.0f);
      for (int64_t branch = 0; branch < x.branches; ++branch) {
        gates.add_gated(token, branch, x.data + x.offset(token, branch), sum);
      }
      simd::table().arithmetic(simd::Arithmetic::kMul, sum, 1, &scale_, 0, sum, x.hidden);
    });
  }

 private:
  int64_t num_branches_;
  float scale_;
};

// Mixes the streams with each other, and adds the gated output of a block to each.
class HyperConnectionPostMix final : public Kernel {
 public:
  explicit HyperConnectionPostMix(const Setup& setup)
      : num_branches_(setup.integer("num_branches")) {}

  void run(Call& call) const override {
    const Streams x(call.input(0), num_branches_);
    const float* const block =
        data_of_shape<float>(call.input(1), x.per_token({x.hidden}), "block_output");
    const Gates gates(call.input(2), x, "post_mix");
    const float* const mix = data_of_shape<float>(
        call.optional_input(3), x.per_token({x.branches, x.branches}), "stream_mix");
    float* const y = call.output(0, DType::kFloat, call.input(0).shape()).raw<float>();
    x.for_each_token(call.run, [&](int64_t token) {
      for (int64_t branch = 0; branch < x.branches; ++branch) {
        float* const sum = y + x.offset(token, branch);
        if (mix) {
          std::fill_n(sum, x.hidden, 0.0f);
          for (int64_t source = 0; source < x.branches; ++source) {
            const float share = mix[(token * x.branches + source) * x.branches + branch];
            add_scaled(share, x.data + x.offset(token, source), sum, x.hidden);
          }
        } else {
          std::copy_n(x.data + x.offset(token, branch), x.hidden, sum);
        }
        gates.add_gated(token, branch, block + token * x.hidden, sum);
      }
    });
  }

 private:
  int64_t num_branches_;
};

EPKIT_KERNEL(BranchwiseRMSNorm, "BranchwiseRMSNorm");
EPKIT_KERNEL(HyperConnectionPreMix, "HyperConnectionPreMix");
EPKIT_KERNEL(HyperConnectionPostMix, "HyperConnectionPostMix");

}  // namespace
}  // namespace epkit
