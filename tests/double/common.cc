#include "tests/double/common.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <sstream>
#include <string>

namespace stayline::test::gpu_double {
namespace {

using Staged = std::set<std::pair<Fault, int>>;

Staged FromEnvironment() {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"kSlowProgress", "kInitNeverEnds", "kInitSystemError", "kInitInternalError", "kRemoteError",
       "kStuckKernel", "kJunkOnAbort", "kAbortHangs", "kAbortLingers", "kOldDriver", "kNoCompiler",
       "kOutOfMemory", "kDeviceLost", "kOneAtATime"});
  const char* list = std::getenv("GPU_DOUBLE_FAULTS");  // NOLINT(concurrency-mt-unsafe)
  std::istringstream names(list == nullptr ? "" : list);
  Staged staged;
  for (std::string name; std::getline(names, name, ',');) {
    const auto* found = std::ranges::find(kNames, name);
    Require(found != kNames.end(), "GPU_DOUBLE_FAULTS", "there is no fault " + name);
    staged.emplace(static_cast<Fault>(found - kNames.begin()), -1);
  }
  return staged;
}

struct State {
  bool Fire(Fault fault, int rank) {
    const bool fires = std::ranges::any_of(staged, [&](const auto& entry) {
      return entry.first == fault && (entry.second == rank || entry.second == -1 || rank == -1);
    });
    if (fires) ++fired[fault];
    return fires;
  }

  std::mutex mutex;
  Staged staged = FromEnvironment();
  std::map<Fault, int> fired;
  int clears = 0;
  std::condition_variable cleared;
  Census census;
};

State& state = *new State;

}  // namespace

void Stage(Fault fault, int rank) {
  const std::lock_guard lock(state.mutex);
  state.staged.emplace(fault, rank);
}

void Clear() {
  const std::lock_guard lock(state.mutex);
  state.staged.clear();
  state.fired.clear();
  ++state.clears;
  state.cleared.notify_all();
}

int Fired(Fault fault) {
  const std::lock_guard lock(state.mutex);
  return state.fired[fault];
}

bool Fires(Fault fault, int rank) {
  const std::lock_guard lock(state.mutex);
  return state.Fire(fault, rank);
}

void HangIfStaged(Fault fault, int rank) {
  std::unique_lock lock(state.mutex);
  if (!state.Fire(fault, rank)) return;
  state.cleared.wait(lock, [before = state.clears] { return state.clears != before; });
}

Census TakeCensus() {
  const std::lock_guard lock(state.mutex);
  return state.census;
}

void Tally(const std::function<void(Census&)>& change) {
  const std::lock_guard lock(state.mutex);
  change(state.census);
}

void Broken(std::string_view call, std::string_view rule) {
  std::fprintf(stderr, "GPU double: rule broken: %s: %s\n", std::string(call).c_str(),
               std::string(rule).c_str());
  std::abort();
}

SharedFile SharedFile::Create() {
  const int fd = memfd_create("gpu-double", MFD_CLOEXEC);
  struct stat status = {};
  Require(fd >= 0 && fstat(fd, &status) == 0, "memfd_create", "the process is out of descriptors");
  return {.owner = getpid(), .fd = fd, .device = status.st_dev, .inode = status.st_ino};
}

int SharedFile::Open() const {
  // The number may by now stand for another file, which O_PATH leaves unopened.
  const std::string path = "/proc/" + std::to_string(owner) + "/fd/" + std::to_string(fd);
  const int found = open(path.c_str(), O_PATH | O_CLOEXEC);
  if (found < 0) return -1;
  struct stat status = {};
  const bool same = fstat(found, &status) == 0 && status.st_dev == device && status.st_ino == inode;
  const std::string own_path = "/proc/self/fd/" + std::to_string(found);
  const int opened = same ? open(own_path.c_str(), O_RDWR | O_CLOEXEC) : -1;
  close(found);
  return opened;
}

uintptr_t NewHandle() {
  static std::atomic<uintptr_t> next = 0xd0b1'0000'0000'0000;
  return ++next;
}

}  // namespace stayline::test::gpu_double
