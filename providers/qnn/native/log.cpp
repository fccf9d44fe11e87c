#include "log.h"

#include <cstdio>
#include <mutex>

namespace epkit_qnn {
namespace {

constexpr size_t kMaxMessages = 20000;
constexpr size_t kMaxLength = 2048;
constexpr uint32_t kWarning = 2;

struct Inbox {
  std::mutex mutex;
  std::vector<Message> messages;
  size_t dropped = 0;
};

// Never destroyed, since QNN's own destructors log while the process exits.
Inbox& inbox() {
  static Inbox* const instance = new Inbox;
  return *instance;
}

}  // namespace

void receive_message(const char* format, uint32_t level, uint64_t, va_list arguments) {
  char text[kMaxLength];
  if (format == nullptr || std::vsnprintf(text, sizeof text, format, arguments) < 0) return;
  std::lock_guard lock(inbox().mutex);
  // Errors and warnings have a higher limit, so that verbose messages cannot crowd them out.
  if (inbox().messages.size() < (level <= kWarning ? 2 * kMaxMessages : kMaxMessages)) {
    inbox().messages.emplace_back(level, text);
  } else {
    ++inbox().dropped;
  }
}

std::vector<Message> take_messages() {
  std::lock_guard lock(inbox().mutex);
  std::vector<Message> messages = std::exchange(inbox().messages, {});
  if (size_t dropped = std::exchange(inbox().dropped, 0)) {
    messages.emplace_back(kWarning, std::to_string(dropped) + " more messages were dropped");
  }
  return messages;
}

}  // namespace epkit_qnn
