// How the launcher writes without waiting. A pager that is paused, or a connection or a disk that
// has stalled, must hold up neither the replicas nor the lighthouse.

#ifndef STAYLINE_CLI_LINE_QUEUE_H_
#define STAYLINE_CLI_LINE_QUEUE_H_

#include <sys/types.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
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

  static constexpr size_t kUsualCapacity = size_t{16} << 20;
  // In place of a descriptor, for the text of SetFooter.
  static constexpr int kFooter = -1;

  // `where` ends the sentence that stands for lines which were dropped. Without it there is none.
  LineQueue(size_t capacity, std::optional<std::string> where, Sink sink);
  // Abandons the thread if that is still blocked.
  ~LineQueue();

  void Push(int fd, std::string text);
  // The sink gets the newest footer each time that it has caught up with the lines.
  void SetFooter(std::string text);
  // Waits for the queue to empty, unless it does not move for `patience`. Returns whether the sink
  // has had every line.
  bool Flush(absl::Duration patience);

 private:
  struct State;

  const std::shared_ptr<State> state_;
  std::thread thread_;
};

// Waits for room if it must. What nobody can read any more is dropped.
void WriteAll(int fd, absl::string_view text);

// A sink that appends to a file. Past `longest` bytes that is renamed to Older(path), and begun
// again.
LineQueue::Sink AppendTo(const std::filesystem::path& path, off_t longest);
std::filesystem::path Older(const std::filesystem::path& path);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_LINE_QUEUE_H_
