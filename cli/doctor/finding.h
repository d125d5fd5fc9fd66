// What one of `stayline doctor`'s checks has found. Each check runs in a process of its own, and
// sends its findings to the command as lines of JSON; python_check.py writes the same lines.

#ifndef STAYLINE_CLI_DOCTOR_FINDING_H_
#define STAYLINE_CLI_DOCTOR_FINDING_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace stayline::cli::doctor {

struct Finding {
  enum class Level : uint8_t {
    kOk,
    kNote,     // Something is absent that a job can do without.
    kWarning,  // Some jobs would fail or suffer.
    kProblem,  // A job would fail, or would not do as it was told.
  };

  Level level = Level::kOk;
  std::string topic;
  std::string text;
  std::string fix;  // What to do about it, unless `text` says that.

  std::string ToLine() const;
  static std::optional<Finding> FromLine(absl::string_view line);
};

// A check's end of the pipe to the command.
class Findings {
 public:
  Findings(int fd, std::string topic) : fd_(fd), topic_(std::move(topic)) {}

  int fd() const { return fd_; }
  // The same pipe, for findings on another topic.
  Findings On(std::string topic) const { return {fd_, std::move(topic)}; }

  void Ok(absl::string_view text) const { Add(Finding::Level::kOk, text, ""); }
  void Note(absl::string_view text, absl::string_view fix = "") const {
    Add(Finding::Level::kNote, text, fix);
  }
  void Warning(absl::string_view text, absl::string_view fix) const {
    Add(Finding::Level::kWarning, text, fix);
  }
  void Problem(absl::string_view text, absl::string_view fix) const {
    Add(Finding::Level::kProblem, text, fix);
  }

 private:
  void Add(Finding::Level level, absl::string_view text, absl::string_view fix) const;

  int fd_;
  std::string topic_;
};

}  // namespace stayline::cli::doctor

#endif  // STAYLINE_CLI_DOCTOR_FINDING_H_
