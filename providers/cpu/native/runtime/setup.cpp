#include "runtime/setup.h"

namespace epkit {

Setup::Setup(std::string kernel, std::vector<std::pair<std::string, Attribute>> attributes,
             std::vector<const Tensor*> constants, int output_count)
    : kernel_(std::move(kernel)),
      attributes_(std::move(attributes)),
      constants_(std::move(constants)),
      consumed_(constants_.size()),
      output_count_(output_count) {}

Setup::~Setup() = default;

const Attribute* Setup::find(std::string_view name) const {
  for (const auto& [key, attribute] : attributes_) {
    if (key == name) {
      return &attribute;
    }
  }
  return nullptr;
}

template <class T>
const T& Setup::get(std::string_view name) const {
  const Attribute* attribute = find(name);
  require(attribute != nullptr, "the attribute '", name, "' is missing");
  const T* value = std::get_if<T>(attribute);
  require(value != nullptr, "the attribute '", name, "' has the wrong type");
  return *value;
}

// An empty list has no element type of its own, and arrives as a list of integers.
template <class T>
std::vector<T> Setup::list(std::string_view name) const {
  const Attribute* attribute = find(name);
  const auto* integers = std::get_if<std::vector<int64_t>>(attribute);
  if (!attribute || (integers && integers->empty())) {
    return {};
  }
  return get<std::vector<T>>(name);
}

int64_t Setup::integer(std::string_view name, std::optional<int64_t> fallback) const {
  return fallback && !has(name) ? *fallback : get<int64_t>(name);
}

double Setup::real(std::string_view name, std::optional<double> fallback) const {
  if (const auto* whole = std::get_if<int64_t>(find(name))) {
    return static_cast<double>(*whole);
  }
  return fallback && !has(name) ? *fallback : get<double>(name);
}

bool Setup::flag(std::string_view name, bool fallback) const {
  return integer(name, fallback) != 0;
}

std::string Setup::text(std::string_view name, const char* fallback) const {
  return fallback && !has(name) ? fallback : get<std::string>(name);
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
  const std::string chosen = text(name, *names.begin());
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
