// The last lines of a run.

#ifndef STAYLINE_CLI_SUMMARY_H_
#define STAYLINE_CLI_SUMMARY_H_

#include <filesystem>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "cli/outcome.h"

namespace stayline::cli {

struct RunFacts {
  std::vector<std::string> arguments;  // The launcher's own command line.
  std::filesystem::path folder;        // The run's own.
  bool resumed = false;                // It was given by --resume.
  bool shares_job = false;             // Other machines may have replicas of the job too.
  absl::Duration elapsed;
  std::filesystem::path logs;  // The folder in which they will be once the run is over.
  bool brief = false;          // Leaves out the figures.
};

// How the job has ended, and if not well, where its state is and how to go on from there.
std::string Summary(const Outcome& outcome, const RunFacts& run);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_SUMMARY_H_
