// Steps that pass their input on if it is as an operator demands. A lowering adds them where the
// kernels that it is made of would accept more, as by broadcasting.
#include "runtime/kernel.h"

namespace epkit {
namespace {

class Check : public Kernel {
 public:
  explicit Check(const Setup& setup) : label_(setup.text("label")) {}

  void run(Call& call) const final {
    const Tensor& x = call.input(0);
    check(x);
    call.set_output(0, x);
  }

  bool is_view() const final { return true; }

 protected:
  std::string label_;

 private:
  virtual void check(const Tensor& x) const = 0;
};

class CheckShape final : public Check {
 public:
  explicit CheckShape(const Setup& setup)
      : Check(setup), sizes_(setup.integers("sizes")), any_leading_(setup.flag("any_leading")) {}

 private:
  static constexpr int64_t kAnySize = -1;

  void check(const Tensor& x) const override {
    const int64_t leading = x.rank() - std::ssize(sizes_);
    const auto fits = [](int64_t wanted, int64_t size) {
      return wanted == kAnySize || wanted == size;
    };
    const bool rank_fits = any_leading_ ? leading >= 0 : leading == 0;
    if (!rank_fits ||
        !std::equal(sizes_.begin(), sizes_.end(), x.shape().begin() + leading, fits)) {
      fail(label_, " must have the shape ", pattern(), ", not ", x.shape());
    }
  }

  std::string pattern() const {
    std::string text = any_leading_ ? "..." : "";
    for (const int64_t size : sizes_) {
      text += text.empty() ? "" : ", ";
      text += size == kAnySize ? "?" : message(size);
    }
    return message("[", text, "]");
  }

  std::vector<int64_t> sizes_;
  bool any_leading_;
};

class CheckNotNegative final : public Check {
 public:
  using Check::Check;

 private:
  void check(const Tensor& x) const override {
    for (const int64_t number : x.to_integers()) {
      require(number >= 0, label_, " cannot be negative, but one is ", number);
    }
  }
};

EPKIT_KERNEL(CheckShape, "CheckShape");
EPKIT_KERNEL(CheckNotNegative, "CheckNotNegative");

}  // namespace
}  // namespace epkit
