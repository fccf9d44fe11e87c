#pragma once

#include <optional>

#include "kernels/convolution/filter.h"
#include "kernels/primitives/epilogue.h"

namespace epkit {

// Convolution of a channels-last input. With constant float weights, the result may get a `scale`
// per channel, a residual and an activation, and `winograd` may give a tile size for that method.
class Conv final : public Kernel {
 public:
  explicit Conv(Setup& setup);

  void run(Call& call) const override;

  // For kernels that run several convolutions as one. These need constant weights and bias.
  const Filter& filter() const { return *filter_; }
  const FilterShape& shape() const { return shape_.value(); }
  const float* bias() const { return bias_.empty() ? nullptr : bias_.data(); }
  const Epilogue& epilogue() const { return epilogue_; }
  Window window(const Shape& x) const { return window(x, shape()); }

 private:
  Window window(const Shape& x, const FilterShape& shape) const;

  WindowOptions options_;
  int64_t groups_;
  Epilogue epilogue_;
  Precision precision_;
  std::optional<FilterShape> shape_;
  std::unique_ptr<Filter> filter_;
  std::vector<float> bias_;
};

}  // namespace epkit
