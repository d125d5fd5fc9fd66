// The launcher's output. A pager that is paused or a connection that has stalled must hold up
// neither the replicas nor the lighthouse, so nobody who writes here ever waits.

#ifndef STAYLINE_CLI_CONSOLE_H_
#define STAYLINE_CLI_CONSOLE_H_

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace stayline::cli {

// Hands lines to a function that may block, on a thread of its own. When too many wait, the oldest
// give way to a line that counts them. Thread-safe.
class LineQueue {
 public:
  using Sink = std::function<void(int fd, absl::string_view text)>;

  // `where` ends the sentence that stands for lines which were dropped.
  LineQueue(size_t capacity, std::string where, Sink sink);
  // Abandons the thread if that is still blocked.
  ~LineQueue();

  void Push(int fd, std::string text);
  // Waits for the queue to empty, unless it does not move for `patience`. Returns whether the sink
  // has had every line.
  bool Flush(absl::Duration patience);

 private:
  struct State;

  const std::shared_ptr<State> state_;
  std::thread thread_;
};

// Sends all to standard output or standard error, and to a log. While one lives, it also gets the
// library's log lines.
class Console {
 public:
  explicit Console(const std::filesystem::path& log);
  ~Console();

  void Print(int fd, const std::string& text);
  // As LineQueue::Flush, for the two streams.
  bool Flush(absl::Duration patience);

  // A log that has grown too long is renamed to this, and begun again.
  static std::filesystem::path Older(const std::filesystem::path& log);

 private:
  LineQueue streams_;
  LineQueue log_;
};

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_CONSOLE_H_
