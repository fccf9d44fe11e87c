// QNN's messages, kept until Python collects them.
//
// QNN logs from its own threads and under its own locks, where waiting for the GIL could deadlock.
#pragma once

#include <cstdarg>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace epkit_qnn {

// QNN's level, from 1 for errors to 5 for debugging, and the text.
using Message = std::pair<uint32_t, std::string>;

void receive_message(const char* format, uint32_t level, uint64_t time, va_list arguments);

// All that has arrived since the last call, and a warning if some of it was dropped.
std::vector<Message> take_messages();

}  // namespace epkit_qnn
