// A run's own folder, which takes the checkpoints that nobody has asked for and the launcher's log.

#ifndef STAYLINE_CHECKPOINT_RUN_FOLDER_H_
#define STAYLINE_CHECKPOINT_RUN_FOLDER_H_

#include <filesystem>
#include <string>

namespace stayline::checkpoint {

// The subfolder for a state that may not be whole.
inline constexpr const char* kUnverified = "unverified";

// $XDG_STATE_HOME, else ~/.local/state.
std::filesystem::path StateHome();

// HOME/stayline/runs/JOB-RUN, with names that are safe in a path.
std::filesystem::path RunFolder(const std::filesystem::path& home, const std::string& job,
                                const std::string& run_id);
// Where this process saves for `job`: its launcher's folder if it has one, or a subfolder of that
// for a job that the program has named itself, of which a run may have several.
std::filesystem::path OwnRunFolder(const std::string& job, const std::string& run_id);
// Whether there is one to resume from, of any job.
bool HasCheckpoints(const std::filesystem::path& run_folder);
// Whether `path` is of RunFolder's form, and so is Stayline's to remove.
bool IsRunFolder(const std::filesystem::path& path);

// Removes the checkpoints in it, and the folders that this leaves empty.
void RemoveRunFolder(const std::filesystem::path& path);
// The same when this process exits, if it does so with status 0.
void RemoveRunFolderOnSuccess(const std::filesystem::path& path);

}  // namespace stayline::checkpoint

#endif  // STAYLINE_CHECKPOINT_RUN_FOLDER_H_
