#include "kernels/primitives/strided_copy.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

class Transpose final : public Kernel {
 public:
  explicit Transpose(const Setup& setup) : perm_(setup.shape("perm")) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Shape shape = permuted(x.shape(), perm_);
    if (moves_elements(x.shape(), perm_)) {
      transpose(call.run, x, perm_, call.output(0, x.dtype(), shape));
    } else {
      call.set_output(0, x.reshaped(shape));
    }
  }

 private:
  Shape perm_;
};

EPKIT_KERNEL(Transpose, "Transpose");

}  // namespace
}  // namespace epkit
