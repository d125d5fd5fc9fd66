#include "manager/liveness.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <filesystem>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

#include "base/random.h"

namespace stayline {
namespace {

std::string MemoryName(uint64_t nonce) { return absl::StrCat("stayline-life-", nonce); }

void Futex(uint32_t& word, int operation, uint32_t value) {
  syscall(SYS_futex, &word, operation, value, nullptr, nullptr, 0);
}

}  // namespace

LivenessFutex::LivenessFutex(SharedMemory memory, Fd file, std::string handle)
    : memory_(std::move(memory)), file_(std::move(file)), handle_(std::move(handle)) {}

std::optional<LivenessFutex> LivenessFutex::Create() {
  const uint64_t nonce = RandomNonce();
  Fd file = SharedMemory::Allocate(sizeof(uint32_t), MemoryName(nonce).c_str()).value_or(Fd());
  auto memory = SharedMemory::Map(file, sizeof(uint32_t));
  if (!memory.ok()) return std::nullopt;
  std::string handle = absl::StrCat(getpid(), " ", file.get(), " ", nonce);
  return LivenessFutex(*std::move(memory), std::move(file), std::move(handle));
}

std::optional<LivenessFutex> LivenessFutex::Find(const std::string& handle) {
  std::vector<uint64_t> numbers;
  for (const absl::string_view word : absl::StrSplit(handle, ' ')) {
    if (!absl::SimpleAtoi(word, &numbers.emplace_back())) return std::nullopt;
  }
  if (numbers.size() != 3) return std::nullopt;
  // On another host the same numbers may mean any file, so look before opening it.
  const std::string path = absl::StrCat("/proc/", numbers[0], "/fd/", numbers[1]);
  std::error_code error;
  if (std::filesystem::read_symlink(path, error) !=
      absl::StrCat("/memfd:", MemoryName(numbers[2]), " (deleted)")) {
    return std::nullopt;
  }
  auto memory = SharedMemory::Map(Fd(open(path.c_str(), O_RDWR | O_CLOEXEC)), sizeof(uint32_t));
  if (!memory.ok()) return std::nullopt;
  return LivenessFutex(*std::move(memory), Fd(), handle);
}

LivenessWatch::LivenessWatch(const LivenessFutex& own, LivenessFutex other,
                             std::function<void()> on_death)
    : other_(std::move(other)),
      thread_([this, &own, on_death = std::move(on_death)] { Run(own, on_death); }) {}

LivenessWatch::~LivenessWatch() {
  stopping_ = true;
  stopping_.notify_one();
  // The word is not ours to change, so a wake-up that comes just before the wait is lost.
  do {
    Futex(other_.word(), FUTEX_WAKE, INT_MAX);
  } while (!awake_.try_acquire_for(std::chrono::milliseconds(1)));
  thread_.join();
}

// A pthread mutex would do the same, but nothing can interrupt the wait for one.
void LivenessWatch::Run(const LivenessFutex& own, const std::function<void()>& on_death) {
  entry_.next = &held_.list;
  held_.list.next = &entry_;
  held_.futex_offset =
      reinterpret_cast<intptr_t>(&own.word()) - reinterpret_cast<intptr_t>(&entry_);
  syscall(SYS_set_robust_list, &held_, sizeof held_);
  std::atomic_ref(own.word()) = static_cast<uint32_t>(gettid()) | FUTEX_WAITERS;

  while (!stopping_) {
    const uint32_t seen = std::atomic_ref(other_.word());
    if ((seen & FUTEX_OWNER_DIED) != 0) {
      on_death();
      break;
    }
    Futex(other_.word(), FUTEX_WAIT, seen);
  }
  awake_.release();
  stopping_.wait(false);
  std::atomic_ref(own.word()) = 0;
}

}  // namespace stayline
