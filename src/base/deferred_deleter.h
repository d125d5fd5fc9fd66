// For a Baby group, whose thread keeps deadlines and so cannot wait for memory to be freed.

#ifndef STAYLINE_BASE_DEFERRED_DELETER_H_
#define STAYLINE_BASE_DEFERRED_DELETER_H_

#include <memory>
#include <thread>

#include "absl/time/time.h"

namespace stayline {

// Lets go of things on a thread of its own, for an owner that must not block. Freeing GPU memory,
// for one, waits for every kernel on the device. For one thread at a time.
class DeferredDeleter {
 public:
  explicit DeferredDeleter(absl::Duration patience);
  // Waits up to `patience` for what is left, and then abandons the thread to it.
  ~DeferredDeleter();

  void Drop(std::shared_ptr<void> thing);

 private:
  struct Bin;

  const absl::Duration patience_;
  const std::shared_ptr<Bin> bin_;
  std::thread thread_;  // From the first Drop on.
};

}  // namespace stayline

#endif  // STAYLINE_BASE_DEFERRED_DELETER_H_
