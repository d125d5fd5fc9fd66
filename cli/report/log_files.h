// Finds the event logs that `stayline report` is asked for, and reads them a line at a time.

#ifndef STAYLINE_CLI_REPORT_LOG_FILES_H_
#define STAYLINE_CLI_REPORT_LOG_FILES_H_

#include <filesystem>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

#include "events/event.h"

namespace stayline::cli::report {

// The log that each of `inputs` is, or holds if it is a run's folder; none twice. With no inputs,
// that of the latest run on this machine.
absl::StatusOr<std::vector<std::filesystem::path>> FindLogs(const std::vector<std::string>& inputs);

// Hands over the events of `log`, after those of its older part if it has been rotated. Lines that
// are no events are skipped, and the result is then a note for the user. A last line that is still
// being written needs none. It is an error if there are only such lines.
absl::StatusOr<std::string> ReadLog(const std::filesystem::path& log,
                                    absl::FunctionRef<void(const Event&)> take);

}  // namespace stayline::cli::report

#endif  // STAYLINE_CLI_REPORT_LOG_FILES_H_
