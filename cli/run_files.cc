#include "cli/run_files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <ranges>
#include <system_error>
#include <vector>

#include "absl/time/clock.h"
#include "cli/line_queue.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "checkpoint/folder.h"
#include "checkpoint/run_folder.h"
#include "torchft_alias_source.h"

namespace stayline::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTorchftAlias = "as_torchft";

constexpr absl::Duration kLongestClaimWait = absl::Minutes(1);
constexpr int kEndedRunsKept = 20;

absl::Status MakePrivate(const fs::path& folder) {
  RETURN_IF_ERROR(checkpoint::Folder(folder, {}).Prepare());
  std::error_code error;
  fs::permissions(folder, fs::perms::owner_all, error);
  return absl::OkStatus();
}

std::vector<fs::path> LogsIn(const fs::path& folder) {
  return {LogIn(folder), Older(LogIn(folder)), EventsIn(folder), Older(EventsIn(folder))};
}

// Anything else that is in such a folder stays, and the folder with it.
void RemoveOldLogs(const fs::path& ended) {
  std::vector<std::pair<fs::file_time_type, fs::path>> runs;
  std::error_code error;
  for (fs::directory_iterator entry(ended, error), end; entry != end; entry.increment(error)) {
    const fs::file_time_type written = fs::last_write_time(EventsIn(*entry), error);
    if (!error && !entry->is_symlink(error)) runs.emplace_back(written, *entry);
  }
  std::ranges::sort(runs, std::greater());
  for (const auto& [written, folder] : runs | std::views::drop(kEndedRunsKept)) {
    for (const fs::path& log : LogsIn(folder)) unlink(log.c_str());
    rmdir(folder.c_str());
  }
}

}  // namespace

absl::StatusOr<fs::path> OpenRunFolder(const std::string& resume, const std::string& job,
                                       const std::string& run_id) {
  std::error_code error;
  if (!resume.empty()) {
    fs::path folder = fs::canonical(resume, error);
    if (error) return ErrnoError("cannot resume from " + resume, error.value());
    if (checkpoint::IsRunFolder(folder)) return folder;
    return Error(kBadArgument, "--resume takes the folder that an earlier run has named; give ",
                 resume, " as --checkpoint_dir instead");
  }
  fs::path usual = checkpoint::RunFolder(checkpoint::StateHome(), job, run_id);
  const absl::Status made = MakePrivate(usual);
  if (made.ok()) return usual;
  // A container's home is often read-only.
  fs::path other = checkpoint::RunFolder(
      fs::temp_directory_path(error) / ("stayline-" + RandomHex(8)), job, run_id);
  if (!error && MakePrivate(other).ok()) {
    LogWarning(made.message(), "; using ", other.native(), " instead");
    return other;
  }
  LogWarning(made.message(), "; set XDG_STATE_HOME to a folder that can be written to");
  return usual;
}

fs::path LogIn(const fs::path& run_folder) { return run_folder / "output.log"; }

fs::path EventsIn(const fs::path& run_folder) { return run_folder / "events.jsonl"; }

absl::StatusOr<fs::path> WriteTorchftAlias(const fs::path& run_folder) {
  fs::path folder = run_folder / kTorchftAlias;
  RETURN_IF_ERROR(MakePrivate(folder));
  if ((std::ofstream(folder / "sitecustomize.py") << k_torchft_alias_py).flush()) return folder;
  return ErrnoError("cannot write into " + folder.native(), errno);
}

fs::path EndedFolder(const fs::path& run_folder) {
  return run_folder.parent_path().parent_path() / "ended" / run_folder.filename();
}

void RetireRunFolder(const fs::path& run_folder) {
  std::error_code ignored;
  fs::remove_all(run_folder / kTorchftAlias, ignored);
  const fs::path ended = EndedFolder(run_folder);
  MakePrivate(ended).IgnoreError();
  for (const fs::path& log : LogsIn(ended)) unlink(log.c_str());
  for (const fs::path& log : LogsIn(run_folder)) fs::rename(log, ended / log.filename(), ignored);
  checkpoint::RemoveRunFolder(run_folder);
  RemoveOldLogs(ended.parent_path());
}

absl::StatusOr<Fd> Claim(const fs::path& folder) {
  Fd fd(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some file systems have no locks, and then there is no claim.
  const auto taken = [&fd] {
    return flock(fd.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  };
  if (taken()) LogInfo("waiting for another run to stop using ", folder.native());
  for (const absl::Time deadline = SteadyNow() + kLongestClaimWait; taken();) {
    if (SteadyNow() >= deadline) {
      return Error(kBadArgument, "another run is using ", folder.native(),
                   "; stop that one, or give this one a folder of its own");
    }
    absl::SleepFor(absl::Milliseconds(50));
  }
  return fd;
}

}  // namespace stayline::cli
