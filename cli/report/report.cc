#include "cli/report/report.h"

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <system_error>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "cli/report/analysis.h"
#include "cli/report/history.h"
#include "cli/report/log_files.h"
#include "cli/report/page.h"

#include "base/status.h"
#include "base/text.h"

namespace stayline::cli::report {
namespace {

// A slip such as `-o *.jsonl` must not cost a log.
absl::Status CheckOutput(const std::string& output) {
  std::error_code error;
  std::string start(kMaxReasonBytes, '\0');
  if (std::filesystem::is_regular_file(output, error) &&
      std::ifstream(output).read(start.data(), std::ssize(start)).gcount() > 0 &&
      absl::StartsWith(absl::StripPrefix(start, "\xEF\xBB\xBF"), "{")) {
    return Error(kBadArgument, output, " looks like an event log, and is not overwritten; give -o ",
                 "the name of the page, such as report.html");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> Write(const Flags& flags) {
  RETURN_IF_ERROR(CheckOutput(flags.output));
  ASSIGN_OR_RETURN(const std::vector<std::filesystem::path> logs, FindLogs(flags.inputs));
  History history;
  std::vector<std::string> names;
  std::vector<std::string> notes;
  for (const std::filesystem::path& log : logs) {
    HistoryWriter writer(history);
    const auto add = [&writer](const Event& event) { writer.Add(event); };
    ASSIGN_OR_RETURN(const std::string note, ReadLog(log, add));
    writer.Finish();
    names.push_back(Printable(log.native()));
    if (!note.empty()) notes.push_back(note);
  }
  if (history.running.empty()) {
    return Error(kBadArgument, "there is no event in ", JoinNames(names),
                 " yet; try again once the job has started");
  }
  if (history.jobs.size() > 1) {
    return Error(kBadArgument, "these are the logs of several jobs (",
                 JoinNames({history.jobs.begin(), history.jobs.end()}),
                 "); make a report of each by itself");
  }

  const Analysis analysis = Analyse(history);
  if (analysis.overlaps) {
    notes.emplace_back(
        "the logs overlap in time, so the figures may be wrong: either they are of different "
        "jobs, or the machines' clocks disagree");
  }
  for (const std::string& note : notes) std::cerr << "stayline: " << note << "\n";
  std::string page = MakePage(history, analysis, names, notes);
  if (flags.output == "-") return page;
  if (!(std::ofstream(flags.output) << page).flush()) {
    const int error = errno;
    return WithSuffix(ErrnoError("cannot write " + flags.output, error), "; name another with -o");
  }
  return absl::StrCat("wrote ", flags.output, " from ", JoinNames(names), "\n");
}

}  // namespace stayline::cli::report
