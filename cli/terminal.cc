#include "cli/terminal.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

#include "base/environment.h"

namespace stayline::cli {
namespace {

constexpr absl::string_view kEraseDown = "\r\033[J";
constexpr absl::string_view kClipLines = "\033[?7l";
constexpr absl::string_view kWrapLines = "\033[?7h";

// The cursor rests at the footer's first character. So one erasure downwards removes it, however
// many rows a terminal that has become narrower has made of it.
class Screen {
 public:
  void operator()(int fd, absl::string_view text) {
    if (fd == LineQueue::kFooter) return Draw(text);
    if (is_terminal_.at(fd)) {
      Draw("");
      line_open_ = !absl::EndsWith(text, "\n");
    }
    WriteAll(fd, text);
  }

 private:
  void Draw(absl::string_view footer) {
    if (line_open_) return;
    std::string bytes(std::exchange(drawn_, !footer.empty()) ? kEraseDown : "");
    if (drawn_) {
      absl::StrAppend(&bytes, kClipLines, footer, kWrapLines, "\r");
      const auto rows_down = std::ranges::count(footer, '\n');
      if (rows_down > 0) absl::StrAppend(&bytes, "\033[", rows_down, "A");
    }
    WriteAll(STDERR_FILENO, bytes);
  }

  std::array<bool, 3> is_terminal_ = {false, isatty(STDOUT_FILENO) != 0,
                                      isatty(STDERR_FILENO) != 0};
  bool drawn_ = false;
  bool line_open_ = false;
};

}  // namespace

winsize TerminalSize() {
  winsize size = {};
  ioctl(STDERR_FILENO, TIOCGWINSZ, &size);
  return size.ws_col > 0 && size.ws_row > 0 ? size : winsize{.ws_row = 24, .ws_col = 80};
}

// tcgetpgrp answers only those in the terminal's session.
bool InForeground() {
  static const pid_t kStartedByUser = getppid();
  std::string stat;
  std::getline(std::ifstream(absl::StrCat("/proc/", kStartedByUser, "/stat")), stat, '\0');
  // After the name: state, parent, process group, session, terminal, foreground group.
  const std::vector<std::string> fields =
      absl::StrSplit(stat.substr(stat.rfind(')') + 1), ' ', absl::SkipEmpty());
  return fields.size() > 5 && fields[2] == fields[5];
}

bool CanKeepFooter() {
  struct stat out = {};
  fstat(STDOUT_FILENO, &out);
  return isatty(STDERR_FILENO) != 0 && Setting("", "TERM", "dumb") != "dumb" &&
         !S_ISFIFO(out.st_mode) && !S_ISSOCK(out.st_mode);
}

LineQueue::Sink ScreenWriter() { return Screen(); }

InputModes::InputModes() {
  // In the background they would be those of the shell's prompt.
  if (!InForeground() || tcgetattr(STDIN_FILENO, &modes_.emplace()) != 0) modes_.reset();
}

void InputModes::Restore() const {
  if (modes_.has_value() && InForeground()) tcsetattr(STDIN_FILENO, TCSANOW, &*modes_);
}

}  // namespace stayline::cli
