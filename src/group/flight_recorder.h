// What CommunicatorState logs at a failure, and ProcessGroup::FlightRecord gives.

#ifndef STAYLINE_GROUP_FLIGHT_RECORDER_H_
#define STAYLINE_GROUP_FLIGHT_RECORDER_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "base/mutex.h"
#include "group/descriptor.h"

namespace stayline {

// Remembers a communicator's last operations. Recording allocates nothing. Thread-safe.
class FlightRecorder {
 public:
  // Returns the number to give to End.
  uint64_t Begin(const Descriptor& descriptor, absl::Time now);
  void End(uint64_t number, const absl::Status& result);

  // A line for each operation, oldest first.
  std::string ToString() const;

 private:
  static constexpr uint64_t kCapacity = 16;

  struct Entry {
    Descriptor descriptor;
    absl::Time begun;
    std::optional<absl::Time> ended;
    absl::Status result;
  };

  mutable Mutex mutex_;
  std::array<Entry, kCapacity> entries_ ABSL_GUARDED_BY(mutex_);
  uint64_t count_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace stayline

#endif  // STAYLINE_GROUP_FLIGHT_RECORDER_H_
