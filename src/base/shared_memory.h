// Under the host backend's channels, a Baby group's buffers and the launcher's status page.

#ifndef STAYLINE_BASE_SHARED_MEMORY_H_
#define STAYLINE_BASE_SHARED_MEMORY_H_

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"

#include "base/bytes.h"
#include "base/fd.h"

namespace stayline {

// Memory that processes share. It is anonymous, so it does not depend on /dev/shm and goes away
// with the last process that maps it.
class SharedMemory {
 public:
  // New memory, all zeros, which can be passed to a peer. `name` shows in /proc.
  static absl::StatusOr<Fd> Allocate(size_t size, const char* name = "stayline");
  // `offset` is a multiple of the page size.
  static absl::StatusOr<SharedMemory> Map(const Fd& memory, size_t size, size_t offset = 0);

  MutableBytes bytes() const { return {base_.get(), base_.get_deleter().size}; }

 private:
  struct Unmap {
    size_t size;
    void operator()(std::byte* base) const;
  };

  SharedMemory(std::byte* base, size_t size) : base_(base, Unmap{size}) {}

  std::unique_ptr<std::byte, Unmap> base_;
};

}  // namespace stayline

#endif  // STAYLINE_BASE_SHARED_MEMORY_H_
