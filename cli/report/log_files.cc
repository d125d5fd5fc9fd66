#include "cli/report/log_files.h"

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <fstream>
#include <optional>
#include <set>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"

#include "base/status.h"
#include "base/text.h"
#include "checkpoint/run_folder.h"

namespace stayline::cli::report {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLogName = "events.jsonl";

constexpr size_t kLongestLine = 1 << 20;
// A file that opens with this many lines and no event is something else.
constexpr int64_t kMostLeadingJunk = 1000;

fs::path OlderPart(const fs::path& log) { return log.native() + ".1"; }

absl::StatusOr<fs::path> LatestLog() {
  const fs::path home = checkpoint::StateHome() / "stayline";
  std::set<std::pair<fs::file_time_type, fs::path>> logs;
  for (const char* kind : {"runs", "ended"}) {
    std::error_code error;
    for (fs::directory_iterator run(home / kind, error), end; run != end; run.increment(error)) {
      const fs::path log = run->path() / kLogName;
      const fs::file_time_type written = fs::last_write_time(log, error);
      if (!error) logs.emplace(written, log);
    }
  }
  if (!logs.empty()) return logs.rbegin()->second;
  return Error(kBadArgument, "no run has left its events in ", home.native(),
               "; start one with `stayline run`, or name a run's folder or a file that ",
               "STAYLINE_EVENTS has filled");
}

absl::StatusOr<fs::path> LogOf(const fs::path& input) {
  std::error_code error;
  if (!fs::is_directory(input, error)) return input;
  if (fs::exists(input / kLogName, error)) return input / kLogName;
  return Error(kBadArgument, input.native(), " has no ", kLogName, "; name the folder that the ",
               "summary of `stayline run` gives, or the event logs themselves");
}

std::optional<Event> Parse(absl::string_view line) {
  std::optional<Event> event = Event::FromLine(Printable(line));
  // So that no sum of them can overflow.
  constexpr int64_t kLimit = int64_t{1} << 40;
  if (event.has_value() && event->step.value() >= 0 && event->step.value() < kLimit &&
      event->time >= absl::UnixEpoch() && event->time < absl::FromUnixSeconds(kLimit)) {
    return event;
  }
  return std::nullopt;
}

bool IsUnfinished(absl::string_view line) {
  return absl::StartsWith(line, "{") && !absl::EndsWith(line, "}");
}

struct Tally {
  int64_t events = 0;
  int64_t skipped = 0;
  std::string first_skipped;  // Where it is.
};

absl::Status ReadPart(const fs::path& path, absl::FunctionRef<void(const Event&)> take,
                      Tally& tally) {
  std::ifstream file(path);
  std::vector<char> buffer(kLongestLine);
  for (int64_t number = 1; file.good() && (tally.events > 0 || tally.skipped < kMostLeadingJunk);
       ++number) {
    file.getline(buffer.data(), std::ssize(buffer));
    const bool has_newline = file.good();
    const absl::string_view line = absl::StripAsciiWhitespace(
        absl::string_view(buffer.data(), file.gcount() - (has_newline ? 1 : 0)));
    if (!file.eof() && !file.bad()) file.clear();  // A line that is too long comes in pieces.
    if (line.empty()) continue;
    if (const std::optional<Event> event = Parse(line)) {
      ++tally.events;
      take(*event);
    } else if (!(file.eof() && IsUnfinished(line)) && tally.skipped++ == 0) {
      tally.first_skipped = absl::StrCat("line ", number, " of ", Printable(path.native()));
    }
  }
  if (file.is_open() && !file.bad()) return absl::OkStatus();
  const int error = errno;
  return WithSuffix(ErrnoError("cannot read " + path.native(), error),
                    "; name a run's folder or an event log, or nothing for the latest run");
}

}  // namespace

absl::StatusOr<std::vector<fs::path>> FindLogs(const std::vector<std::string>& inputs) {
  std::vector<fs::path> named;
  if (inputs.empty()) {
    ASSIGN_OR_RETURN(named.emplace_back(), LatestLog());
  }
  for (const std::string& input : inputs) {
    ASSIGN_OR_RETURN(named.emplace_back(), LogOf(input));
  }
  std::ranges::sort(named);  // A log comes before its older part, which it brings along.
  std::vector<fs::path> logs;
  std::set<fs::path> seen;
  for (const fs::path& log : named) {
    std::error_code error;
    const fs::path real = fs::canonical(log, error);
    if (!error && !seen.insert(real).second) continue;
    seen.insert(OlderPart(real));
    logs.push_back(log);
  }
  return logs;
}

absl::StatusOr<std::string> ReadLog(const fs::path& log,
                                    absl::FunctionRef<void(const Event&)> take) {
  Tally tally;
  std::error_code error;
  if (fs::exists(OlderPart(log), error)) RETURN_IF_ERROR(ReadPart(OlderPart(log), take, tally));
  RETURN_IF_ERROR(ReadPart(log, take, tally));
  if (tally.skipped == 0) return "";
  if (tally.events == 0) {
    return Error(kBadArgument, log.native(), " is not an event log, which has a JSON object on ",
                 "each line, uncompressed and in UTF-8; name a run's folder, its ", kLogName,
                 ", or a file that STAYLINE_EVENTS has filled");
  }
  if (tally.skipped == 1)
    return absl::StrCat("skipped ", tally.first_skipped, ", which is no event");
  return absl::StrCat("skipped ", tally.skipped, " lines that are no events; the first is ",
                      tally.first_skipped);
}

}  // namespace stayline::cli::report
