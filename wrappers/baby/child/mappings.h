// How a ChildWorker gets at the buffers that its parent shares.

#ifndef STAYLINE_WRAPPERS_BABY_CHILD_MAPPINGS_H_
#define STAYLINE_WRAPPERS_BABY_CHILD_MAPPINGS_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>

#include "absl/status/statusor.h"

#include "base/fd.h"
#include "base/mutex.h"
#include "device/gpu.h"
#include "stayline/wire/baby.pb.h"

namespace stayline::baby {

// The parent's regions, each mapped from its first use until it is forgotten. Thread-safe.
class Mappings {
 public:
  explicit Mappings(Fd arena) : arena_(std::move(arena)) {}

  // `gpu` is null for a region on the host.
  absl::StatusOr<std::byte*> BaseOf(const wire::baby::Region& region, Gpu* gpu);
  void Forget(uint64_t id);

 private:
  absl::StatusOr<Gpu::Memory> Map(const wire::baby::Region& region, Gpu* gpu) const;

  const Fd arena_;
  Mutex mutex_;
  std::map<uint64_t, Gpu::Memory> mapped_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace stayline::baby

#endif  // STAYLINE_WRAPPERS_BABY_CHILD_MAPPINGS_H_
