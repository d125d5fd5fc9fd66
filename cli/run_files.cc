#include "cli/run_files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "absl/time/clock.h"
#include "cli/console.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "checkpoint/folder.h"
#include "checkpoint/run_folder.h"

namespace stayline::cli {
namespace {

namespace fs = std::filesystem;

constexpr absl::Duration kLongestClaimWait = absl::Minutes(1);

absl::Status MakePrivate(const fs::path& folder) {
  RETURN_IF_ERROR(checkpoint::Folder(folder, {}).Prepare());
  std::error_code error;
  fs::permissions(folder, fs::perms::owner_all, error);
  return absl::OkStatus();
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

void ClearRunFolder(const fs::path& run_folder, bool keep_log) {
  if (!keep_log) {
    unlink(LogIn(run_folder).c_str());
    unlink(Console::Older(LogIn(run_folder)).c_str());
  }
  checkpoint::RemoveRunFolder(run_folder);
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
