// Attention as exporters spell it: MatMul, scale, Add, Softmax and MatMul, with their broadcasting.
#include "kernels/primitives/attention.h"
#include "kernels/primitives/strided_copy.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

// An input of rank 4, seen through a permutation and broadcast to a shape.
class Operand {
 public:
  Operand(const Tensor& tensor, const Shape& perm)
      : tensor_(tensor),
        shape_(permuted(tensor.shape(), perm)),
        strides_(permuted(tensor.shape().strides(), perm)) {}

  const Shape& shape() const { return shape_; }

  // Copies only if rows would not be contiguous.
  Heads view(Run& run, const Shape& shape) {
    broadcast_strides(shape_, shape);
    for (int axis = 0; axis < 4; ++axis) {
      strides_[axis] = shape_[axis] == 1 ? 0 : strides_[axis];
    }
    if (strides_[3] != 1 && shape[3] > 1) {
      shape_[3] = shape[3];
      const Tensor dense = run.temporary(DType::kFloat, shape_);
      strided_copy(run, shape_, {tensor_, strides_}, {dense, shape_.strides()});
      tensor_ = dense;
      strides_ = broadcast_strides(shape_, shape);
    }
    return {tensor_.data<float>(), strides_[0], strides_[1], strides_[2]};
  }

 private:
  Tensor tensor_;
  Shape shape_, strides_;
};

// Inputs: query, key, value and an optional mask. Each `*_perm` stands for an absorbed Transpose.
// Those of the inputs put their axes in the order [batch, head, row, element].
class Attend final : public Kernel {
 public:
  explicit Attend(const Setup& setup)
      : scale_(static_cast<float>(setup.real("scale"))),
        zero_nans_(setup.flag("zero_nans")),
        query_perm_(setup.shape("query_perm")),
        key_perm_(setup.shape("key_perm")),
        value_perm_(setup.shape("value_perm")),
        output_perm_(setup.shape("output_perm")),
        precision_(precision_of(setup)) {
    require(output_perm_.rank() == 4 && output_perm_[3] == 3, "output rows must stay contiguous");
  }

  void run(Call& call) const override {
    Operand q(call.input(0), query_perm_);
    Operand k(call.input(1), key_perm_);
    Operand v(call.input(2), value_perm_);
    require(q.shape()[3] == k.shape()[3], "queries ", q.shape(), " do not fit keys ", k.shape());
    Shape scores = broadcast(q.shape().slice(0, 2), k.shape().slice(0, 2));
    scores.extend({q.shape()[2], k.shape()[2]});
    std::optional<Operand> mask;
    if (const Tensor* given = call.optional_input(3)) {
      scores = broadcast(scores, given->shape());
      mask.emplace(given->reshaped(broadcast(given->shape(), {1, 1, 1, 1})), Shape{0, 1, 2, 3});
    }
    require(scores[3] == v.shape()[2], "scores ", scores, " do not fit values ", v.shape());
    const Shape lead = broadcast(scores.slice(0, 2), v.shape().slice(0, 2));
    const auto sized = [&](int64_t rows, int64_t size) {
      return Shape{lead[0], lead[1], rows, size};
    };
    const int64_t queries = scores[2];
    const int64_t keys = scores[3];
    const int64_t head_size = q.shape()[3];
    const int64_t value_size = v.shape()[3];

    const Tensor& y =
        call.output(0, DType::kFloat, permuted(sized(queries, value_size), output_perm_));
    const Shape stored = y.shape().strides();
    Shape strides = stored;
    for (int axis = 0; axis < 4; ++axis) {
      strides[output_perm_[axis]] = stored[axis];
    }
    attend(call.run, {.batch = lead[0],
                      .heads = lead[1],
                      .kv_heads = lead[1],
                      .queries = queries,
                      .keys = keys,
                      .head_size = head_size,
                      .value_size = value_size,
                      .q = q.view(call.run, sized(queries, head_size)),
                      .k = k.view(call.run, sized(keys, head_size)),
                      .v = v.view(call.run, sized(keys, value_size)),
                      .output = {y.data<float>(), strides[0], strides[1], strides[2]},
                      .scale = scale_,
                      .mask = mask ? mask->view(call.run, sized(queries, keys)) : Heads{},
                      .zero_nans = zero_nans_,
                      .precision = precision_});
  }

 private:
  float scale_;
  bool zero_nans_;
  Shape query_perm_, key_perm_, value_perm_, output_perm_;
  Precision precision_;
};

EPKIT_KERNEL(Attend, "Attend");

}  // namespace
}  // namespace epkit
