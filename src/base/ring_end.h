// The counters by which two processes share rings of bytes in memory, and wake each other. The host
// backend's channels and a Baby group's mailboxes use it, each with its own data and its own means
// of waking. One thread at a time moves each counter; any thread may read it.
//
// No wake-up is lost: a sleeper calls BeginSleep and then looks at its peer's counters, the peer
// moves a counter and then looks for a sleeper, and all of these accesses are sequentially
// consistent.

#ifndef STAYLINE_BASE_RING_END_H_
#define STAYLINE_BASE_RING_END_H_

#include <atomic>
#include <cstdint>

namespace stayline {

// What one end tells the other. It lies in the shared memory, and is all zeros when new.
class RingEnd {
 public:
  // Bytes that this end has ever put into its ring, and taken from its peer's.
  uint64_t written() const { return written_; }
  uint64_t read() const { return read_; }

  // Each returns whether the caller has to wake `peer`.
  [[nodiscard]] bool PublishWritten(uint64_t total, RingEnd& peer) {
    written_ = total;
    return peer.ClaimWakeUp();
  }
  [[nodiscard]] bool PublishRead(uint64_t total, RingEnd& peer) {
    read_ = total;
    return peer.ClaimWakeUp();
  }

  void BeginSleep() { asleep_ = 1; }
  void EndSleep() { asleep_ = 0; }
  // True for one caller in each sleep of this end, who then has to wake it.
  [[nodiscard]] bool ClaimWakeUp() { return asleep_ != 0 && asleep_.exchange(0) != 0; }

 private:
  // Processors fetch cache lines in pairs, hence the spacing.
  alignas(128) std::atomic<uint64_t> written_;
  alignas(128) std::atomic<uint64_t> read_;
  alignas(128) std::atomic<uint32_t> asleep_;
};

}  // namespace stayline

#endif  // STAYLINE_BASE_RING_END_H_
