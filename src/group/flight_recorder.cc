#include "group/flight_recorder.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace stayline {

uint64_t FlightRecorder::Begin(const Descriptor& descriptor, absl::Time now) {
  const MutexLock lock(mutex_);
  entries_[count_ % kCapacity] = {.descriptor = descriptor, .begun = now};
  return count_++;
}

void FlightRecorder::End(uint64_t number, const absl::Status& result) {
  const MutexLock lock(mutex_);
  if (count_ - number > kCapacity) return;
  Entry& entry = entries_[number % kCapacity];
  entry.ended = SteadyNow();
  entry.result = result;
}

std::string FlightRecorder::ToString() const {
  const MutexLock lock(mutex_);
  const absl::Time now = SteadyNow();
  std::string text;
  for (uint64_t number = count_ - std::min(count_, kCapacity); number < count_; ++number) {
    const Entry& entry = entries_[number % kCapacity];
    absl::StrAppendFormat(&text, "%s: began %.3f ms ago, ", entry.descriptor.ToString(),
                          absl::ToDoubleMilliseconds(now - entry.begun));
    if (!entry.ended.has_value()) {
      text += "still running\n";
      continue;
    }
    absl::StrAppendFormat(&text, "%s after %.3f ms%s%s\n", entry.result.ok() ? "done" : "failed",
                          absl::ToDoubleMilliseconds(*entry.ended - entry.begun),
                          entry.result.ok() ? "" : ": ", entry.result.message());
  }
  return text;
}

}  // namespace stayline
