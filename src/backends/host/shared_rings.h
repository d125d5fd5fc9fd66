#ifndef STAYLINE_BACKENDS_HOST_SHARED_RINGS_H_
#define STAYLINE_BACKENDS_HOST_SHARED_RINGS_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"

#include "base/fd.h"

namespace stayline::host {

// The memory that two ranks share: one ring buffer for each direction. It is anonymous, so it does
// not depend on /dev/shm and goes away with the last process that maps it.
class SharedRings {
 public:
  // What one side tells the other. Each field has its own pair of cache lines, as processors fetch
  // them in pairs.
  struct Signals {
    alignas(128) std::atomic<uint64_t> written;  // Bytes ever put into this side's ring.
    alignas(128) std::atomic<uint64_t> read;     // Bytes ever taken from the other side's.
    alignas(128) std::atomic<uint32_t> asleep;   // This side wants to be woken when either moves.
  };

  // New memory, which can be passed to a peer. `capacity` is a power of two, 64 KiB or more.
  static absl::StatusOr<Fd> Allocate(size_t capacity);
  static absl::StatusOr<SharedRings> Map(const Fd& memory, size_t capacity);

  size_t capacity() const { return capacity_; }

  // `side` is 0 or 1.
  Signals& signals(int side) const { return reinterpret_cast<Signals*>(base_.get())[side]; }

  // Where byte `position` of what `side` writes is kept. A ring is mapped twice in a row, so the
  // capacity() bytes from there on are contiguous wherever it wraps.
  std::byte* At(int side, uint64_t position) const {
    return base_.get() + kHeaderBytes + (2 * capacity_ * side) + (position & (capacity_ - 1));
  }

 private:
  static constexpr size_t kHeaderBytes = size_t{64} << 10;  // Whole pages on any machine.

  struct Unmap {
    size_t bytes;
    void operator()(std::byte* base) const;
  };

  SharedRings(std::byte* base, size_t bytes, size_t capacity)
      : base_(base, Unmap{bytes}), capacity_(capacity) {}

  std::unique_ptr<std::byte, Unmap> base_;
  size_t capacity_;
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_SHARED_RINGS_H_
