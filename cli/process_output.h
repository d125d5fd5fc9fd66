// The way from one process's standard output and standard error to the console. Lines get the
// replica's name before them, a traceback or a finished bar that another replica has shown is left
// out, and bars that are still moving are kept for the live view.
//
// What a process that has the user's input writes to the terminal is passed through byte for byte
// instead. It is read in the same way all the same, for the log and for the exception that may end
// it. What it writes to a pipe or a file is lines as ever, but a prompt does not wait for its end.

#ifndef STAYLINE_CLI_PROCESS_OUTPUT_H_
#define STAYLINE_CLI_PROCESS_OUTPUT_H_

#include <poll.h>

#include <span>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "cli/child.h"
#include "cli/console.h"
#include "cli/progress_parser.h"
#include "cli/repeats.h"
#include "cli/tracebacks.h"

namespace stayline::cli {

// What the processes of a run have shown lately.
struct ShownOutput {
  ShownTracebacks tracebacks;
  Repeats bars;
};

class ProcessOutput {
 public:
  // The arguments outlive it.
  ProcessOutput(std::string label, const Child& child, Console& console, ShownOutput& shown);
  ProcessOutput(const ProcessOutput&) = delete;
  ProcessOutput& operator=(const ProcessOutput&) = delete;

  // As those of ReplicaProcess.
  absl::Time Watch(std::vector<pollfd>& fds) const;
  void OnPolled(std::span<const pollfd>& polled);
  // Reads and shows the rest, once the process has ended.
  void Finish();

  const std::string& label() const { return label_; }
  // As ProgressParser::Bars.
  std::vector<std::string> Bars(bool also_passed_through) const;
  // As TracebackFilter::error.
  std::string exception() const { return tracebacks_.error(); }
  // The last line on standard error.
  const std::string& last_words() const { return last_words_; }

 private:
  struct Stream {
    int from;  // Negative once it has ended.
    int to;
    bool has_errors;
    bool passed_through;
    ProgressParser parser;
    absl::Time release_at = absl::InfiniteFuture();  // Of what the parser holds.
  };

  Stream Open(int from, int to, bool has_errors);
  // Returns whether there was anything.
  bool Read(Stream& stream);
  void Release(Stream& stream);
  void OnLine(Stream& stream, absl::string_view line);
  void Show(const Stream& stream, const std::string& text) const;
  void ShowLines(const Stream& stream, const std::vector<std::string>& lines) const;
  const Stream& errors() const { return out_.has_errors ? out_ : err_; }

  const std::string label_;
  const bool has_input_;
  Console& console_;
  ShownOutput& shown_;
  TracebackFilter tracebacks_;
  Stream out_;
  Stream err_;
  std::string last_words_;
  absl::Time traceback_ends_at_ = absl::InfiniteFuture();
};

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_PROCESS_OUTPUT_H_
