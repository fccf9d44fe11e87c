#include "python/saving.h"

#include <link.h>

#include <cstring>
#include <span>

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

std::string build_id_in(const char* notes, size_t size, size_t alignment) {
  const auto padded = [&](size_t bytes) { return (bytes + alignment - 1) / alignment * alignment; };
  for (size_t at = 0; at + sizeof(ElfW(Nhdr)) <= size;) {
    const auto* note = reinterpret_cast<const ElfW(Nhdr)*>(notes + at);
    const char* name = notes + at + sizeof *note;
    at += padded(sizeof *note + note->n_namesz);
    if (note->n_type == NT_GNU_BUILD_ID && note->n_namesz == 4 && !std::memcmp(name, "GNU", 4)) {
      return std::string(notes + at, note->n_descsz);
    }
    at += padded(note->n_descsz);
  }
  return {};
}

int find_build_id(dl_phdr_info* library, size_t, void* result) {
  const std::span segments(library->dlpi_phdr, library->dlpi_phnum);
  const auto holds_this_code = [&](const ElfW(Phdr) & segment) {
    const uintptr_t start = library->dlpi_addr + segment.p_vaddr;
    const auto code = reinterpret_cast<uintptr_t>(&find_build_id);
    return segment.p_type == PT_LOAD && start <= code && code < start + segment.p_memsz;
  };
  if (std::ranges::none_of(segments, holds_this_code)) {
    return 0;
  }
  std::string& id = *static_cast<std::string*>(result);
  for (const ElfW(Phdr) & segment : segments) {
    if (segment.p_type == PT_NOTE && id.empty()) {
      const auto* notes = reinterpret_cast<const char*>(library->dlpi_addr + segment.p_vaddr);
      id = build_id_in(notes, segment.p_memsz, segment.p_align == 8 ? 8 : 4);
    }
  }
  return 1;
}

}  // namespace

std::unique_ptr<Kernel> create_kernel_with_tape(Setup& setup, py::handle packed,
                                                py::object& recorded) {
  return packed.is_none() ? create_recording(setup, recorded) : create_replaying(setup, packed);
}

std::string build_id() {
  std::string id;
  dl_iterate_phdr(find_build_id, &id);
  if (id.empty()) {
    throw std::logic_error("the module was linked without --build-id");
  }
  return id;
}

}  // namespace epkit
