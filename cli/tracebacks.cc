#include "cli/tracebacks.h"

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "cli/progress_parser.h"

#include "base/hash.h"

namespace stayline::cli {
namespace {

constexpr size_t kMostLines = 2000;
constexpr size_t kMostRemembered = 64;
// A process goes on writing for a while after the error that ends it.
constexpr int64_t kMostLinesAfterError = 100;

constexpr absl::string_view kHeader = "Traceback (most recent call last):";
// A SyntaxError in the script itself has no header.
constexpr absl::string_view kFrame = "  File \"";

}  // namespace

bool ShownTracebacks::Add(const std::vector<std::string>& lines) {
  uint64_t digest = 0;
  for (const std::string& line : lines) digest = Hash(BytesOf(line), digest);
  if (std::ranges::count(digests_, digest) > 0) return false;
  digests_.push_back(digest);
  if (digests_.size() > kMostRemembered) digests_.pop_front();
  return true;
}

std::vector<std::string> TracebackFilter::OnLine(absl::string_view line) {
  if (held_.empty()) {
    const size_t header = line.find(kHeader);
    ++lines_since_;
    if (header == absl::string_view::npos && !absl::StartsWith(WithoutControls(line), kFrame)) {
      return {std::string(line)};
    }
    margin_ = header != absl::string_view::npos && absl::StartsWith(line, "[rank") ? header : 0;
    held_.emplace_back(line);
    return {};
  }
  held_.emplace_back(line);
  const absl::string_view text = line.substr(std::min(margin_, line.size()));
  if (absl::StartsWith(text, " "))
    return held_.size() < kMostLines ? std::vector<std::string>() : Finish();

  // On a terminal, Python 3.13 and later colour it.
  const std::string error = WithoutControls(text);
  const std::string type = error.substr(0, error.find(':'));
  // These were the stacks of threads, say, and no exception's.
  if (type.empty() || absl::StrContains(type, ' ')) return Finish();
  error_ = error;
  lines_since_ = 0;
  std::vector<std::string> lines = Finish();
  std::vector<std::string> bare;
  for (const std::string& own : lines) bare.push_back(own.substr(std::min(margin_, own.size())));
  // The error with which Stayline stops a job says it all, and follows that of the program.
  const bool says_all =
      absl::StartsWith(error, "stayline.errors.") && absl::StrContains(error, "the job stops");
  if (!says_all && shown_->Add(bare)) return lines;
  return {absl::StrCat(error, says_all ? "" : " (as shown above)", "\n")};
}

std::string TracebackFilter::error() const {
  return lines_since_ <= kMostLinesAfterError ? error_ : "";
}

bool MayPass(absl::string_view error) {
  constexpr std::array kSigns = {"OSError",   "[Errno ",   "Connection", "Timeout",
                                 "timed out", "HTTP",      "CUDA",       "NCCL",
                                 "Memory",    "PeerLost",  "Deadline",   "NameTaken",
                                 "Aborted",   "Exhausted", "GpuError",   "DataLoader worker"};
  return !absl::StartsWith(error, "FileNotFoundError") &&
         std::ranges::any_of(kSigns,
                             [&](const char* sign) { return absl::StrContains(error, sign); });
}

bool IsTypo(absl::string_view error) {
  constexpr std::array kTypes = {"NameError",   "UnboundLocalError", "AttributeError",
                                 "TypeError",   "ImportError",       "ModuleNotFoundError",
                                 "SyntaxError", "IndentationError"};
  // A program that does not fit its checkpoint has been edited, too.
  return std::ranges::count(kTypes, error.substr(0, error.find(':'))) > 0 ||
         absl::StartsWith(error, "stayline.errors.RanksDisagreeError: cannot resume from");
}

bool IsDebuggerQuit(absl::string_view error) { return error == "bdb.BdbQuit"; }

}  // namespace stayline::cli
