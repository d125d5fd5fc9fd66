#include "checkpoint/run_folder.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"

#include "base/environment.h"
#include "base/hash.h"
#include "checkpoint/folder.h"

namespace stayline::checkpoint {

namespace fs = std::filesystem;

fs::path StateHome() {
  // The XDG specification has a relative path ignored.
  fs::path home = Environment("XDG_STATE_HOME");
  if (!home.is_absolute()) home = fs::path(Setting("", "HOME", "/")) / ".local/state";
  return home;
}

fs::path RunFolder(const fs::path& home, const std::string& job, const std::string& run_id) {
  constexpr size_t kLongestName = 100;
  const std::string name = absl::StrCat(job, "-", run_id);
  std::string safe = name.substr(0, kLongestName);
  std::ranges::replace_if(safe, [](char c) { return !absl::ascii_isalnum(c) && c != '-'; }, '_');
  // No two runs may come to the same name.
  if (safe != name || run_id.find('-') != std::string::npos) {
    absl::StrAppend(&safe, ".", absl::Hex(Hash(BytesOf(job), Hash(BytesOf(run_id)))));
  }
  return home / "stayline/runs" / safe;
}

bool IsRunFolder(const fs::path& path) {
  const fs::path runs = path.parent_path();
  return runs.filename() == "runs" && runs.parent_path().filename() == "stayline";
}

void RemoveRunFolder(const fs::path& path) {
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
