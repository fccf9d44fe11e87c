#pragma once

#include <glog/logging.h>

#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace epkit::vitisai {

// Keeps glog's messages until Python fetches them, since glog calls with its own lock held.
class Messages : public google::LogSink {
 public:
  using Message = std::pair<int, std::string>;

  static Messages& instance() {
    static auto* messages = new Messages;  // Libraries may still log while the process exits.
    return *messages;
  }

  std::vector<Message> take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(pending_, {});
  }

  using google::LogSink::send;
  void send(google::LogSeverity severity, const char*, const char*, int,
            const google::LogMessageTime&, const char* text, std::size_t length) override {
    const std::lock_guard lock(mutex_);
    if (pending_.size() < kMostPending) pending_.emplace_back(severity, std::string(text, length));
  }

 private:
  static constexpr std::size_t kMostPending = 10000;

  Messages() {
    if (!google::IsGoogleLoggingInitialized()) {  // Else the application has made its own choices.
      google::InitGoogleLogging("epkit");
      FLAGS_stderrthreshold = google::GLOG_FATAL;
      for (int severity = 0; severity < google::NUM_SEVERITIES; ++severity) {
        google::SetLogDestination(severity, "");
      }
    }
    google::AddLogSink(this);
  }

  std::mutex mutex_;
  std::vector<Message> pending_;
};

}  // namespace epkit::vitisai
