// The windows along one axis, with the elements of each on a new last axis.
#include "kernels/primitives/strided_copy.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

class UnfoldTensor final : public Kernel {
 public:
  explicit UnfoldTensor(const Setup& setup)
      : axis_(setup.integer("dim")), size_(setup.integer("size")), step_(setup.integer("step")) {
    require(size_ > 0 && step_ > 0, "the size and the step must be positive");
  }

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const int axis = normalize_axis(axis_, x.rank());
    const int64_t length = x.dim(axis);
    require(size_ <= length, "a window of ", size_, " does not fit an axis of ", length);
    Shape shape = x.shape(), strides = x.shape().strides();
    shape[axis] = (length - size_) / step_ + 1;
    shape.push_back(size_);
    strides.push_back(strides[axis]);
    strides[axis] *= std::min(step_, length);
    const Tensor& y = call.output(0, x.dtype(), shape);
    if (!y.empty()) {
      strided_copy(call.run, shape, {x, strides}, {y, shape.strides()});
    }
  }

 private:
  int64_t axis_, size_, step_;
};

EPKIT_KERNEL(UnfoldTensor, "UnfoldTensor");

}  // namespace
}  // namespace epkit
