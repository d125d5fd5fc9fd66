// What a run keeps on disk: its own folder, with the log and any checkpoints that nobody has asked
// for, and its claim on the folders that it uses.

#ifndef STAYLINE_CLI_RUN_FILES_H_
#define STAYLINE_CLI_RUN_FILES_H_

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

#include "base/fd.h"

namespace stayline::cli {

// Makes the folder for a new run, or checks `resume`, which names that of an earlier one.
absl::StatusOr<std::filesystem::path> OpenRunFolder(const std::string& resume,
                                                    const std::string& job,
                                                    const std::string& run_id);
std::filesystem::path LogIn(const std::filesystem::path& run_folder);
// Removes the checkpoints, and unless `keep_log` also the log and the folder.
void ClearRunFolder(const std::filesystem::path& run_folder, bool keep_log);

// Keeps other runs out of `folder` while the descriptor is open. It first waits for one that is
// there: that may be draining, and about to save what this run is to start from.
absl::StatusOr<Fd> Claim(const std::filesystem::path& folder);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_RUN_FILES_H_
