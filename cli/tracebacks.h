// Finds Python's tracebacks in what a replica writes to standard error. A bug shows in every
// replica and in every restart, and is to be shown once.

#ifndef STAYLINE_CLI_TRACEBACKS_H_
#define STAYLINE_CLI_TRACEBACKS_H_

#include <cstdint>
#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/string_view.h"

namespace stayline::cli {

// Those that a run has shown lately.
class ShownTracebacks {
 public:
  // Returns false if these lines have been shown before.
  bool Add(const std::vector<std::string>& lines);

 private:
  std::deque<uint64_t> digests_;
};

// For one process.
class TracebackFilter {
 public:
  explicit TracebackFilter(ShownTracebacks& shown) : shown_(&shown) {}

  // Returns the lines to show now. Those of a traceback are held back until its last, which is all
  // that is shown of one that is known.
  std::vector<std::string> OnLine(absl::string_view line);
  std::vector<std::string> Finish() { return std::exchange(held_, {}); }

  // The last line of the last traceback, such as "NameError: name 'x' is not defined", if that was
  // among the last things written.
  std::string error() const;

 private:
  ShownTracebacks* shown_;
  std::vector<std::string> held_;
  size_t margin_ = 0;  // The length of what PyTorch puts before each line, as in "[rank0]: ".
  std::string error_;
  int64_t lines_since_ = 0;
};

// Whether `error`, as TracebackFilter gives it, is of a kind that may not come again.
bool MayPass(absl::string_view error);
// Whether it is of a kind that comes from the program's text, and not from its data.
bool IsTypo(absl::string_view error);
// Whether it is how pdb ends a program: on `quit`, or when it has no input.
bool IsDebuggerQuit(absl::string_view error);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_TRACEBACKS_H_
