// XIR's attributes, whose C++ types are strict, as Python values and back.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <any>
#include <map>
#include <memory>
#include <string>
#include <vector>
#include <xir/attrs/attrs.hpp>

namespace epkit::vitisai {

namespace py = pybind11;

using Bytes = std::vector<char>;
template <typename T>
using ByName = std::map<std::string, T>;

inline Bytes to_bytes(py::handle value) {
  const auto view = value.cast<std::string_view>();
  return {view.begin(), view.end()};
}

inline std::any to_map(const py::dict& items) {
  if (items.empty() || py::isinstance<py::str>(items.begin()->second)) {
    return items.cast<ByName<std::string>>();
  }
  if (py::isinstance<py::int_>(items.begin()->second)) return items.cast<ByName<int>>();
  ByName<Bytes> blocks;
  for (const auto& [name, block] : items) {
    blocks[name.cast<std::string>()] = to_bytes(block);
  }
  return blocks;
}

inline std::any to_attribute(const std::string& name, py::handle value) {
  if (name == "dpu_fingerprint" || name == "workload") return value.cast<std::uint64_t>();
  if (py::isinstance<py::bool_>(value)) return value.cast<bool>();
  if (py::isinstance<py::int_>(value)) return value.cast<int>();
  if (py::isinstance<py::float_>(value)) return value.cast<float>();
  if (py::isinstance<py::bytes>(value)) return to_bytes(value);
  if (py::isinstance<py::str>(value)) return value.cast<std::string>();
  if (py::isinstance<py::dict>(value)) return to_map(value.cast<py::dict>());
  return value.cast<std::vector<int>>();
}

inline std::unique_ptr<xir::Attrs> to_attributes(const py::dict& values) {
  auto attributes = xir::Attrs::create();
  for (const auto& [key, value] : values) {
    const auto name = key.cast<std::string>();
    attributes->set_attr(name, to_attribute(name, value));
  }
  return attributes;
}

// None stands for a value of any type but those listed.
template <typename T, typename... Others>
py::object from_one_of(const std::any& value) {
  if (const auto* held = std::any_cast<T>(&value)) return py::cast(*held);
  if constexpr (sizeof...(Others) > 0) {
    return from_one_of<Others...>(value);
  } else {
    return py::none();
  }
}

inline py::dict from_attributes(const std::unique_ptr<xir::Attrs>& attributes) {
  py::dict values;
  if (!attributes) return values;
  for (const auto& name : attributes->get_keys()) {
    const std::any& value = attributes->get_attr(name);
    const auto* bytes = std::any_cast<Bytes>(&value);
    values[name.c_str()] =
        bytes ? py::bytes(bytes->data(), bytes->size())
              : from_one_of<bool, int, std::uint64_t, float, std::string, std::vector<int>>(value);
  }
  return values;
}

}  // namespace epkit::vitisai
