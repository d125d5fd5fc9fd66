// A killed process closes its sockets only once its memory has been freed, which takes half a
// second for 4 GB. The kernel releases its robust futexes first, and that tells its neighbours.

#ifndef STAYLINE_MANAGER_LIVENESS_H_
#define STAYLINE_MANAGER_LIVENESS_H_

#include <linux/futex.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <semaphore>
#include <string>
#include <thread>

#include "base/fd.h"
#include "base/shared_memory.h"

namespace stayline {

// One shard's futex, in memory that other processes can map.
class LivenessFutex {
 public:
  // Nothing, if there is no shared memory to be had.
  static std::optional<LivenessFutex> Create();
  // Nothing, unless the handle's owner is on this host, in this PID namespace, and this user's.
  static std::optional<LivenessFutex> Find(const std::string& handle);

  const std::string& handle() const { return handle_; }
  uint32_t& word() const { return *reinterpret_cast<uint32_t*>(memory_.bytes().data()); }

 private:
  LivenessFutex(SharedMemory memory, Fd file, std::string handle);

  SharedMemory memory_;
  Fd file_;
  std::string handle_;
};

// While one of these exists, the death of this process shows in `own`, and that of `other` calls
// `on_death` on a thread of this object's. The kernel wakes a single watcher for each
// LivenessFutex.
class LivenessWatch {
 public:
  LivenessWatch(const LivenessFutex& own, LivenessFutex other, std::function<void()> on_death);
  ~LivenessWatch();

 private:
  void Run(const LivenessFutex& own, const std::function<void()>& on_death);

  const LivenessFutex other_;
  // The kernel reads these when the thread exits.
  robust_list_head held_ = {};
  robust_list entry_ = {};
  std::atomic<bool> stopping_ = false;
  std::binary_semaphore awake_{0};
  std::thread thread_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_LIVENESS_H_
