#include <numeric>

#include "kernels/primitives/strided_copy.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

void permute(Call& call, const Shape& perm) {
  const Tensor& x = call.input(0);
  const Shape shape = permuted(x.shape(), perm);
  if (moves_elements(x.shape(), perm)) {
    transpose(call.run, x, perm, call.output(0, x.dtype(), shape));
  } else {
    call.set_output(0, x.reshaped(shape));
  }
}

// The changes of layout, for tensors whose rank was not known at compile time.
template <int From, int To>
void move_axis(Call& call) {
  const int rank = call.input(0).rank();
  const int from = normalize_axis(From, rank);
  Shape perm = Shape::filled(rank, 0);
  std::iota(perm.begin(), perm.end(), 0);
  perm.erase(from);
  perm.insert(normalize_axis(To, rank), from);
  permute(call, perm);
}

constexpr auto channels_last = move_axis<1, -1>;
constexpr auto channels_first = move_axis<-1, 1>;

class Transpose final : public Kernel {
 public:
  explicit Transpose(const Setup& setup) : perm_(setup.shape("perm")) {}

  void run(Call& call) const override { permute(call, perm_); }

 private:
  Shape perm_;
};

EPKIT_KERNEL(Transpose, "Transpose");
EPKIT_FUNCTION(channels_last, "ChannelsLast");
EPKIT_FUNCTION(channels_first, "ChannelsFirst");

}  // namespace
}  // namespace epkit
