// Keeps a BabyCommunicator from freeing memory that its child still maps.

#ifndef STAYLINE_WRAPPERS_BABY_REGION_LEASES_H_
#define STAYLINE_WRAPPERS_BABY_REGION_LEASES_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <stop_token>
#include <utility>
#include <vector>

#include "base/mutex.h"
#include "wrappers/baby/arena.h"

namespace stayline::baby {

// The regions that a child has been told of. Each stays allocated until the child has let go of it.
// Thread-safe.
class RegionLeases {
 public:
  // `recall` is called with a region's id when its owners have released it, on the last one's
  // thread.
  explicit RegionLeases(std::function<void(uint64_t)> recall) : recall_(std::move(recall)) {}

  // The caller is one of its owners.
  void Grant(const Region& region) {
    const MutexLock lock(mutex_);
    leases_.try_emplace(region.id, region, [this, id = region.id] { recall_(id); });
  }

  // Returns what keeps the region allocated. With no lock held that `recall` takes.
  Gpu::Memory Returned(uint64_t id) {
    decltype(leases_)::node_type lease;  // Destroyed after the lock is released.
    const MutexLock lock(mutex_);
    lease = leases_.extract(id);
    return lease.empty() ? nullptr : std::move(lease.mapped().memory);
  }

  // Ends all recalls, and returns what keeps the regions allocated. Likewise.
  std::shared_ptr<void> EndAll() {
    decltype(leases_) ended;
    const auto kept = std::make_shared<std::vector<Gpu::Memory>>();
    const MutexLock lock(mutex_);
    ended.swap(leases_);
    for (const auto& [id, lease] : ended) kept->push_back(lease.memory);
    return kept;
  }

 private:
  struct Lease {
    Lease(const Region& region, std::function<void()> recall)
        : memory(region.memory), on_release(region.released, std::move(recall)) {}

    Gpu::Memory memory;
    std::stop_callback<std::function<void()>> on_release;
  };

  const std::function<void(uint64_t)> recall_;
  Mutex mutex_;
  std::map<uint64_t, Lease> leases_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace stayline::baby

#endif  // STAYLINE_WRAPPERS_BABY_REGION_LEASES_H_
