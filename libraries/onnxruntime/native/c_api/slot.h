// Filling a slot of a table with a function that takes references and throws.
//
//   SERVE(GetDimensionsCount) = [](const OrtTensorTypeAndShapeInfo& info, size_t& out) { ... };
//
// Where the slot has a pointer and the lambda a reference or a view of text, null is an
// error. Any exception becomes a status, or is dropped if the slot returns none.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "abi/ort_api.h"
#include "loader/failure.h"

struct OrtStatus {
  OrtErrorCode code;
  std::string message;
};

namespace epkit::c_api {

using Path = std::basic_string_view<OrtChar>;

// Marks the status that stands for any other when there is no memory, and is never freed.
inline constexpr auto kNoMemoryForStatus = static_cast<OrtErrorCode>(-1);

[[gnu::noinline]] inline OrtStatus* make_status(OrtErrorCode code, const char* message) noexcept {
  try {
    return new OrtStatus{code, message ? message : ""};
  } catch (const std::bad_alloc&) {
    static OrtStatus last_resort{kNoMemoryForStatus, ""};
    return &last_resort;
  }
}

inline void release_status(OrtStatus* status) noexcept {
  if (status && status->code != kNoMemoryForStatus) {
    delete status;
  }
}

[[noreturn]] inline void invalid(const std::string& message) {
  throw Failure(ORT_INVALID_ARGUMENT, message);
}

[[noreturn]] inline void unsupported(const std::string& message) {
  throw Failure(ORT_NOT_IMPLEMENTED, message);
}

// An array that the caller passes. It may be null only if it is empty.
template <class Item>
std::span<Item> items(Item* first, size_t count, const char* what) {
  if (!first && count) {
    invalid(std::string(what) + " is null");
  }
  return {first, count};
}

// Likewise an array of pointers, none of which may be null.
template <class Pointer>
std::span<Pointer> pointers(Pointer* first, size_t count, const char* what) {
  const auto all = items(first, count, what);
  if (std::ranges::find(all, nullptr) != all.end()) {
    invalid(std::string(what) + " holds a null pointer");
  }
  return all;
}

inline void check_index(size_t index, size_t count) {
  if (index >= count) {
    invalid("the index " + std::to_string(static_cast<ptrdiff_t>(index)) +
            " is out of range, as there are " + std::to_string(count));
  }
}

namespace detail {

template <size_t length>
struct Name {
  constexpr Name(const char (&given)[length]) { std::copy_n(given, length, text); }
  char text[length];
};

[[noreturn, gnu::noinline]] inline void null_argument(const char* slot, size_t position) {
  invalid("argument " + std::to_string(position + 1) + " of " + slot + " is null");
}

template <class Wanted, class Given>
Wanted checked(Given given, const char* slot, size_t position) {
  if constexpr (std::is_reference_v<Wanted> || std::is_same_v<Wanted, std::string_view> ||
                std::is_same_v<Wanted, Path>) {
    if (!given) {
      null_argument(slot, position);
    }
  }
  if constexpr (std::is_reference_v<Wanted>) {
    return *given;
  } else {
    return given;
  }
}

template <class Scope, class Body, class Result, class... Wanted, size_t... positions,
          class... Given>
Result invoke(Result (Body::*)(Wanted...) const, std::index_sequence<positions...>,
              [[maybe_unused]] const char* slot, Given... given) {
  [[maybe_unused]] const Scope scope;
  return Body{}(checked<Wanted>(given, slot, positions)...);
}

template <Name name, class Scope, class Body, class Result, class... Given>
Result serve(Given... given) {
  const auto body = [&] {
    return invoke<Scope>(&Body::operator(), std::index_sequence_for<Given...>{}, name.text,
                         given...);
  };
  if constexpr (std::is_same_v<Result, OrtStatus*>) {
    return as_status(make_status, body);
  } else {
    try {
      return body();
    } catch (const std::exception&) {
      return Result();
    }
  }
}

struct NoScope {};

// A `Scope` lives for as long as each call does.
template <Name name, class Scope, class Function>
struct Slot {
  template <class Body>
  void operator=(Body) && {
    function = serve<name, Scope, Body>;
  }

  Function& function;
};

}  // namespace detail

#define SERVE_WITHIN(Scope, name)                                  \
  ::epkit::c_api::detail::Slot<#name, Scope, decltype(api.name)> { \
    api.name                                                       \
  }
#define SERVE(name) SERVE_WITHIN(::epkit::c_api::detail::NoScope, name)

// For a slot that releases an object, which may be null.
template <class Object>
void destroy(Object* object) {
  delete object;
}

// For a slot whose setting changes nothing in epkit, not even a result's last bit.
template <class Object, class... Rest>
OrtStatus* ignore(Object* object, Rest...) {
  return object ? nullptr : make_status(ORT_INVALID_ARGUMENT, "the first argument is null");
}

}  // namespace epkit::c_api
