// The checks of the folders that a job writes to. They make no folder, and leave no file.

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "cli/doctor/checks.h"

#include "base/fd.h"
#include "base/status.h"
#include "checkpoint/folder.h"
#include "checkpoint/run_folder.h"

namespace stayline::cli::doctor {
namespace {

namespace fs = std::filesystem;

constexpr uintmax_t kMiB = 1 << 20;
constexpr uintmax_t kGiB = 1 << 30;

// A container gets 64 MiB by default, which a few batches of images fill.
constexpr uintmax_t kLittleSharedMemory = 512 * kMiB;
constexpr uintmax_t kLittleDisk = kGiB;

// `path`, or else the closest folder above it, in which a run would create the rest.
fs::path NearestExisting(fs::path path) {
  std::error_code error;
  while (path.has_relative_path() &&
         fs::symlink_status(path, error).type() == fs::file_type::not_found) {
    path = path.parent_path();
  }
  return path;
}

// Writes a byte through to the disk, which shows a full disk or quota where access() does not.
// Returns how many bytes are free.
absl::StatusOr<uintmax_t> TryWriting(const fs::path& folder) {
  std::string name = folder / ".stayline-doctor-XXXXXX";
  const Fd file(mkostemp(name.data(), O_CLOEXEC));
  if (!file.valid() || unlink(name.c_str()) != 0 || write(file.get(), "x", 1) != 1 ||
      fsync(file.get()) != 0) {
    const int error = errno;
    return ErrnoError("cannot write in " + folder.native(), error);
  }
  std::error_code error;
  const fs::space_info space = fs::space(folder, error);
  if (error) return ErrnoError("cannot measure " + folder.native(), error.value());
  return space.available;
}

absl::StatusOr<uintmax_t> TrySaving(const fs::path& folder) {
  const fs::path existing = NearestExisting(folder);
  if (existing == folder) {
    RETURN_IF_ERROR(checkpoint::Folder(folder, {}).Prepare());
    return TryWriting(folder);
  }
  absl::StatusOr<uintmax_t> free = TryWriting(existing);
  RETURN_IF_ERROR(Annotate(free.status(), "cannot create ", folder.native()));
  return free;
}

std::string Free(uintmax_t bytes) {
  if (bytes < kGiB) return absl::StrCat(bytes / kMiB, " MiB free");
  return absl::StrFormat("%.1f GiB free", static_cast<double>(bytes) / kGiB);
}

void JudgeRoom(const fs::path& folder, uintmax_t free, const Findings& findings,
               absl::string_view way_out) {
  if (free >= kLittleDisk) return findings.Ok(absl::StrCat(folder.native(), ", ", Free(free)));
  findings.Warning(absl::StrCat(folder.native(), " has only ", Free(free)),
                   absl::StrCat("Make room for a few copies of the model and its optimizer, or ",
                                way_out, " on a larger disk."));
}

}  // namespace

void CheckSharedMemory(const Flags& /*flags*/, const Findings& findings) {
  const absl::StatusOr<uintmax_t> free = TryWriting("/dev/shm");
  if (free.ok() && *free >= kLittleSharedMemory) return findings.Ok(Free(*free));
  findings.Warning(free.ok() ? "only " + Free(*free) : std::string(free.status().message()),
                   "NCCL and the workers of PyTorch's loaders need room there. Use `docker run "
                   "--shm-size=8g`, an emptyDir with `medium: Memory` in Kubernetes, or `mount -o "
                   "remount,size=8G /dev/shm`.");
}

void CheckRunFolder(const Flags& /*flags*/, const Findings& findings) {
  const fs::path runs = checkpoint::RunFolder(checkpoint::StateHome(), "", "").parent_path();
  const absl::StatusOr<uintmax_t> free = TrySaving(runs);
  if (free.ok()) return JudgeRoom(runs, *free, findings, "set XDG_STATE_HOME to a folder");
  findings.Warning(free.status().message(),
                   "A run keeps its log there, and its state if it has to stop. Set XDG_STATE_HOME "
                   "to a folder that can be written to.");
}

void CheckCheckpointFolder(const Flags& flags, const Findings& findings) {
  const std::string name(absl::StripAsciiWhitespace(flags.checkpoint_dir));
  if (name.empty()) {
    return findings.Note("no folder is named, so a job saves in its run folder");
  }
  std::error_code error;
  const fs::path folder = fs::absolute(name, error);
  const absl::StatusOr<uintmax_t> free = TrySaving(folder);
  if (free.ok()) return JudgeRoom(folder, *free, findings, "name a folder");
  findings.Problem(free.status().message(),
                   "Give --checkpoint_dir or STAYLINE_CHECKPOINT_DIR a folder that you can write "
                   "to, on a disk with room.");
}

}  // namespace stayline::cli::doctor
