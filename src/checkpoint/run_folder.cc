#include "checkpoint/run_folder.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <system_error>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

#include "base/environment.h"
#include "base/hash.h"
#include "checkpoint/folder.h"

namespace stayline::checkpoint {
namespace {

namespace fs = std::filesystem;

// "FIRST-SECOND", and no other two names give the same.
std::string SafeName(const std::string& first, const std::string& second) {
  constexpr size_t kLongestName = 100;
  const std::string name = absl::StrCat(first, "-", second);
  std::string safe = name.substr(0, kLongestName);
  std::ranges::replace_if(safe, [](char c) { return !absl::ascii_isalnum(c) && c != '-'; }, '_');
  if (safe != name || absl::StrContains(second, '-')) {
    absl::StrAppend(&safe, ".", absl::Hex(Hash(BytesOf(first), Hash(BytesOf(second)))));
  }
  return safe;
}

std::vector<fs::path> Subfolders(const fs::path& path) {
  std::vector<fs::path> folders;
  std::error_code error;
  for (fs::directory_iterator entry(path, error), end; entry != end; entry.increment(error)) {
    if (fs::is_directory(entry->symlink_status(error))) folders.push_back(*entry);
  }
  return folders;
}

}  // namespace

fs::path StateHome() {
  // The XDG specification has a relative path ignored.
  fs::path home = Environment("XDG_STATE_HOME");
  if (!home.is_absolute()) home = fs::path(Setting("", "HOME", "/")) / ".local/state";
  return home;
}

fs::path RunFolder(const fs::path& home, const std::string& job, const std::string& run_id) {
  return home / "stayline/runs" / SafeName(job, run_id);
}

fs::path OwnRunFolder(const std::string& job, const std::string& run_id) {
  const fs::path launchers = Environment(kRunFolderVariable);
  if (launchers.empty()) return RunFolder(StateHome(), job, run_id);
  return job == Environment(kJobVariable) ? launchers : launchers / SafeName("job", job);
}

bool HasCheckpoints(const fs::path& run_folder) {
  std::vector<fs::path> folders = Subfolders(run_folder);
  folders.push_back(run_folder);
  return std::ranges::any_of(folders, [](const fs::path& folder) {
    return folder.filename() != kUnverified &&
           !Folder(folder, {}).List().value_or(std::vector<Version>()).empty();
  });
}

bool IsRunFolder(const fs::path& path) {
  const fs::path runs = path.parent_path();
  return runs.filename() == "runs" && runs.parent_path().filename() == "stayline";
}

void RemoveRunFolder(const fs::path& path) {
  for (const fs::path& folder : Subfolders(path)) RemoveFolder(folder);
  RemoveFolder(path);
  rmdir(path.parent_path().c_str());
  rmdir(path.parent_path().parent_path().c_str());
}

void RemoveRunFolderOnSuccess(const fs::path& path) {
  struct Order {
    fs::path path;
    pid_t owner = getpid();  // A forked child has the handler too.
  };
  on_exit(
      [](int status, void* argument) {
        const std::unique_ptr<Order> order(static_cast<Order*>(argument));
        if (status == 0 && order->owner == getpid()) RemoveRunFolder(order->path);
      },
      new Order{path});
}

}  // namespace stayline::checkpoint
