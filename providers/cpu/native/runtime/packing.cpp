#include "runtime/packing.h"

#include <stdexcept>

namespace epkit::packing {
namespace {

thread_local Tape* current_tape = nullptr;

}  // namespace

Tape::Tape() {
  current_tape = this;
}

Tape::Tape(std::vector<Bytes> items) : replaying_(true), items_(std::move(items)) {
  current_tape = this;
}

Tape::~Tape() {
  current_tape = nullptr;
}

Tape* Tape::current() {
  return current_tape;
}

bool Tape::replaces(const void* constant) const {
  return std::ranges::find(replaced_, constant) != replaced_.end();
}

const Bytes& Tape::take() {
  if (position_ == items_.size()) {
    throw std::logic_error("a kernel packs more than was saved for it");
  }
  return items_[position_++];
}

Bytes allocate(int64_t size) {
  return {std::shared_ptr<void>(heap_allocate(size), std::free), size};
}

}  // namespace epkit::packing
