// What a run keeps on disk: its own folder, with the logs and any checkpoints that nobody has asked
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
std::filesystem::path EventsIn(const std::filesystem::path& run_folder);
// Returns a folder which, first on PYTHONPATH, makes `import torchft` give Stayline.
absl::StatusOr<std::filesystem::path> WriteTorchftAlias(const std::filesystem::path& run_folder);
// Where the logs go of a run that has left nothing to resume: stayline/ended, beside stayline/runs.
std::filesystem::path EndedFolder(const std::filesystem::path& run_folder);
// Removes the checkpoints and the folder, and moves the logs there. Only the newest few runs' stay.
void RetireRunFolder(const std::filesystem::path& run_folder);

// Keeps other runs out of `folder` while the descriptor is open. It first waits for one that is
// there: that may be draining, and about to save what this run is to start from.
absl::StatusOr<Fd> Claim(const std::filesystem::path& folder);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_RUN_FILES_H_
