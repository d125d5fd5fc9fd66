#include "cli/pipe.h"

#include <fcntl.h>
#include <termios.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>

#include "absl/strings/match.h"

#include "base/status.h"

namespace stayline::cli {
namespace {

constexpr size_t kLongestLine = size_t{64} << 10;  // Also what a pipe holds.

}  // namespace

absl::StatusOr<Pipe> Pipe::Open() {
  std::array<int, 2> ends = {};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return ErrnoError("cannot make a pipe", errno);
  fcntl(ends[0], F_SETFL, O_NONBLOCK);
  return Pipe{.reader = Fd(ends[0]), .writer = Fd(ends[1])};
}

absl::StatusOr<Pipe> Pipe::OpenTerminal(const winsize& size) {
  constexpr int kFlags = O_RDWR | O_NOCTTY | O_CLOEXEC;
  Pipe ends = {.reader = Fd(posix_openpt(kFlags | O_NONBLOCK))};
  if (ends.reader.valid() && unlockpt(ends.reader.get()) == 0) {
    ends.writer = Fd(ioctl(ends.reader.get(), TIOCGPTPEER, kFlags));
  }
  if (!ends.writer.valid()) {
    return WithSuffix(ErrnoError("cannot make a pseudo-terminal", errno),
                      "; to do without, run with </dev/null");
  }
  termios modes = {};
  tcgetattr(ends.writer.get(), &modes);
  modes.c_oflag &= ~OPOST;
  tcsetattr(ends.writer.get(), TCSANOW, &modes);
  ioctl(ends.reader.get(), TIOCSWINSZ, &size);
  return ends;
}

bool LineReader::Read() {
  if (fd_ < 0) return false;
  std::array<char, kLongestLine> bytes;
  const ssize_t size = read(fd_, bytes.data(), bytes.size());
  if (size == 0) fd_ = -1;
  if (size <= 0) return false;
  partial_.append(bytes.data(), size);

  absl::string_view rest = partial_;
  for (size_t end = 0; (end = rest.find_first_of("\r\n")) != absl::string_view::npos;) {
    const size_t length = end + (absl::StartsWith(rest.substr(end), "\r\n") ? 2 : 1);
    handler_(rest.substr(0, length));
    rest.remove_prefix(length);
  }
  partial_.erase(0, partial_.size() - rest.size());
  if (partial_.size() >= kLongestLine) handler_(std::exchange(partial_, "") + "\n");
  return size == std::ssize(bytes);
}

void LineReader::Finish() {
  Read();
  if (!partial_.empty()) handler_(std::exchange(partial_, "") + "\n");
}

}  // namespace stayline::cli
