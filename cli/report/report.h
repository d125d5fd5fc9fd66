// `stayline report`: turns a run's events into one HTML page. The work has four stages, a file
// each: log_files finds and reads the logs, history reduces their events, analysis works out what
// each fault cost, and page hands the result to the script that draws it.

#ifndef STAYLINE_CLI_REPORT_REPORT_H_
#define STAYLINE_CLI_REPORT_REPORT_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace stayline::cli::report {

struct Flags {
  std::vector<std::string> inputs;              // Runs' folders or event logs; else the latest run.
  std::string output = "stayline-report.html";  // "-" is standard output.
};

// Returns what to print.
absl::StatusOr<std::string> Write(const Flags& flags);

}  // namespace stayline::cli::report

#endif  // STAYLINE_CLI_REPORT_REPORT_H_
