#include "runtime/setup.h"

#include <algorithm>
#include <stdexcept>

namespace epkit {

Setup::Setup(std::string kernel, std::vector<std::pair<std::string, Attribute>> attributes,
             std::vector<const Tensor*> constants, int output_count)
    : kernel_(std::move(kernel)),
      attributes_(std::move(attributes)),
      was_read_(attributes_.size()),
      constants_(std::move(constants)),
      consumed_(constants_.size()),
      output_count_(output_count) {}

Setup::~Setup() = default;

bool Setup::has(std::string_view name) const {
  return std::ranges::any_of(attributes_, [&](const auto& entry) { return entry.first == name; });
}

const Attribute& Setup::read(std::string_view name) const {
  for (size_t index = 0; index < attributes_.size(); ++index) {
    if (attributes_[index].first == name) {
      was_read_[index] = true;
      return attributes_[index].second;
    }
  }
  fail("the attribute '", name, "' is missing");
}

void Setup::check_all_read() const {
  for (size_t index = 0; index < attributes_.size(); ++index) {
    if (!was_read_[index]) {
      throw std::logic_error(message("the kernel ", kernel_, " does not read the attribute '",
                                     attributes_[index].first, "'"));
    }
  }
}

template <class T>
const T& Setup::get(std::string_view name) const {
  const T* value = std::get_if<T>(&read(name));
  require(value != nullptr, "the attribute '", name, "' has the wrong type");
  return *value;
}

// An empty list has no element type of its own, and arrives as a list of integers.
template <class T>
std::vector<T> Setup::list(std::string_view name) const {
  const auto* integers = std::get_if<std::vector<int64_t>>(&read(name));
  if (integers && integers->empty()) {
    return {};
  }
  return get<std::vector<T>>(name);
}

int64_t Setup::integer(std::string_view name) const {
  return get<int64_t>(name);
}

double Setup::real(std::string_view name) const {
  if (const auto* whole = std::get_if<int64_t>(&read(name))) {
    return static_cast<double>(*whole);
  }
  return get<double>(name);
}

std::string Setup::text(std::string_view name) const {
  return get<std::string>(name);
}

std::vector<int64_t> Setup::integers(std::string_view name) const {
  return list<int64_t>(name);
}

std::vector<double> Setup::reals(std::string_view name) const {
  return list<double>(name);
}

std::vector<std::string> Setup::texts(std::string_view name) const {
  return list<std::string>(name);
}

const Tensor& Setup::tensor(std::string_view name) const {
  return get<Tensor>(name);
}

std::shared_ptr<const Program> Setup::program(std::string_view name) const {
  return get<std::shared_ptr<const Program>>(name);
}

Opaque Setup::opaque(std::string_view name) const {
  return get<Opaque>(name);
}

int Setup::choice_index(std::string_view name, std::initializer_list<const char*> names) const {
  const std::string chosen = text(name);
  std::string known;
  int index = 0;
  for (const char* candidate : names) {
    if (chosen == candidate) {
      return index;
    }
    known += message(index++ ? ", " : "", candidate);
  }
  fail("the attribute '", name, "' is '", chosen, "', which is none of: ", known);
}

const Tensor* Setup::constant(int input) const {
  return input < input_count() ? constants_[input] : nullptr;
}

}  // namespace epkit
