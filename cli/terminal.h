// The user's terminal, as far as the launcher has one. The process that supervises is in a session
// of its own (detach.h), so it may read and write the terminal whichever job the shell has given
// that to, and has to ask whether it should.

#ifndef STAYLINE_CLI_TERMINAL_H_
#define STAYLINE_CLI_TERMINAL_H_

#include <sys/ioctl.h>
#include <termios.h>

#include <optional>

#include "cli/line_queue.h"

namespace stayline::cli {

// That of standard error's terminal, or 80 by 24.
winsize TerminalSize();
// Whether the process that the user has started is the terminal's foreground job.
bool InForeground();
// Whether standard error is a terminal that can move its cursor, and nothing else may be writing
// the launcher's standard output to that, as `tee` would.
bool CanKeepFooter();

// A sink that writes to standard output and standard error, and keeps the queue's footer below all
// other output. The footer is left out while the last line is unfinished, as a prompt is.
LineQueue::Sink ScreenWriter();

// The modes of standard input, such as its echo, which a program that is killed cannot put back.
class InputModes {
 public:
  InputModes();
  void Restore() const;

 private:
  std::optional<termios> modes_;
};

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_TERMINAL_H_
