// The launcher's output: standard output and standard error, the footer on a terminal, and the log.
// Nobody who writes here ever waits. Thread-safe.

#ifndef STAYLINE_CLI_CONSOLE_H_
#define STAYLINE_CLI_CONSOLE_H_

#include <cstdint>
#include <filesystem>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "cli/line_queue.h"

#include "base/mutex.h"

namespace stayline::cli {

// Of the launcher's own lines. The log has them all.
enum class Importance : uint8_t {
  kDetail,   // The protocol's, for --verbose.
  kNews,     // What happens to the job.
  kWarning,  // What goes wrong. Even --quiet shows it.
  kNone,     // Above all lines.
};

// While one lives, it also gets the library's log lines, and all that is said.
class Console {
 public:
  Console(const std::filesystem::path& log, Importance least_shown);
  ~Console();

  bool shows(Importance importance) const { return importance >= least_shown_; }
  bool has_footer() const { return has_footer_; }

  // Whole lines, to the screen and the log.
  void Print(int fd, const std::string& lines);
  // Whole lines, only to the log.
  void Log(const std::string& lines);
  // Any bytes, only to the screen.
  void PassThrough(int fd, const std::string& bytes);
  // Rows that stay below all else, with newlines between them.
  void SetFooter(const std::string& rows);

  // Waits for all to be written, unless it does not move for `patience`.
  void Flush(absl::Duration patience);

 private:
  const Importance least_shown_;
  const bool has_footer_;
  LineQueue streams_;
  LineQueue log_;

  Mutex mutex_;
  std::string footer_ ABSL_GUARDED_BY(mutex_);
  int open_line_on_ ABSL_GUARDED_BY(mutex_) = -1;  // The stream whose last line is unfinished.
};

// One line of the launcher's own, whatever `sentence` holds.
void SayLine(Importance importance, const std::string& sentence);

template <typename... Pieces>
void Say(Importance importance, const Pieces&... pieces) {
  SayLine(importance, absl::StrCat(pieces...));
}

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_CONSOLE_H_
