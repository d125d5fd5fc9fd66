// Pipes, and the lines that come out of them.

#ifndef STAYLINE_CLI_PIPE_H_
#define STAYLINE_CLI_PIPE_H_

#include <sys/ioctl.h>

#include <functional>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

#include "base/fd.h"

namespace stayline::cli {

struct Pipe {
  Fd reader;  // Does not block.
  Fd writer;

  static absl::StatusOr<Pipe> Open();
  // A pseudo-terminal, which leaves the bytes as they are.
  static absl::StatusOr<Pipe> OpenTerminal(const winsize& size);
};

// Cuts what comes out of a descriptor into lines.
class LineReader {
 public:
  // Gets each line with its ending, which is "\n", "\r\n" or, from a progress bar, "\r". A line of
  // more than 64 KiB comes in pieces.
  using Handler = std::function<void(absl::string_view line)>;

  LineReader(int fd, Handler handler) : fd_(fd), handler_(std::move(handler)) {}

  // For poll. Negative once the writers are gone.
  int fd() const { return fd_; }

  // Reads some of what is there now, and returns whether there may be more.
  bool Read();
  // Also hands over a last line that has no ending.
  void Finish();

 private:
  int fd_;
  Handler handler_;
  std::string partial_;
};

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_PIPE_H_
