#include "python/saving.h"

#include "platform/libraries.h"
#include "runtime/packing.h"

namespace epkit {
namespace {

py::array to_array(const packing::Bytes& bytes) {
  using Owner = std::shared_ptr<void>;
  const py::capsule owner(new Owner(bytes.data), [](void* p) { delete static_cast<Owner*>(p); });
  return py::array_t<uint8_t>(bytes.size, static_cast<const uint8_t*>(bytes.data.get()), owner);
}

packing::Bytes to_bytes(py::handle object) {
  const auto array = object.cast<py::array>();
  void* const data = const_cast<void*>(array.data());
  if (array.nbytes() > 0 && reinterpret_cast<uintptr_t>(data) % kAlignment != 0) {
    throw std::logic_error("saved weights are not aligned");
  }
  return {std::shared_ptr<void>(hold(array), data), array.nbytes()};
}

std::unique_ptr<Kernel> create_recording(Setup& setup, py::object& recorded) {
  packing::Tape tape;
  std::unique_ptr<Kernel> kernel = create_kernel(setup);
  if (tape.items().empty()) {
    return kernel;
  }
  py::list arrays, replaced;
  for (const packing::Bytes& item : tape.items()) {
    arrays.append(to_array(item));
  }
  const auto is_replaced = [&](int input) {
    const Tensor* constant = setup.constant(input);
    if (!constant || !setup.consumed(input) || !tape.replaces(constant->raw())) {
      return false;
    }
    // Inputs are identified by address, so two that share memory must both be saved.
    for (int other = 0; other < setup.input_count(); ++other) {
      const Tensor* twin = setup.constant(other);
      if (other != input && twin && twin->raw() == constant->raw()) {
        return false;
      }
    }
    return true;
  };
  for (int input = 0; input < setup.input_count(); ++input) {
    if (is_replaced(input)) {
      replaced.append(input);
    }
  }
  recorded = py::make_tuple(arrays, replaced);
  return kernel;
}

std::unique_ptr<Kernel> create_replaying(Setup& setup, py::handle packed) {
  std::vector<packing::Bytes> items;
  for (py::handle array : packed) {
    items.push_back(to_bytes(array));
  }
  packing::Tape tape(std::move(items));
  std::unique_ptr<Kernel> kernel = create_kernel(setup);
  if (!tape.at_end()) {
    throw std::logic_error("a kernel packs less than was saved for it");
  }
  return kernel;
}

}  // namespace

std::unique_ptr<Kernel> create_kernel_with_tape(Setup& setup, py::handle packed,
                                                py::object& recorded) {
  return packed.is_none() ? create_recording(setup, recorded) : create_replaying(setup, packed);
}

std::string build_id() {
  std::string id = platform::own_build_id();
  if (id.empty()) {
    throw std::logic_error("the module was linked without --build-id");
  }
  return id;
}

}  // namespace epkit
