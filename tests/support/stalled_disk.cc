#include "tests/support/stalled_disk.h"

#include <unistd.h>

#include <filesystem>
#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

#include "base/mutex.h"
#include "tests/support/matchers.h"

namespace stayline::test {
namespace {

struct Stall {
  Mutex mutex;
  CondVar changed;
  std::optional<std::string> pattern ABSL_GUARDED_BY(mutex);
  int writers ABSL_GUARDED_BY(mutex) = 0;
};

Stall& TheStall() {
  static auto* const stall = new Stall;
  return *stall;
}

void SetStall(std::optional<std::string> pattern) {
  Stall& stall = TheStall();
  const MutexLock lock(stall.mutex);
  stall.pattern = std::move(pattern);
  stall.changed.NotifyAll();
}

}  // namespace

StalledDisk::StalledDisk(const std::string& pattern) { SetStall(pattern); }

StalledDisk::~StalledDisk() { SetStall(std::nullopt); }

void StalledDisk::AwaitWriters(int count) {
  Eventually("the writers to stall", [count] {
    Stall& stall = TheStall();
    const MutexLock lock(stall.mutex);
    return stall.writers == count;
  });
}

// Takes the place of the C library's, and never waits for the real disk: a save goes by how long
// that takes, which depends on what other tests write.
extern "C" int fsync(int fd) {  // NOLINT(readability-inconsistent-declaration-parameter-name)
  std::error_code error;
  const std::string path = std::filesystem::read_symlink(absl::StrCat("/proc/self/fd/", fd), error);
  {
    Stall& stall = TheStall();
    const MutexLock lock(stall.mutex);
    ++stall.writers;
    while (stall.pattern && absl::StrContains(path, *stall.pattern))
      stall.changed.Wait(stall.mutex);
    --stall.writers;
  }
  return 0;
}

}  // namespace stayline::test
