#include "cli/process_output.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

#include "base/clock.h"

namespace stayline::cli {
namespace {

constexpr size_t kReadBytes = size_t{64} << 10;
// A terminal gives 4 KiB at a time. A descendant of the process may write on for ever.
constexpr int kMostLastReads = 32;
// tqdm is back from a nested bar within microseconds.
constexpr absl::Duration kTimeToReturn = absl::Milliseconds(300);
constexpr absl::Duration kTimeToEndTraceback = absl::Seconds(1);

}  // namespace

ProcessOutput::ProcessOutput(std::string label, const Child& child, Console& console,
                             ShownOutput& shown)
    : label_(std::move(label)),
      has_input_(child.streams() != Streams::kPipes),
      console_(console),
      shown_(shown),
      tracebacks_(shown.tracebacks),
      out_(Open(child.out_fd(), STDOUT_FILENO, child.streams() == Streams::kTerminal)),
      err_(Open(child.err_fd(), STDERR_FILENO, true)) {}

ProcessOutput::Stream ProcessOutput::Open(int from, int to, bool has_errors) {
  Stream* const stream = to == STDOUT_FILENO ? &out_ : &err_;
  const auto on_line = [this, stream](absl::string_view line) { OnLine(*stream, line); };
  const auto on_last_bar = [this, stream](absl::string_view bar) {
    if (shown_.bars.IsNew(GistOfBar(bar), label_)) Show(*stream, std::string(bar));
  };
  return {from, to, has_errors, has_input_ && isatty(to) != 0,
          ProgressParser({on_line, on_last_bar})};
}

absl::Time ProcessOutput::Watch(std::vector<pollfd>& fds) const {
  for (const int fd : {out_.from, err_.from}) fds.push_back({fd, POLLIN});
  return std::min({out_.release_at, err_.release_at, traceback_ends_at_});
}

void ProcessOutput::OnPolled(std::span<const pollfd>& polled) {
  // Standard error first, for a program closes its bar and then prints its result. A prompt comes
  // after what was printed, though.
  const bool errors_first = !has_input_;
  if (errors_first && polled[1].revents != 0) Read(err_);
  if (polled[0].revents != 0) Read(out_);
  if (!errors_first && polled[1].revents != 0) Read(err_);
  polled = polled.subspan(2);

  const absl::Time now = SteadyNow();
  for (Stream* stream : {&out_, &err_}) {
    if (now >= stream->release_at) Release(*stream);
  }
  if (now < traceback_ends_at_) return;
  // What looked like the start of a traceback has had no end.
  traceback_ends_at_ = absl::InfiniteFuture();
  ShowLines(errors(), tracebacks_.Finish());
}

void ProcessOutput::Finish() {
  for (Stream* stream : {&out_, &err_}) {
    for (int i = 0; i < kMostLastReads && Read(*stream); ++i) {
    }
    stream->parser.Finish();
  }
  ShowLines(errors(), tracebacks_.Finish());
}

std::vector<std::string> ProcessOutput::Bars(bool also_passed_through) const {
  std::vector<std::string> bars;
  for (const Stream* stream : {&out_, &err_}) {
    if (stream->passed_through && !also_passed_through) continue;
    std::ranges::move(stream->parser.Bars(), std::back_inserter(bars));
  }
  return bars;
}

bool ProcessOutput::Read(Stream& stream) {
  if (stream.from < 0) return false;
  std::array<char, kReadBytes> buffer;
  const ssize_t size = read(stream.from, buffer.data(), buffer.size());
  // A terminal ends with EIO.
  if (size == 0 || (size < 0 && errno == EIO)) stream.from = -1;
  if (size <= 0) return false;
  const absl::string_view bytes(buffer.data(), size);
  if (stream.passed_through) console_.PassThrough(stream.to, std::string(bytes));
  stream.parser.Feed(bytes);
  const absl::Time now = SteadyNow();
  // Only tqdm's way back up starts the wait anew, or a finished bar would wait for the next to end.
  if (!stream.parser.holds_rows() || absl::StrContains(bytes, "\033[A")) {
    stream.release_at = absl::InfiniteFuture();
  }
  if (stream.parser.holds_rows() || has_input_)
    stream.release_at = std::min(stream.release_at, now + kTimeToReturn);
  return true;
}

void ProcessOutput::Release(Stream& stream) {
  stream.release_at = absl::InfiniteFuture();
  stream.parser.ReleaseRows();
  if (!has_input_ || stream.passed_through) return;
  const std::string prompt = stream.parser.TakeUnfinished();
  if (prompt.empty()) return;
  const std::string text = absl::StrCat("[", label_, "] ", prompt);
  console_.Log(text + "\n");
  console_.PassThrough(stream.to, text);
}

void ProcessOutput::OnLine(Stream& stream, absl::string_view line) {
  if (!stream.has_errors) {
    err_.parser.ReleaseRows();
    return ShowLines(stream, {std::string(line)});
  }
  const absl::string_view words = absl::StripAsciiWhitespace(line);
  if (!words.empty()) last_words_ = std::string(words);
  traceback_ends_at_ = SteadyNow() + kTimeToEndTraceback;
  ShowLines(stream, tracebacks_.OnLine(line));
}

void ProcessOutput::Show(const Stream& stream, const std::string& text) const {
  stream.passed_through ? console_.Log(text) : console_.Print(stream.to, text);
}

void ProcessOutput::ShowLines(const Stream& stream, const std::vector<std::string>& lines) const {
  for (const std::string& line : lines) Show(stream, absl::StrCat("[", label_, "] ", line));
}

}  // namespace stayline::cli
